"""`kvfold bench`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from kvfold.cli.options import DEFAULT_MODEL, Device, Model, Revision, Threads
from kvfold.cli.report import (
    Json,
    KvList,
    Plot,
    WeightsList,
    count_list,
    kv_list,
    print_json,
    print_table,
    weights_list,
)
from kvfold.cli.terminal import printable, progress_bars
from kvfold.errors import KvfoldError
from kvfold.measure.charts import check_chart, draw_speed

if TYPE_CHECKING:
    from kvfold.measure.speed import Speed

DEFAULT_DEPTHS = 128, 1024, 4096
HEADINGS = (
    "weights",
    "cache",
    "depth",
    "batch",
    "prefill\ntokens/s",
    "Gop/s",
    "of\nlimit",
    "decode\ntokens/s",
    "GB/s",
    "of\nlimit",
)


def bench(
    model: Model = DEFAULT_MODEL,
    revision: Revision = None,
    device: Device = "auto",
    threads: Threads = None,
    weights: WeightsList = None,
    kv: KvList = "f16,int8,int4",
    depth: Annotated[
        str | None, Option(metavar="N,M", help="Prompt lengths.", show_default=",".join(map(str, DEFAULT_DEPTHS)))
    ] = None,
    batch: Annotated[str, Option(metavar="N,M", help="Sequences at once.")] = "1",
    repeats: Annotated[int, Option(min=1, metavar="N", help="Runs of each case; the median is shown.")] = 1,
    json: Json = False,
    plot: Plot = None,
) -> None:
    """Time prefill and decode by depth, batch and format, against this machine's limits."""
    formats = [None] if weights is None else weights_list(weights)
    caches, batches = kv_list(kv), count_list(batch, "--batch")
    depths = None if depth is None else count_list(depth, "--depth")
    if plot is not None:
        check_chart(plot)

    from kvfold.kernels import get_backend
    from kvfold.measure.speed import HEADROOM, Limits, measure, median_limits
    from kvfold.models import load_model, open_files, read_spec

    backend = get_backend(device, threads)
    with progress_bars() as progress:
        spec = read_spec(open_files(model, revision, progress))
    deepest = spec.max_context - HEADROOM
    depths = depths or sorted({max(1, min(each, deepest)) for each in DEFAULT_DEPTHS})
    if depths[-1] > deepest:
        raise KvfoldError(
            f"a depth of {depths[-1]:,} and {HEADROOM} new tokens do not fit a context of {spec.max_context:,}"
        )
    cases = [(name, tokens, sequences) for sequences in batches for tokens in depths for name in caches]
    seen: list[Limits] = []
    rows = []
    with progress_bars() as progress:
        for name in formats:
            loaded = load_model(model, backend=backend, weights=name, revision=revision, progress=progress)
            rows += measure(loaded, cases, repeats=repeats, seen=seen, progress=progress)
            del loaded  # before the next format is loaded beside it
    if (limits := median_limits(seen)) is not None:
        rows = [row.against(limits) for row in rows]

    title = f"{printable(model)} on {backend.path}" + (f", threads: {backend.threads}" if backend.name == "cpu" else "")
    if json:
        print_json(model=model, path=backend.path, threads=backend.threads, limits=limits, results=rows)
    else:
        print(title)
        if limits is not None:
            peak = f"{limits.operations_per_second / 1e9:,.0f} Gop/s in int8"
            print(f"Limits, as measured now: {peak}, and {limits.bytes_per_second / 1e9:,.1f} GB/s from memory")
        print()
        print_table(HEADINGS, map(_cells, rows), labels=2)
    if plot is not None:
        draw_speed(rows, title, plot)


def _cells(row: "Speed") -> list[str]:
    shares = ["-" if share is None else f"{share:.0%}" for share in (row.prefill_share, row.decode_share)]
    prefill = f"{row.prefill:,.0f}", f"{row.prefill_operations_per_second / 1e9:,.0f}", shares[0]
    decode = f"{row.decode:,.1f}", f"{row.decode_bytes_per_second / 1e9:,.1f}", shares[1]
    return [row.weights, row.kv, f"{row.depth:,}", str(row.batch), *prefill, *decode]
