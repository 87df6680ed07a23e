import pytest

from kvfold.server.apis import ROUTES
from kvfold.server.options import ServerOptions
from kvfold.server.run import _hosts
from tests.server.front import Front, Script


def status(front, host):
    return front.send("GET", "/health", headers={"Host": host}).status_code


def test_another_name_is_refused_on_every_route():
    front = Front(Script(), cors_origins=["*"])
    asked = [("GET", path) for path in ("/", "/health", "/metrics", "/v1/models", "/api/tags", "/nothing")]
    asked += [(method, path) for path in ROUTES for method in ("POST", "OPTIONS")]
    headers = {"Host": "other.example:8000", "Origin": "http://other.example", "Access-Control-Request-Method": "POST"}
    for method, path in asked:
        response = front.send(method, path, headers=headers)
        assert (response.status_code, "--allowed-host" in str(response.json()["error"])) == (403, True)


@pytest.mark.parametrize("address", ["127.0.0.1", "[::1]", "[::ffff:127.0.0.1]"])
def test_only_names_that_cannot_be_rebound_are_taken_by_default(address):
    front = Front(Script(), address)
    for host in ("localhost", "LocalHost.:80", "app.localhost:1", "127.0.0.1:8000", "[::1]:8000", "192.0.2.1"):
        assert status(front, host) == 200
    for host in ("localhost.example", "127.0.0.1.example", "notlocalhost", "a@localhost", "localhost:a", "[", ""):
        assert status(front, host) == 403


def test_the_host_of_a_proxy():
    front = Front(Script(), allowed_hosts=["LLM.example:443"])
    hosts = ("llm.example", "llm.example.:8443", "localhost", "a.llm.example")
    assert [status(front, host) for host in hosts] == [200, 200, 200, 403]
    assert status(Front(Script(), allowed_hosts=["*"]), "other.example") == 200


def test_a_server_for_other_machines_takes_any_name_unless_some_are_listed():
    assert status(Front(Script(), "192.0.2.1"), "other.example") == 200
    assert status(Front(Script(), "192.0.2.1", allowed_hosts=["llm.example"]), "other.example") == 403
    assert _hosts(ServerOptions(), "0.0.0.0", "0.0.0.0") == ["*"]
    assert _hosts(ServerOptions(), "my-laptop", "127.0.1.1") == ["my-laptop"]
