"""The server's process: its socket, its workers and its signals."""

import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import uvicorn

from kvfold.errors import KvfoldError
from kvfold.server.app import create_app
from kvfold.server.errors import logger
from kvfold.server.hosts import ANY_HOST, host_name, is_loopback
from kvfold.server.options import DRAIN_SECONDS, ServerOptions
from kvfold.server.service import Service


@contextmanager
def run_worker(arguments: Mapping[str, Any], progress: Callable[[], AbstractContextManager[Any]]) -> Iterator[Service]:
    """One worker in this process. `progress` gives the callback that follows its loading."""
    from kvfold.engine import LLM
    from kvfold.server.worker import Worker

    with progress() as report:
        llm = LLM(**arguments, progress=lambda stage, *counts: None if stage == "prefill" else report(stage, *counts))
    if advice := llm.engine.advice:
        logger.info(advice)
    with llm:
        yield Worker(llm, arguments["model"])


def run_server(workers: AbstractContextManager[Service], options: ServerOptions, host: str, port: int) -> None:
    """Serves until SIGTERM or Ctrl-C, lets the requests under way finish, and closes the workers."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%F %T"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False

    with _listen(host, port) as listener, workers as service:  # in this order, so that a busy port is reported at once
        # uvicorn raises the signal again once it has drained. By default, that would skip closing the workers.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        address, port = listener.getsockname()[:2]
        if options.api_key is None and not is_loopback(address):
            logger.warning("warning: other machines can reach this server, and it has no --api-key")
        logger.info("serving on http://%s:%d/v1", f"[{address}]" if ":" in address else address, port)
        config = uvicorn.Config(
            create_app(service, replace(options, allowed_hosts=_hosts(options, host, address))),
            log_config=None,
            access_log=False,
            ws="none",
            lifespan="off",  # nothing uses it, and a second Ctrl-C would end its task with a traceback
            timeout_keep_alive=75,  # longer than clients keep an idle connection, or their next request races its close
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
        gc.freeze()  # or each full collection would stop every request while it walks all that PyTorch has imported
        uvicorn.Server(config).run([listener])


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
