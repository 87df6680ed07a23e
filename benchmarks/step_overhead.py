"""How a decode step divides between the kernels and everything else: scheduling, page tables, sampling and text.

python -m benchmarks.step_overhead
"""

import random
from statistics import median
from time import perf_counter
from unittest.mock import patch

import kvfold
from kvfold.cli.options import DEFAULT_MODEL
from kvfold.kernels import get_backend

STEPS = 150
SAMPLING = {
    "greedy": {"temperature": 0},
    "top-p": {"temperature": 0.8, "top_p": 0.9},
    "top-k, top-p, penalty": {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.1},
}


class TimedPrograms:
    """Stands in for a back end's `compile`, and adds up the time spent inside its programs."""

    def __init__(self, compile):
        self.compile, self.seconds = compile, 0.0

    def __call__(self, instructions):
        program = self.compile(instructions)

        def timed(*arguments):
            start = perf_counter()
            program(*arguments)
            self.seconds += perf_counter() - start

        return timed


def measure(llm: kvfold.LLM, programs: TimedPrograms, depth: int, batch: int, options: dict) -> tuple[float, float]:
    """The median seconds of a step, and of its part outside the programs."""
    prompts = [random.Random(seed).choices(range(100, 30000), k=depth) for seed in range(batch)]
    streams = [llm.stream(prompt, max_tokens=STEPS + batch + 1, ignore_eos=True, **options) for prompt in prompts]
    for stream in reversed(streams):
        next(stream)
    steps = []
    for _ in range(STEPS):
        start, inside = perf_counter(), programs.seconds
        next(streams[0])  # the newest, so the only one with no chunks waiting
        seconds = perf_counter() - start
        steps.append((seconds, seconds - (programs.seconds - inside)))
    return median(step[0] for step in steps), median(step[1] for step in steps)


def main() -> None:
    backend = get_backend()
    programs = TimedPrograms(backend.compile)
    with patch.object(backend, "compile", programs), kvfold.LLM(DEFAULT_MODEL, weights="int4") as llm:
        for depth, batch in ((16, 1), (7680, 1), (16, 16)):
            for name, options in SAMPLING.items():
                step, outside = (1000 * each for each in measure(llm, programs, depth, batch, options))
                print(
                    f"depth {depth:>4}, batch {batch:>2}, {name:>21}: {step:5.2f} ms, {outside:.2f} outside the kernels"
                )


if __name__ == "__main__":
    main()
