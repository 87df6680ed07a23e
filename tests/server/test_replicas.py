"""The application builder with the example config, and joining a cluster. test_serve.py covers the rest."""

import asyncio
import gc
import json
import os
import socket
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import openai
import psutil
import pytest
import ray
import yaml
from packaging.requirements import Requirement
from packaging.version import Version
from ray.serve.handle import DeploymentBroadcastResponse

from kvfold import KvfoldError
from kvfold.server import limits
from kvfold.server.options import RegistryOptions
from kvfold.server.replicas import application, client
from kvfold.server.replicas.cluster import share_cores
from kvfold.server.replicas.deployments import with_absolute_paths
from tests.server.process import KEY, PATIENCE, PATIENT_RAY, Server, ServerProcess, is_alive, wait_until

ROOT = Path(__file__).parents[2]
# What the dashboard does with the config that `serve deploy` sends it. The cluster lasts until standard input closes.
DEPLOY = """
import json, pathlib, sys
import ray
from ray import serve
from ray.serve.context import _get_global_client
from ray.serve.schema import ServeDeploySchema
from kvfold.server.replicas.loopback import start_local_ray

config = ServeDeploySchema(**json.loads(sys.argv[1]))
start_local_ray()
serve.start(config.proxy_location, config.http_options.model_dump(include={"host", "port"}))
_get_global_client().deploy_apps(config)
pathlib.Path(sys.argv[2]).write_text(ray.get_runtime_context().gcs_address)
sys.stdin.read()
ray.shutdown()
"""


def is_healthy(server):
    with suppress(httpx.TransportError):  # the proxy is not listening yet
        return server.http.get("/health").is_success
    return False


@pytest.fixture(scope="module")
def deployed(model, tmp_path_factory):
    if psutil.cpu_count() < 2:
        pytest.skip("each replica needs a core")
    home = tmp_path_factory.mktemp("cluster")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    config = yaml.safe_load((ROOT / "examples/ray_serve.yaml").read_text())
    config["http_options"]["port"] = port
    config["applications"][0]["args"] |= {"model": str(model), "think": True}
    config["applications"][0]["deployments"][0] |= {"num_replicas": 1, "ray_actor_options": {"num_cpus": 1}}
    command, environment = [sys.executable, "-c", DEPLOY], os.environ | PATIENT_RAY
    environment |= {"HOME": str(home), "KVFOLD_API_KEY": KEY}
    address = home / "address"
    with psutil.Popen([*command, json.dumps(config), address], stdin=subprocess.PIPE, env=environment) as driver:
        wait_until(lambda: driver.poll() is not None or (address.exists() and address.read_text()))
        assert driver.poll() is None
        server, family = Server(port), driver.children(recursive=True)
        server.home, server.ray_address = home, address.read_text()
        wait_until(lambda: is_healthy(server))
        yield server
    wait_until(lambda: not any(map(is_alive, family)))


def says_its_line(server):
    chunks = server.client.chat.completions.create(
        model="any",
        messages=[{"role": "user", "content": "Hello"}],
        stream=True,
        extra_body={"chat_template_kwargs": {"cue": "@words"}},
    )
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "one two; three; four"


def test_the_example_config_streams_and_keeps_the_key_and_the_limits(deployed):
    assert says_its_line(deployed)
    with pytest.raises(openai.AuthenticationError):
        deployed.client.with_options(api_key="wrong").models.list()
    assert deployed.http.post("/v1/completions", content=b" " * (limits.MAX_BODY_BYTES + 1)).status_code == 413
    assert deployed.http.post("/v1/completions", json={"prompt": ""}).status_code == 400
    assert deployed.http.get("/health", headers={"Host": "other.example"}).status_code == 403
    assert deployed.http.get("/").json()["base_urls"]["openai"] == f"http://127.0.0.1:{deployed.port}/v1"


@pytest.mark.parametrize("stream", [False, True])
def test_leaving_cancels_through_serves_proxy(deployed, stream):
    before = deployed.metric("engine_generated_tokens_total")
    with deployed.post_and_hold({"prompt": "Go", "max_tokens": 100_000, "ignore_eos": True, "stream": stream}):
        wait_until(lambda: deployed.metric("engine_generated_tokens_total") > before)
    deployed.wait_until_idle()
    assert deployed.metric("engine_generated_tokens_total") - before < 100_000


def test_joining_a_cluster_and_leaving_it_as_it_was(deployed, model, tmp_path):
    arguments = "--model", model, "--no-kv-dir", "--threads", 1, "--ray-address", deployed.ray_address
    joined = ServerProcess(tmp_path, *arguments, home=deployed.home)
    try:
        assert says_its_line(joined)
        assert 0 < joined.metric("engine_kv_memory") <= psutil.virtual_memory().total / 4  # at most half of the CPUs
        joined.process.terminate()
        assert joined.process.wait(PATIENCE) == 0
    finally:
        joined.stop()
    assert says_its_line(deployed)


@pytest.mark.parametrize(
    ("args", "named"),
    [
        ({}, "model"),
        ({"model": "m", "threads": 2}, "num_cpus"),
        ({"model": "m", "api_key": "k"}, "KVFOLD_API_KEY"),
        ({"model": "m", "max_requests": 0}, "max_requests"),
        ({"model": "m", "thinking_budget": -1}, "thinking_budget"),
        ({"model": "m", "device": "cuda:1"}, "cuda:1"),
    ],
)
def test_bad_application_args(args, named):
    with pytest.raises(KvfoldError, match=named):
        application(args)


def test_no_ray_is_allowed_whose_private_names_are_untested():
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["ray"]
    (allowed,) = (each.specifier for each in map(Requirement, extra) if each.name == "ray")
    tested = Version(ray.__version__)
    assert tested in allowed
    assert f"{tested.major}.{tested.minor + 1}" not in allowed


@pytest.mark.parametrize("leaves", [True, False], ids=["the client leaves", "no replica replies"])
def test_a_broadcast_that_is_cut_short_logs_nothing(monkeypatch, leaves):
    monkeypatch.setattr(client, "REPLY_SECONDS", PATIENCE if leaves else 0.01)
    logged = []

    async def run():
        asyncio.get_running_loop().set_exception_handler(lambda _, context: logged.append(context["message"]))
        asked = asyncio.Event()

        async def never():
            asked.set()
            await asyncio.Event().wait()

        async def replicas():
            return [SimpleNamespace(get_async=never)]

        handle = SimpleNamespace(options=dict, broadcast=lambda _: DeploymentBroadcastResponse(replicas(), None))
        status = asyncio.create_task(client.ReplicaService(handle, paced=True).status())
        if not leaves:
            assert await status == []
            return
        await asked.wait()
        status.cancel()
        with pytest.raises(asyncio.CancelledError):
            await status

    asyncio.run(run())
    gc.collect()
    assert not logged


def test_cores_are_shared_out_node_by_node():
    assert [share_cores([8], 2, None), share_cores([8, 4], 2, None), share_cores([8, 8], 3, None)] == [4, 4, 4]
    assert share_cores([8], 2, 3) == 3
    for replicas, threads in ((3, None), (2, 2), (1, 0)):
        with pytest.raises(KvfoldError, match="do not fit"):
            share_cores([2], replicas, threads)


def test_replicas_get_paths_that_hold_in_any_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "local").mkdir()
    given = RegistryOptions(models={"a": "local", "b": "on/the-hub"}, arguments={"kv_dir": "not-yet"})
    absolute = with_absolute_paths(given)
    assert absolute.models == {"a": str(tmp_path / "local"), "b": "on/the-hub"}
    assert absolute.arguments == {"kv_dir": str(tmp_path / "not-yet")}
