"""Check that time per token grows no faster than depth, and private memory by the pages alone, up to 76,800 tokens.

    python -m benchmarks.scaling

The model is small and random, so that the fill takes seconds. It exits with 1 if either check fails.
"""

import random
import tempfile
from statistics import median

import psutil

import kvfold
from tests.tiny_models import save_tiny_model

DEPTHS = 9600, 19_200, 38_400, 76_800
SHAPE = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 4}
STEPS, ROUNDS = 64, 7
# Noise, and the cache falling out of the CPU's own caches as it grows. Quadratic time would show as 2.
TIME_SLACK = 1.5
MEMORY_SLACK = 16e6  # bytes: the lists of token ids, and huge pages that are partly used


def private_bytes() -> int:
    return psutil.Process().memory_full_info().uss


def step_seconds(llm: kvfold.LLM, prompt: list[int]) -> float:
    return llm.generate(prompt, max_tokens=STEPS + 1, temperature=0, ignore_eos=True).timings.decode / STEPS


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(folder, tokenizer=False, max_position_embeddings=DEPTHS[-1] + 2 * STEPS, **SHAPE)
        llm = kvfold.LLM(folder)
    ids = random.Random(0).choices(range(llm.engine.vocab), k=DEPTHS[-1])
    pages, private = [], []
    for depth in DEPTHS:
        step_seconds(llm, ids[:depth])
        pages.append(llm.stats().kv_bytes)
        private.append(private_bytes())
    # Every depth is now a cached prefix, so they can take turns.
    rounds = [[step_seconds(llm, ids[:depth]) for depth in DEPTHS] for _ in range(ROUNDS)]
    times = [median(column) for column in zip(*rounds, strict=True)]

    print("| depth | ms a token | ns a token for each cached one | pages, MB | private memory, MB |")
    print("| ---: | ---: | ---: | ---: | ---: |")
    for depth, seconds, held, used in zip(DEPTHS, times, pages, private, strict=True):
        print(
            f"| {depth:,} | {seconds * 1e3:.2f} | {seconds / depth * 1e9:.1f} | {held / 1e6:.1f} | {used / 1e6:.1f} |"
        )
    growth = times[-1] / times[-2] / (DEPTHS[-1] / DEPTHS[-2])
    beyond = (private[-1] - private[0]) - (pages[-1] - pages[0])
    print(f"\nOver the last doubling, time grew {growth:.2f} times as fast as depth.")
    print(f"From the first depth to the last, private memory grew by {beyond / 1e6:.1f} MB more than the pages.")
    raise SystemExit(growth > TIME_SLACK or beyond > MEMORY_SLACK)


if __name__ == "__main__":
    main()
