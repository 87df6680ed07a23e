"""What a step of several rows costs, in steps of one row, and how near prefill attention comes to the int8 peak.

python -m benchmarks.steps MODEL [--rows 1 4 8 16] [--depth 0 16384] [--weights FORMAT] [--kv FORMAT] [--rounds N]

A step is the forward pass and the logits of all its rows, as when a draft is checked. A deep cache is filled with
copies of one real page, which attention reads as slowly as any other.
"""

import argparse
from statistics import median
from time import perf_counter

import torch

from kvfold.cache.pool import CachePool
from kvfold.cache.table import PageTable, plan
from kvfold.formats.catalog import PAGE, kv_format
from kvfold.kernels import get_backend
from kvfold.measure.costs import prefill_operations
from kvfold.models import Decoder, load_model

CHUNK = 256  # the rows of a step of prefill


def step(decoder: Decoder, table: PageTable, rows: int) -> float:
    """The seconds of a step at the end of the table, which is left as it was."""
    start, began = table.length, perf_counter()
    table.extend(rows)
    decoder.forward(range(1000, 1000 + rows), range(start, start + rows), plan([table], [rows], [start]))
    decoder.logits(range(rows if rows < CHUNK else 1))
    seconds = perf_counter() - began
    table.crop(start)
    return seconds


def filled(decoder: Decoder, kv: str, depth: int) -> PageTable:
    table = PageTable(CachePool(decoder.model.spec.cache_groups, kv_format(kv), torch.device("cpu"), held_inputs=CHUNK))
    if depth:
        table.extend(CHUNK)
        decoder.forward(range(1000, 1000 + CHUNK), range(CHUNK), plan([table], [CHUNK]))
    while table.length < depth:
        page = table.length // PAGE
        form = table.lasting_form(page)
        table.extend(PAGE)
        for arenas, slots in zip(table.arenas, table.slots, strict=True):
            arenas[form].slots[slots[form, page]] = arenas[form].slots[slots[form, page - 1]]
        table.settle()
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4, 6, 8, 12, 16])
    parser.add_argument("--depth", type=int, nargs="+", default=[0, 16384])
    parser.add_argument("--weights")
    parser.add_argument("--kv", default="int8")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    backend = get_backend("cpu")
    decoder = Decoder(load_model(args.model, backend=backend, weights=args.weights), CHUNK)
    tables = {depth: filled(decoder, args.kv, depth) for depth in args.depth}
    cases = [(depth, rows) for depth in args.depth for rows in (*args.rows, CHUNK)]
    rounds, peaks = [], []
    for _ in range(args.rounds):
        peaks.append(backend.limits()[1])
        rounds.append({(depth, rows): step(decoder, tables[depth], rows) for depth, rows in cases})
    seconds, peak = {case: median(each[case] for each in rounds) for case in cases}, median(peaks)

    def operations(depth: int) -> float:
        return prefill_operations(decoder.model.spec, depth + CHUNK) - prefill_operations(decoder.model.spec, depth)

    print(f"The int8 peak is {peak / 1e9:,.0f} Gop/s.")
    for depth in args.depth:
        one, least = seconds[depth, args.rows[0]], args.depth[0]
        steps = (
            f"{rows}: {1e3 * seconds[depth, rows]:.1f} ms ({seconds[depth, rows] / one:.2f})" for rows in args.rows
        )
        print(f"depth {depth:,}. {'; '.join(steps)}")
        rate = operations(depth) / seconds[depth, CHUNK]
        print(f"  prefill: {CHUNK / seconds[depth, CHUNK]:.1f} tokens a second, {rate / peak:.0%} of the peak")
        if depth != least:  # what depth adds is attention alone
            rate = (operations(depth) - operations(least)) / (seconds[depth, CHUNK] - seconds[least, CHUNK])
            print(f"  its attention: {rate / peak:.0%} of the peak")


if __name__ == "__main__":
    main()
