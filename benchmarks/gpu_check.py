"""Test and time the Triton back end on a GPU, and write a report. This is `make gpu-check`.

It is offline, uses random weights, and needs only torch, transformers, triton and pytest: kvfold needn't be installed
or built. It fails if a test fails or a benchmark cannot run. A missed speed target is reported, and is not a failure.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
TEST_SECONDS, BENCHMARK_SECONDS = 290, 180  # together under 8 minutes
MAX_WORKERS = 16  # tests spend their time compiling kernels, on the CPU
REHEARSED_TESTS = "test_a_replay_follows_a_pool or test_a_zero_row_gives_zeros"


def python(arguments: list[str], environment: dict[str, str], seconds: float | None) -> tuple[bool, str]:
    """Whether a process succeeded, and its output."""
    merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        run = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, timeout=seconds, **merged)
    except subprocess.TimeoutExpired as late:
        return False, f"{(late.stdout or b'').decode(errors='replace')}\nstopped after {seconds} s"
    return run.returncode == 0, run.stdout.decode(errors="replace")


def run_tests(environment: dict[str, str], rehearse: bool) -> tuple[str, list[str]]:
    """A summary, and the output of each worker that failed."""
    workers = 1 if rehearse else min(len(os.sched_getaffinity(0)), MAX_WORKERS)
    # tests/conftest.py and the property tests import hypothesis. Each folder below has a conftest.py of its own.
    command = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-p", "tests.triton.plugin"]
    command += ["--confcutdir=tests/kernels", "--ignore=tests/kernels/test_properties.py"]
    command += ["tests/kernels", "tests/triton/running", *(["-k", REHEARSED_TESTS] if rehearse else [])]
    one_thread, seconds = environment | {"OMP_NUM_THREADS": "1"}, None if rehearse else TEST_SECONDS
    with ThreadPoolExecutor(workers) as pool:
        shares = [[*command, f"--share={worker}/{workers}"] for worker in range(workers)]
        results = list(pool.map(lambda share: python(share, one_thread, seconds), shares))
    counts: Counter[str] = Counter()
    for _, output in results:
        for count, outcome in re.findall(r"(\d+) (passed|failed|error|skipped)", output.rstrip().rpartition("\n")[2]):
            counts[outcome] += int(count)
    failures = [output for succeeded, output in results if not succeeded]
    parts = [f"{count} {outcome}" for outcome, count in counts.items()]
    return ", ".join([*parts, f"{workers - len(failures)} of {workers} workers succeeded"]), failures


def run_benchmarks(environment: dict[str, str], rehearse: bool) -> tuple[list[dict[str, str]], list[str]]:
    """The rows that were measured, even if a later benchmark failed, and the output if one did."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["benchmarks/gpu_speed.py", folder, *["--toy"] * rehearse]
        succeeded, output = python(command, environment, None if rehearse else BENCHMARK_SECONDS)
    rows = [json.loads(line) for line in output.splitlines() if line.startswith('{"benchmark"')]
    return rows, [] if succeeded else [output]


def table(rows: list[dict[str, str]]) -> list[str]:
    lines = [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)] if rows else []
    return [f"| {' | '.join(cells)} |" for cells in lines]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"), help="default: %(default)s")
    parser.add_argument("--rehearse", action="store_true", help="try this script at toy sizes, on the CPU")
    options = parser.parse_args()
    if not (options.rehearse or torch.cuda.is_available()):
        sys.exit("PyTorch sees no GPU. To try this script under Triton's interpreter, pass --rehearse.")

    paths = [str(ROOT / "src"), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1", "KVFOLD_BACKEND": "triton"}
    environment |= (
        {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""} if options.rehearse else {"TRITON_INTERPRET": "0"}
    )
    start = time.monotonic()
    summary, failures = run_tests(environment, options.rehearse)
    print(f"tests: {summary}", file=sys.stderr)
    rows, errors = run_benchmarks(environment, options.rehearse)

    facts = {
        "device": "Triton's interpreter: a rehearsal, not a GPU result"
        if options.rehearse
        else torch.cuda.get_device_name(),
        "software": ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "triton")),
        "tests": summary,
        "time": f"{time.monotonic() - start:.0f} s",
        "verdict": "FAILED" if failures or errors else "passed",
    }
    lines = [
        "# GPU check",
        "",
        *table([{"item": name, "result": fact} for name, fact in facts.items()]),
        "",
        *table(rows),
    ]
    details = [f"\n## Failure\n\n````\n{output[-20000:]}\n````" for output in (*failures, *errors)]
    options.report.parent.mkdir(parents=True, exist_ok=True)
    options.report.write_text("\n".join([*lines, *details, ""]), encoding="utf-8")
    print(*details, *lines, f"\nwrote {options.report}", sep="\n")
    return int(bool(details))


if __name__ == "__main__":
    sys.exit(main())
