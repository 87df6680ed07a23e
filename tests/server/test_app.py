"""The front alone, over a service that misbehaves on cue."""

import asyncio
import json

import httpx
import pytest

from kvfold import KvfoldError
from kvfold.server import exchange
from kvfold.server.app import create_app
from kvfold.server.options import ServerOptions
from kvfold.server.service import Accepted, ModelCard, Status
from tests.server.front import deltas
from tests.server.process import PATIENCE


class Service:
    """It stays silent until the front has written to the client that many times."""

    def __init__(self, *, silence=0, error=None, name=None):
        self._silence, self._error, self._name = silence, error, name
        self.writes = asyncio.Semaphore(0)

    async def generate(self, request):
        yield [Accepted("model", 1)]
        for _ in range(self._silence):
            await asyncio.wait_for(self.writes.acquire(), PATIENCE)
        text, end = deltas(("content", "a\u2028\n\ndata: b"))
        yield [text]
        if self._error:
            raise self._error
        yield [end]

    async def status(self):
        return [Status("0", [], [], {})] if self._name else []

    async def models(self):
        return [ModelCard(name=self._name)]


def send(service, method="POST", path="/v1/completions", **request):
    async def app(scope, receive, write):
        async def counted(message):
            await write(message)
            if "body" in message:
                service.writes.release()

        await create_app(service, ServerOptions(allowed_hosts=["*"]))(scope, receive, counted)

    async def run():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as client:
            return await client.request(method, path, **request)

    return asyncio.run(run())


def test_a_long_prefill_is_filled_with_comments(monkeypatch):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.02)
    lines = [*filter(None, send(Service(silence=1), json={"prompt": "a", "stream": True}).text.splitlines())]
    data = [line.removeprefix("data: ") for line in lines if line != ": keep-alive"]
    assert lines[0] == ": keep-alive"
    assert [json.loads(line)["choices"][0]["text"] for line in data[:-1]] == ["a\u2028\n\ndata: b", ""]
    assert data[-1] == "[DONE]"


@pytest.mark.parametrize(
    ("path", "waiting", "failed"),
    [("/v1/responses", "response.in_progress", "response.failed"), ("/v1/messages", "ping", "error")],
)
def test_agents_get_real_events_while_they_wait_and_when_it_fails(monkeypatch, path, waiting, failed):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.02)
    body = {"input": "a", "messages": [{"role": "user", "content": "a"}], "stream": True}
    lines = send(Service(silence=3, error=RuntimeError()), path=path, json=body).text.splitlines()
    events = [line.removeprefix("event: ") for line in lines if line.startswith("event: ")]
    assert (events[1:3], events[-1]) == ([waiting] * 2, failed)


@pytest.mark.parametrize("stream", [False, True])
def test_a_fault_of_ours_is_reported_without_its_text(stream):
    response = send(Service(error=RuntimeError("an inner detail")), json={"prompt": "a", "stream": stream})
    error = json.loads(response.text.strip().splitlines()[-1].removeprefix("data: "))["error"]
    assert (response.status_code, error["type"]) == (200 if stream else 500, "server_error")
    assert "inner detail" not in response.text


@pytest.mark.parametrize("reading", [True, False])
def test_shutdown_tells_a_client_but_does_not_wait_for_it_to_read(monkeypatch, reading):
    monkeypatch.setattr(exchange, "FAREWELL_SECONDS", 0.01)
    bodies = []

    async def run():
        incoming, begun = asyncio.Queue(), asyncio.Event()
        incoming.put_nowait({"type": "http.request", "body": b'{"prompt": "a", "stream": true}'})

        async def write(message):
            if "body" in message:
                bodies.append(message["body"])
                if not reading:
                    await asyncio.Event().wait()
            begun.set()

        scope = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": [], "query_string": b""}
        task = asyncio.create_task(create_app(Service(silence=1), ServerOptions())(scope, incoming.get, write))
        await begun.wait()
        task.cancel()  # as uvicorn does when the time for draining is over
        return (await asyncio.wait([task], timeout=PATIENCE))[0]

    assert asyncio.run(run())
    assert b"shutting_down" in bodies[-1]


def test_other_sites_are_kept_out_by_default():
    page = {"Origin": "https://other.example"}
    preflight = send(Service(), "OPTIONS", headers=page | {"Access-Control-Request-Method": "POST"})
    assert "access-control-allow-origin" not in preflight.headers
    assert send(Service(), content='{"prompt": "a"}', headers=page | {"Content-Type": "text/plain"}).status_code == 403
    assert send(Service(), content='{"prompt": "a"}').status_code == 200


def test_a_wrong_route_is_told_the_right_ones():
    response = send(Service(), path="/chat/completions")
    assert (response.status_code, "/v1/chat/completions" in response.json()["error"]["message"]) == (404, True)


@pytest.mark.parametrize("host", ["localhost:8", "<b>", "[", "a b"])
def test_the_root_shows_names_as_text(host):
    name = "<script>\x1b[2J\x9b\udcff"
    response = send(Service(name=name), "GET", "/", headers={"Host": host})
    headers = response.headers
    assert (headers["content-type"], headers["x-content-type-options"]) == ("application/json", "nosniff")
    assert response.json()["model"] == name
    assert response.content.decode("ascii").replace("\n", "").isprintable()


def test_health_fails_with_no_engine():
    assert [send(Service(), "GET", path).status_code for path in ("/", "/health", "/metrics")] == [503, 503, 200]


@pytest.mark.parametrize(
    "options",
    [
        {"api_key": ""},
        {"cors_origins": "*"},
        {"max_requests": 0},
        {"allowed_hosts": "a"},
        {"allowed_hosts": ["https://a"]},
        {"think": "no"},
        {"thinking_budget": -1},
    ],
)
def test_bad_options(options):
    with pytest.raises(KvfoldError):
        ServerOptions(**options)
