"""`kvfold serve`."""

from typing import Annotated

from typer import Option

from kvfold.cli.options import LlmOptions, Thinking
from kvfold.cli.terminal import progress_bars
from kvfold.extras import needs_extra
from kvfold.server.options import API_KEY_VARIABLE, ServerOptions


def serve(
    options: LlmOptions,
    thinking: Thinking,
    host: Annotated[str, Option(metavar="ADDRESS", help="Where to listen; 0.0.0.0 is every interface.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar=API_KEY_VARIABLE, help="Require this key of clients.")
    ] = None,
    cors_origin: Annotated[
        list[str] | None, Option(metavar="ORIGIN", help="Let this site's pages call the server. Repeat for more.")
    ] = None,
    allowed_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="Also answer to this name, such as a proxy's. Repeat for more.")
    ] = None,
    max_requests: Annotated[
        int, Option(metavar="N", min=1, help="Requests running or waiting; more get a 429.")
    ] = ServerOptions.max_requests,
    replicas: Annotated[
        int | None, Option(metavar="N", min=1, help="Run this many copies of the model on Ray Serve.")
    ] = None,
    ray_address: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Join this Ray cluster instead of starting a local one.")
    ] = None,
) -> None:
    """Serve a model over OpenAI's and Anthropic's HTTP APIs."""
    server = ServerOptions(
        api_key=api_key,
        cors_origins=cors_origin or (),
        allowed_hosts=allowed_host or (),
        max_requests=max_requests,
        think=thinking.think,
        thinking_budget=thinking.thinking_budget,
    )
    on_ray = replicas is not None or ray_address is not None
    with needs_extra("ray" if on_ray else "serve"):
        from kvfold.server.run import run_server, run_worker

        if on_ray:
            from kvfold.server.replicas.cluster import run_replicas

            workers = run_replicas(options.arguments(), replicas or 1, ray_address)
        else:
            workers = run_worker(options.arguments(), progress_bars)
        run_server(workers, server, host, port)
