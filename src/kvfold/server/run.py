"""The server's process: its socket, its models and its signals."""

import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from typing import Any

import uvicorn

from kvfold.errors import KvfoldError
from kvfold.server.app import create_app
from kvfold.server.errors import logger
from kvfold.server.hosts import ANY_HOST, host_name, is_loopback
from kvfold.server.options import DRAIN_SECONDS, RegistryOptions, ServerOptions
from kvfold.server.service import Service


@contextmanager
def run_registry(options: RegistryOptions, progress: Callable[[], AbstractContextManager[Any]]) -> Iterator[Service]:
    """The models in this process. `progress` gives the callback that follows the work before it serves."""
    from kvfold.server.registry import Registry

    with closing(Registry(options)) as registry:
        freeze_imports()
        with progress() as report:
            registry.prepare(report)
        yield registry


def freeze_imports() -> None:
    """Or each full collection would stop every request while it walks all that PyTorch has imported.

    What is frozen is never collected, so this must come before any model is loaded.
    """
    gc.freeze()


def run_server(models: AbstractContextManager[Service], options: ServerOptions, host: str, port: int) -> None:
    """Serves until SIGTERM or Ctrl-C, lets the requests under way finish, and closes the models."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%F %T"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False

    with _listen(host, port) as listener, models as service:  # in this order, so that a busy port is reported at once
        # uvicorn raises the signal again once it has drained. By default, that would skip closing the models.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        address, port = listener.getsockname()[:2]
        if options.api_key is None and not is_loopback(address):
            logger.warning("warning: other machines can reach this server, and it has no --api-key")
        logger.info("serving on %s/v1", _url(address, port))
        logger.info(
            "to chat, open %s in a browser", _url({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address), port)
        )
        options = replace(options, allowed_hosts=_hosts(options, host, address), on_loopback=is_loopback(address))
        config = uvicorn.Config(
            create_app(service, options),
            log_config=None,
            access_log=False,
            ws="none",
            lifespan="off",  # nothing uses it, and a second Ctrl-C would end its task with a traceback
            timeout_keep_alive=75,  # longer than clients keep an idle connection, or their next request races its close
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
        uvicorn.Server(config).run([listener])


def _url(address: str, port: int) -> str:
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


def _hosts(options: ServerOptions, host: str, address: str) -> list[str]:
    """A server that other machines can reach has names that it cannot know, so it takes any unless some are listed."""
    if not is_loopback(address) and not options.allowed_hosts:
        return [ANY_HOST]
    return [*options.allowed_hosts, *filter(host_name, [host])]


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise KvfoldError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a token must not wait for the last one's ACK
    return listener
