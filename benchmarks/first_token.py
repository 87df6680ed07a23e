"""Seconds from the end of `import torch` to the first text of `kvfold run`, with the model already on disk.

python -m benchmarks.first_token [OPTIONS OF kvfold run]
"""

import subprocess
import sys
import tempfile
from statistics import median
from time import perf_counter

RUNS = 5
CHILD = "import torch; print(flush=True); from kvfold.cli import main; main()"


def first_token(options: list[str]) -> float:
    # The disk cache is on, as it is by default, but empty.
    with tempfile.TemporaryDirectory() as pages:
        command = [sys.executable, "-c", CHILD, "run", "Why is the sky blue?", "--max-tokens", "4", "--kv-dir", pages]
        with subprocess.Popen([*command, *options], stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            start = perf_counter()
            process.stdout.read(1)
            seconds = perf_counter() - start
            process.stdout.read()
    if process.returncode:
        raise SystemExit(process.returncode)
    return seconds


def main() -> None:
    first, *runs = (first_token(sys.argv[1:]) for _ in range(RUNS + 1))
    print(f"first token: {median(runs):.2f} s after importing PyTorch, the median of {RUNS} runs")
    print(f"slowest: {max(runs):.2f} s; the run before them, which may download the model: {first:.2f} s")


if __name__ == "__main__":
    main()
