"""Keeps a Ray that kvfold starts to this machine.

Left alone, Ray finds its address by connecting a socket to a public one, listens on every interface, and asks cloud
metadata services where it runs, even with usage reporting off. Two of these have no setting, so they are patched.
That takes Ray's private names, which is why pyproject.toml allows only the releases that have been tested.
"""

import logging
import os
from typing import Any
from unittest.mock import patch

import ray
from ray._private import ray_constants
from ray._private.node import Node

from kvfold.server.hosts import is_loopback


def use_loopback() -> None:
    """Makes this process, and those that it starts, take the loopback address as the node's."""
    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False


def start_local_ray() -> None:
    use_loopback()
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_worker_niceness", "0")  # at Ray's 15, any other busy process starves the replicas
    os.environ.setdefault("PYTHONWARNINGS", "ignore::DeprecationWarning")  # Serve warns of its own calls to Ray
    # Without a dashboard, Ray still starts its process, for the one module that makes the metadata requests.
    with patch.object(Node, "start_api_server"):
        ray.init(
            address="local",
            include_dashboard=False,
            resources={"TPU": 0},  # on a machine with one, Ray would ask the cloud about it
            object_store_memory=256 << 20,  # only requests and tokens pass through it
            logging_level=logging.WARNING,
        )


def bind_replica_to_node() -> None:
    """Serve opens a gRPC port on all interfaces once a replica is built. On a loopback node, keep that there too."""
    address = ray.util.get_node_ip_address()
    if is_loopback(address):
        from ray.serve._private import replica

        module: Any = replica
        bind, host = module.add_port_to_grpc_server, f"[{address}]" if ":" in address else address
        module.add_port_to_grpc_server = lambda server, _: bind(server, f"{host}:0")
