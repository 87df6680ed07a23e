"""Run the race, merge its results into a JSON file, print the tables and draw the chart."""

import argparse
import json
import platform
import random
import sys
import time
from contextlib import ExitStack
from datetime import UTC, datetime
from fnmatch import fnmatch
from itertools import groupby
from pathlib import Path
from typing import Any

from benchmarks.race import report
from benchmarks.race.course import WORKLOADS, Workload
from benchmarks.race.setup import DEFAULT_PEERS
from benchmarks.race.worker import ROOT, Worker
from kvfold.kernels import get_backend

STEPS = 64  # decode steps in a timed run
SHALLOW = 512  # up to this depth every run has fresh prompts; beyond it, the cache is filled once
TOKEN_IDS = range(1000, 49_000)  # ordinary tokens of both models
SETTLE = 0.1  # seconds for the last runner's threads to stop spinning


def race(workload: Workload, workers: list[Worker]) -> dict[str, dict[str, Any]]:
    """Each runner's version and its tokens a second in every round."""
    deep = workload.kind == "decode" and workload.depth > SHALLOW
    results = {worker.runner.name: {"version": worker.version, "rates": []} for worker in workers}
    for worker in workers:
        if deep:
            results[worker.runner.name] |= fill(workload, worker)
        else:
            worker.call("prefill", prompts=prompts(workload.batch, min(workload.depth, SHALLOW)), room=STEPS)
            worker.call("decode", steps=2)
    for _ in range(workload.rounds):
        for worker in workers:
            time.sleep(SETTLE)
            if not deep:
                seconds = worker.call("prefill", prompts=prompts(workload.batch, workload.depth), room=STEPS)
            if workload.kind == "decode":
                seconds = worker.call("decode", steps=STEPS)
            rate = workload.batch * (STEPS if workload.kind == "decode" else workload.depth) / seconds
            results[worker.runner.name]["rates"].append(round(rate, 2))
            print(f"{workload.name:<22}{worker.runner.name:<28}{rate:>9.1f} tokens/s", file=sys.stderr)
        workers = contenders(workers[::-1], results)
    return results


def fill(workload: Workload, worker: Worker) -> dict[str, Any]:
    """Fill a deep cache. Each round goes on from the last, so start where the middle round will be at the depth."""
    [prompt], room = prompts(1, workload.depth - workload.rounds // 2 * STEPS), workload.rounds * STEPS
    if worker.runner.tiled:
        worker.call("tile", prompt=prompt, room=room)
        return {"tiled": True}
    return {"fill_rate": round(len(prompt) / worker.call("prefill", prompts=[prompt], room=room), 2)}


def contenders(workers: list[Worker], results: dict[str, dict[str, Any]]) -> list[Worker]:
    """A peer at under half the best peer's speed cannot decide the ratio, and would take most of the race's time."""
    best = {name: max(result["rates"]) for name, result in results.items()}
    bar = max((rate for name, rate in best.items() if not report.is_ours(name)), default=0) / 2
    return [worker for worker in workers if report.is_ours(worker.runner.name) or best[worker.runner.name] >= bar]


def prompts(count: int, length: int) -> list[list[int]]:
    """Fresh random ids, so that no prefix cache answers."""
    return [random.choices(TOKEN_IDS, k=length) for _ in range(count)]


def processor() -> str:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    return names[0].partition(":")[2].strip() if names else platform.machine()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    parser.epilog = f"workloads: {' '.join(workload.name for workload in WORKLOADS)}"
    parser.add_argument(
        "patterns", nargs="*", default=["*"], help="workloads to run, such as 'smollm2/*' (default: all)"
    )
    parser.add_argument("--peers", type=Path, default=DEFAULT_PEERS, help="where setup put the peers")
    parser.add_argument("--threads", type=int, help="default: the cores available")
    parser.add_argument("--results", type=Path, default=ROOT / "benchmarks" / "race" / "results.json")
    parser.add_argument("--chart", type=Path, default=ROOT / "docs" / "images" / "decode.svg")
    parser.add_argument("--report", action="store_true", help="run nothing: report the results that are there")
    args = parser.parse_args()
    for pattern in args.patterns:
        if not any(fnmatch(workload.name, pattern) for workload in WORKLOADS):
            parser.error(f"no workload matches {pattern!r}")
    chosen = [each for each in WORKLOADS if not args.report and any(fnmatch(each.name, p) for p in args.patterns)]
    if chosen and not (args.peers / "models").is_dir():
        parser.error(f"no peers in {args.peers}: run `python -m benchmarks.race.setup` first")

    threads = get_backend("cpu", args.threads).threads
    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    for _, league in groupby(chosen, key=lambda workload: workload.league):
        with ExitStack() as stack:
            workers: dict[str, Worker] = {}
            for workload in league:
                for runner in workload.runners:
                    if runner.name not in workers:
                        worker = Worker(runner, args.peers.resolve(), workload.model, threads)
                        workers[runner.name] = stack.enter_context(worker)
                # A workload is replaced whole, since only runs that alternated can be compared.
                results[workload.name] = {
                    "date": f"{datetime.now(UTC):%Y-%m-%d}",
                    "machine": f"{processor()}, {threads} threads",
                    "runners": race(workload, [workers[runner.name] for runner in workload.runners]),
                }
                args.results.write_text(json.dumps(results, indent=1) + "\n")
    print(report.tables(results))
    report.draw(results, args.chart)


if __name__ == "__main__":
    main()
