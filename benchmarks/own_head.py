"""Decode speed with Qwen3.5's own head, on the 0.8B's shape with random 4-bit weights, against no drafts.

A random head guesses nothing, so acceptance is forced. The head really makes every guess, and each is then replaced by
the reply's true token or by a wrong one, in a pattern that gives 2.4 tokens a step.

python -m benchmarks.own_head
"""

import argparse
import random
import tempfile
from collections import deque
from itertools import cycle
from pathlib import Path
from statistics import median
from time import perf_counter

from benchmarks.shapes import write_shape
from kvfold.engine.core import Engine
from kvfold.engine.drafting.drafter import Drafts
from kvfold.engine.drafting.mtp_head import MtpDrafter
from kvfold.engine.request import Request
from kvfold.engine.results import Completion
from kvfold.engine.settings import Settings
from kvfold.errors import KvfoldError
from kvfold.kernels import get_backend
from kvfold.models import load_model, open_files
from kvfold.models.files.heads import inner_head

# How many of three guesses are right, in turn. Each is about two thirds as likely as the one before it.
RIGHT = (1, 3, 0, 2, 0, 3, 1, 0, 3, 1)
SAMPLING = {"greedy": {"temperature": 0}, "sampled": {"temperature": 0.7, "top_k": 20, "top_p": 0.8}}  # as Qwen advises


class ForcedDrafter(MtpDrafter):
    guesses = max(RIGHT)
    right = cycle(RIGHT)
    truth: list[int]  # the prompt and the reply
    seconds = 0.0

    def propose(self, wanted: dict[Request, int], cost: float) -> Drafts:
        (request,), start = wanted, perf_counter()
        count = min(self.guesses, request.max_length - len(request.tokens) - 1)
        assert len(super().propose({request: count}, 0.0)[request]) == count
        self.seconds += perf_counter() - start
        right, true = next(self.right), self.truth[len(request.tokens) :][:count]
        return {request: [token ^ (index >= right) for index, token in enumerate(true)]}


def fail(error: KvfoldError) -> None:
    raise error


def reply(engine: Engine, prompt: list[int], options: dict[str, object]) -> Completion:
    completion = deque(engine.stream(prompt, options), maxlen=1)[0].completion
    assert completion is not None
    return completion


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=144)
    parser.add_argument("--guesses", type=int, default=max(RIGHT), help="in each draft; any beyond three are wrong")
    parser.add_argument("--sampling", choices=SAMPLING, default="sampled")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_shape("qwen3.5-0.8b", Path(folder))
        files = open_files(folder)
        model = load_model(files, backend=get_backend("cpu"), weights="int4")
        found = inner_head(files, model)
        assert found is not None
        drafter, start = ForcedDrafter(found, model, fail), perf_counter()
        drafter.load()
        print(f"the head loads in {perf_counter() - start:.2f} s")
    drafter.guesses = options.guesses
    settings = Settings.check(label="shape", kv="int8", prefix_cache=False)
    plain, drafting = Engine(model, None, settings), Engine(model, None, settings, drafters=[drafter])
    weights = plain.stats().weight_bytes
    print(f"{weights / 1e6:.0f} MB of weights, and {(drafting.stats().weight_bytes - weights) / 1e6:.0f} MB to draft")

    prompt = random.Random(0).choices(range(model.spec.vocab), k=64)
    asked = {"max_tokens": options.tokens + 1, "ignore_eos": True, "seed": 0, **SAMPLING[options.sampling]}
    drafter.truth = prompt + reply(plain, prompt, asked).token_ids
    ratios = []
    for number in range(options.rounds):
        before, drafter.seconds = drafting.stats(), 0.0
        replies = {engine: reply(engine, prompt, asked) for engine in (plain, drafting)[:: -1 if number % 2 else 1]}
        if replies[plain].token_ids != replies[drafting].token_ids:
            raise SystemExit("the replies differ")
        slow, quick = (replies[engine].timings.decode for engine in (plain, drafting))
        steps = drafting.stats().steps - before.steps - 1
        ratios.append(slow / quick)
        print(
            f"{options.tokens / slow:.1f} and {options.tokens / quick:.1f} tokens a second, {ratios[-1]:.2f}x; "
            f"{options.tokens / steps:.2f} tokens a step; {1e3 * quick / steps:.1f} ms a step, "
            f"of which {1e3 * drafter.seconds / steps:.1f} draft"
        )
    print(f"median {median(ratios):.2f}x, from {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main()
