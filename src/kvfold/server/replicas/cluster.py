"""Runs replicas for as long as `kvfold serve` does."""

import logging
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import ray
from ray import serve
from ray._private.state import available_resources_per_node

from kvfold.errors import KvfoldError
from kvfold.server.errors import logger
from kvfold.server.hosts import is_loopback
from kvfold.server.options import RegistryOptions
from kvfold.server.replicas.client import ReplicaService
from kvfold.server.replicas.deployments import bind_replicas
from kvfold.server.replicas.loopback import start_local_ray, use_loopback
from kvfold.server.run import freeze_imports
from kvfold.server.service import Service


@contextmanager
def run_replicas(options: RegistryOptions, count: int, address: str | None = None) -> Iterator[Service]:
    """Starts `count` replicas that serve these models, on the Ray at `address` or on a new local one."""
    arguments = dict(options.arguments)
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        _connect(address)
        nodes = available_resources_per_node().values()
        if arguments.get("device") == "cuda" and (gpus := sum(int(node.get("GPU", 0)) for node in nodes)) < count:
            raise KvfoldError(f"{count} replicas need a GPU each, but Ray has {gpus} free")
        threads = share_cores([int(node.get("CPU", 0)) for node in nodes], count, arguments.pop("threads", None))
        application = bind_replicas(
            replace(options, arguments=arguments), count=count, threads=threads, pin=address is None
        )

        # The front stays in this process: one hop fewer for each token, and signals drain it as they do without Ray.
        serve.start(proxy_location="Disabled", logging_config={"log_level": "WARNING"})
        name = f"kvfold-{uuid.uuid4().hex[:8]}"
        stack.callback(serve.delete, name)  # waits while each replica flushes its disk cache
        try:
            handle = serve.run(application, name=name, route_prefix=None)
        except RuntimeError as error:
            raise KvfoldError(f"the replicas did not start: {str(error).strip().splitlines()[-1]}") from error
        logger.info(
            "%d replicas, with %d CPUs each, run on Ray at %s", count, threads, ray.get_runtime_context().gcs_address
        )
        freeze_imports()
        yield ReplicaService(handle, paced=True)


def share_cores(nodes: list[int], replicas: int, threads: int | None) -> int:
    """CPUs for each replica: `threads`, or as many as fit on nodes with these numbers of them."""
    for share in range(max(nodes), 0, -1) if threads is None else [threads]:
        if share > 0 and sum(cores // share for cores in nodes) >= replicas:
            return share
    each = 1 if threads is None else threads
    raise KvfoldError(f"{replicas} replicas with {each} CPUs each do not fit on Ray's {sum(nodes)} free CPUs")


def _connect(address: str | None) -> None:
    if address is None:
        return start_local_ray()
    if is_loopback(address.rpartition(":")[0]):
        use_loopback()
    try:
        ray.init(address=address, logging_level=logging.WARNING)
    except (ConnectionError, ValueError) as error:
        raise KvfoldError(f"cannot join Ray at {address}: {error}") from error
    return None
