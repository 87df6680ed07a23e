"""The time that a model takes to load, and the peak of memory, mapped pages included. Linux only.

python -m benchmarks.loading --weights int4                         # SmolLM2, or --model NAME
python -m benchmarks.loading --weights int4 --shape baichuan2-7b    # random weights of that shape
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.shapes import SHAPES, write_shape
from kvfold import LLM
from kvfold.cli.options import DEFAULT_MODEL


def megabytes(field: str) -> float:
    """VmRSS is what the process has in memory now, and VmHWM the most that it has had."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0]) * 1024 / 1e6


def measure(model: str, weights: str | None) -> None:
    imports, start = megabytes("VmRSS"), time.perf_counter()
    with LLM(model, weights=weights, speculate=None) as llm:
        seconds, held = time.perf_counter() - start, llm.stats().weight_bytes / 1e6
        peak, own = megabytes("VmHWM"), megabytes("RssAnon")
        print(f"imports {imports:,.0f} MB; {llm.weights} weights {held:,.1f} MB, loaded in {seconds:.2f} s")
        print(f"once loaded: {megabytes('VmRSS'):,.0f} MB, of which {own:,.0f} MB is not mapped from a file")
        print(f"peak while loading: {peak:,.0f} MB, {peak / (imports + held):.2f} times the imports and the weights")
        tokens = llm.generate(list(range(64)), max_tokens=16, ignore_eos=True).token_ids
        print(f"peak in all, after a prompt of 64 tokens and {len(tokens)} new ones: {megabytes('VmHWM'):,.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--weights")
    parser.add_argument("--shape", choices=SHAPES, help="random weights of this shape, in place of --model")
    options = parser.parse_args()
    if not options.shape:
        measure(options.model, options.weights)
        return
    with tempfile.TemporaryDirectory() as folder:
        write_shape(options.shape, Path(folder))
        # In a new process, so that writing the checkpoint leaves no freed memory for the load to reuse.
        subprocess.run(
            [sys.executable, "-m", "benchmarks.loading", "--model", folder, "--weights", options.weights or "int4"],
            check=True,
        )


if __name__ == "__main__":
    main()
