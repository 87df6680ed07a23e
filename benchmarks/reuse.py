"""Time to the first token of a 4,000-token prompt: cold, warm, and from disk in a new process.

python -m benchmarks.reuse [MODEL]
"""

import multiprocessing
import random
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from time import perf_counter

import kvfold
from kvfold.cli.options import DEFAULT_MODEL

TOKENS, RUNS = 4000, 3


def ask(model: str, kv_dir: str, seed: int, times: int) -> list[tuple[float, int, list[int]]]:
    """Each time that a new LLM gets the prompt: the seconds to its first token, the tokens reused, the reply."""
    prompt, results = random.Random(seed).choices(range(100, 30000), k=TOKENS), []
    with kvfold.LLM(model, kv_dir=kv_dir) as llm:
        for _ in range(times):
            start = perf_counter()
            stream = llm.stream(prompt, max_tokens=16, temperature=0, ignore_eos=True)
            next(stream)
            seconds = perf_counter() - start
            *_, last = stream
            results.append((seconds, last.completion.cached_tokens, last.completion.token_ids))
    return results


def main() -> None:
    model, runs = sys.argv[1] if sys.argv[1:] else DEFAULT_MODEL, []
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as kv_dir, ProcessPoolExecutor(1, context, max_tasks_per_child=1) as processes:
        for seed in range(RUNS):
            run = [each for times in (2, 1) for each in processes.submit(ask, model, kv_dir, seed, times).result()]
            if any(reply != run[0][2] for _, _, reply in run):
                raise SystemExit("the replies differ")
            runs.append(run)
    for index, name in enumerate(("cold", "warm", "from disk")):
        seconds = median(run[index][0] for run in runs)
        print(f"{name:>9}: {seconds * 1000:6.0f} ms, {runs[0][index][1]} tokens reused")


if __name__ == "__main__":
    main()
