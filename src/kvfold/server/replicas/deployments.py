"""The Serve deployments: `Replica` holds the models, and `Front` holds the routes."""

import asyncio
import os
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import psutil
import ray
from fastapi import FastAPI
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.deployment import Application
from ray.serve.handle import DeploymentHandle

from kvfold.errors import KvfoldError
from kvfold.server.app import create_app
from kvfold.server.errors import Failure
from kvfold.server.names import named_models
from kvfold.server.options import API_KEY_VARIABLE, DRAIN_SECONDS, RegistryOptions, ServerOptions
from kvfold.server.replicas.client import ReplicaService
from kvfold.server.replicas.loopback import bind_replica_to_node
from kvfold.server.replicas.pacing import Backpressure
from kvfold.server.replicas.router import PrefixRouter
from kvfold.server.run import freeze_imports
from kvfold.server.service import BATCH_SIZE, Delta, Event, Job, ModelCard, Pulled, Status

BATCH_SECONDS = 0.01  # a message through Ray costs more than a small model's token, so tokens travel in batches

_FRONT_ARGS = ("cors_origins", "allowed_hosts", "max_requests", "think", "thinking_budget")
_REGISTRY_ARGS = ("all", "memory", "keep_alive")
_SETTINGS: dict[str, Any] = {
    "max_ongoing_requests": 10_000,  # the front limits the queue, and the engine schedules it
    "graceful_shutdown_timeout_s": DRAIN_SECONDS,
    "graceful_shutdown_wait_loop_s": 0.2,
    "logging_config": {"log_level": "WARNING", "enable_access_log": False},
}


class Replica:
    """A registry, on the CPUs that Ray gives it. `pin`: no other application shares the machine."""

    def __init__(self, options: RegistryOptions, pin: bool) -> None:
        bind_replica_to_node()
        context = serve.get_replica_context()
        cpus = max(1, int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1)))
        if pin and hasattr(os, "sched_setaffinity"):
            _pin(context.rank.local_rank * cpus, cpus)

        from kvfold.kernels.cpu.cores import available_cores  # only replicas pay for PyTorch
        from kvfold.server.registry import Registry

        threads = min(cpus, available_cores())  # Ray counts hardware threads
        options = replace(options, arguments={**options.arguments, "threads": threads})
        self._registry = Registry(options, replica=context.replica_id.unique_id, share=min(1, cpus / _node_cpus()))
        self._paces: WeakValueDictionary[str, Backpressure] = WeakValueDictionary()  # each lasts as long as its stream
        freeze_imports()
        self._registry.prepare()

    async def generate(self, job: Job, stream: str | None) -> AsyncGenerator[list[Event]]:
        """With a name for the `stream`, it keeps pace with the front's reports."""
        pace = None if stream is None else self._paces.setdefault(stream, Backpressure())
        async with aclosing(self._registry.generate(job)) as batches:
            async for events in batches:
                yield events
                if pace is not None:
                    await pace.sent(len(events))
                if sum(event.size for event in events if isinstance(event, Delta)) < BATCH_SIZE:
                    await asyncio.sleep(BATCH_SECONDS)

    async def report(self, stream: str, read: int) -> None:
        if pace := self._paces.get(stream):
            pace.report(read)

    async def load(self, job: Job) -> list[Event]:
        return [event async for events in self._registry.generate(job) for event in events]

    async def status(self) -> list[Status]:
        return await self._registry.status()

    async def models(self) -> list[ModelCard]:
        return await self._registry.models()

    async def model(self, name: str) -> ModelCard | Failure:
        return await self._registry.model(name)

    async def pull(self, name: str) -> AsyncGenerator[Pulled | Failure]:
        async with aclosing(self._registry.pull(name)) as events:
            async for event in events:
                yield event

    def __del__(self) -> None:
        if hasattr(self, "_registry"):  # Serve calls this once requests have drained, and also if loading failed
            self._registry.close()


class Front:
    def __init__(self, replicas: DeploymentHandle[Any], options: Mapping[str, Any]) -> None:
        bind_replica_to_node()
        service = ReplicaService(replicas, paced=False)  # Serve's proxy takes all that it is sent, read or not
        # The key is read here, not from the config, which anyone who can see the cluster's state can read.
        self._app = create_app(service, ServerOptions(**options, api_key=os.getenv(API_KEY_VARIABLE)))

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app


def bind_replicas(options: RegistryOptions, *, count: int = 1, threads: int = 1, pin: bool = False) -> Application:
    """The options' `arguments` must leave out `threads`."""
    device = str(options.arguments.get("device", "auto"))
    if device.startswith("cuda:"):
        raise KvfoldError(f"Ray gives each replica a GPU of its own: ask for the device 'cuda', not {device!r}")
    deployment = serve.deployment(
        Replica,
        num_replicas=count,
        ray_actor_options={"num_cpus": threads, "num_gpus": int(device == "cuda")},
        request_router_config=RequestRouterConfig(request_router_class=PrefixRouter),  # type: ignore[arg-type]
        health_check_period_s=2,
        max_constructor_retry_count=count,
        **_SETTINGS,
    )
    return deployment.bind(with_absolute_paths(options), pin)


def with_absolute_paths(options: RegistryOptions) -> RegistryOptions:
    """Replicas have a working directory of their own. A `kv_dir` is a path even if it does not exist yet."""

    def absolute(model: str) -> str:
        return os.path.abspath(model) if os.path.exists(model) else model

    arguments = dict(options.arguments)
    if draft_model := arguments.get("draft_model"):
        arguments["draft_model"] = absolute(draft_model)
    if (kv_dir := arguments.get("kv_dir")) and not str(kv_dir).startswith("~"):
        arguments["kv_dir"] = os.path.abspath(kv_dir)
    return replace(options, models={name: absolute(each) for name, each in options.models.items()}, arguments=arguments)


def bind_front(args: Mapping[str, Any]) -> Application:
    arguments = dict(args)
    options = {name: arguments.pop(name) for name in _FRONT_ARGS if name in arguments}
    ServerOptions(**options)  # refuses bad values before any model loads
    given = arguments.pop("model", [])
    models = named_models([str(each) for each in (given if isinstance(given, list) else [given])])
    shared = {name: arguments.pop(name) for name in _REGISTRY_ARGS if name in arguments}
    served = RegistryOptions(models=models, arguments=arguments, **shared)
    for name, place in (("threads", "the Replica deployment's num_cpus"), ("api_key", API_KEY_VARIABLE)):
        if name in arguments:
            raise KvfoldError(f"{name} is not one of the application's args: set {place}")
    front = serve.deployment(serve.ingress()(Front), ray_actor_options={"num_cpus": 0}, **_SETTINGS)
    application: Application = front.bind(bind_replicas(served), options)
    return application


def _node_cpus() -> float:
    here = ray.get_runtime_context().get_node_id()
    return float(next(node["Resources"].get("CPU", 1) for node in ray.nodes() if node["NodeID"] == here))


def _pin(first: int, count: int) -> None:
    def physical_core(cpu: int) -> tuple[str, int]:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        return siblings.read_text() if siblings.exists() else "", cpu

    cpus = sorted(os.sched_getaffinity(0), key=physical_core)[first : first + count]
    if len(cpus) == count:
        for thread in psutil.Process().threads():
            os.sched_setaffinity(thread.id, cpus)
