"""`kvfold plan`."""

from dataclasses import asdict
from typing import Annotated

from typer import Option

from kvfold.cache.sizes import available_memory, format_size, parse_size
from kvfold.cli.options import DEFAULT_MODEL, Model, Revision
from kvfold.cli.report import Json, KvList, WeightsList, kv_list, print_json, print_table, weights_list
from kvfold.cli.terminal import printable, progress_bars
from kvfold.errors import KvfoldError


def plan(
    model: Model = DEFAULT_MODEL,
    revision: Revision = None,
    weights: WeightsList = None,
    kv: KvList = "all",
    context: Annotated[
        int | None, Option(min=1, metavar="TOKENS", help="The length to cost.", show_default="the model's limit")
    ] = None,
    memory: Annotated[
        str | None, Option(metavar="SIZE", help="Room for weights and cache, such as 8GB.", show_default="what is free")
    ] = None,
    json: Json = False,
) -> None:
    """Show what each format takes, and the longest context that fits. The model is not loaded."""
    formats, caches = None if weights is None else weights_list(weights), kv_list(kv)
    given = None if memory is None else parse_size(memory, "memory")

    from kvfold.measure.plan import make_plan
    from kvfold.models import open_files, read_spec

    with progress_bars() as progress:
        files = open_files(model, revision, progress)
    spec = read_spec(files)
    if context is not None and context > spec.max_context:
        raise KvfoldError(f"--context is {context:,} tokens, but the model's limit is {spec.max_context:,}")
    room = given or available_memory()
    result = make_plan(files, weights=formats, kv=caches, context=context or spec.max_context, memory=room)
    if json:
        print_json(model=model, **asdict(result))
        return

    layers = len(spec.layers)
    print(f"{printable(model)}: {spec.family}, {layers} layers, a context of up to {spec.max_context:,} tokens\n")
    print_table(
        ["cache", "a token", f"{result.context:,} tokens"],
        ([name, format_size(cache.bytes_per_token), format_size(cache.bytes)] for name, cache in result.kv.items()),
    )
    if result.state_bytes:
        print(f"\nThat includes {format_size(result.state_bytes)} of recurrent state, for a sequence of any length.")
    print(f"\nThe longest context in {format_size(room)}{'' if given else ' of free memory'}, by cache format:\n")
    longest = {name: [cache.longest_context[name] for cache in result.kv.values()] for name in result.weights}
    print_table(
        ["weights", "size", *caches],
        (
            [name, format_size(result.weights[name]), *(f"{n:,}" if n else "-" for n in longest[name])]
            for name in result.weights
        ),
    )
    if result.disk_bytes:
        print(f"\nAnother {format_size(result.disk_bytes)} of per-layer embeddings stay on disk, read a row at a time.")
