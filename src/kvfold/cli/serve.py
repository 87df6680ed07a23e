"""`kvfold serve`."""

from typing import Annotated

from typer import Option

from kvfold.cli.options import DEFAULT_MODEL, EngineOptions, Thinking, option
from kvfold.cli.terminal import progress_bars
from kvfold.extras import needs_extra
from kvfold.server.names import named_models
from kvfold.server.options import API_KEY_VARIABLE, RegistryOptions, ServerOptions


def serve(
    options: EngineOptions,
    thinking: Thinking,
    model: Annotated[
        list[str] | None,
        option("Model", "[NAME=]MODEL", "Any model that `run` takes. Repeat for more.", "--model", "-m"),
    ] = None,
    all_: Annotated[bool, option("Model", "", "Also serve every model that `kvfold models` lists.", "--all")] = False,
    memory: Annotated[
        str | None,
        option("Model", "SIZE", "One budget for all weights and caches.", show_default="3/4 of what is free"),
    ] = None,
    keep_alive: Annotated[
        str | None,
        option("Model", "TIME", "Unload a model after this long idle; -1 is never.", show_default="5m, or -1 for one"),
    ] = None,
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
        int | None, Option(metavar="N", min=1, help="Run this many copies of the server on Ray Serve.")
    ] = None,
    ray_address: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Join this Ray cluster instead of starting a local one.")
    ] = None,
) -> None:
    """Serve models: a chat page, and OpenAI's, Anthropic's and Ollama's HTTP APIs."""
    server = ServerOptions(
        api_key=api_key,
        cors_origins=cors_origin or (),
        allowed_hosts=allowed_host or (),
        max_requests=max_requests,
        think=thinking.think,
        thinking_budget=thinking.thinking_budget,
    )
    models = named_models(model or ([] if all_ else [DEFAULT_MODEL]))
    served = RegistryOptions(
        models=models, all=all_, memory=memory, keep_alive=keep_alive, arguments=options.arguments()
    )
    on_ray = replicas is not None or ray_address is not None
    with needs_extra("ray" if on_ray else "serve"):
        from kvfold.server.run import run_registry, run_server

        if on_ray:
            from kvfold.server.replicas.cluster import run_replicas

            service = run_replicas(served, replicas or 1, ray_address)
        else:
            service = run_registry(served, progress_bars)
        run_server(service, server, host, port)
