"""Decode speed of `generate()`, for a stock transformers model and for the same model after `kvfold.optimize`.

python -m benchmarks.drop_in [--depths 16 7680] [--tokens 32] [--rounds 3]
"""

import argparse
import copy
from statistics import median
from time import perf_counter

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, DynamicCache, PreTrainedModel
from transformers.generation.streamers import BaseStreamer

import kvfold


class Clock(BaseStreamer):
    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: Tensor) -> None:
        self.times.append(perf_counter())

    def end(self) -> None:
        del self.times[0]  # the prompt


def random_cache(model: PreTrainedModel, tokens: int) -> DynamicCache:
    """Decode takes as long whatever the cache holds, and a stock prefill of a long prompt takes minutes."""
    cache = DynamicCache(config=model.config)
    model(torch.zeros(1, 1, dtype=torch.long), past_key_values=cache)
    for index, layer in enumerate(cache.layers):
        states = (torch.randn(1, x.shape[1], tokens - 1, x.shape[3], dtype=x.dtype) for x in (layer.keys, layer.values))
        cache.update(*states, index)
    return cache


def decode_speed(model: PreTrainedModel, cache: DynamicCache, tokens: int) -> float:
    """Tokens a second, from the first new token to the last."""
    prompt, clock = torch.randint(100, model.config.vocab_size, (1, cache.get_seq_length() + 1)), Clock()
    options = {"do_sample": False, "max_new_tokens": tokens + 1, "eos_token_id": None, "streamer": clock}
    model.generate(prompt, attention_mask=torch.ones_like(prompt), past_key_values=cache, **options)
    return (len(clock.times) - 1) / (clock.times[-1] - clock.times[0])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--weights", default="int8")
    parser.add_argument("--kv", default="int8")
    parser.add_argument("--depths", type=int, nargs="+", default=[16, 7680])
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    torch.manual_seed(0)
    stock = {
        dtype: AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype, trust_remote_code=False)
        for dtype in ("float32", "bfloat16")
    }
    ours = kvfold.optimize(copy.deepcopy(stock["float32"]), weights=options.weights, kv=options.kv)
    print(ours.kvfold)
    print(
        "| depth | stock float32 | stock bfloat16 | kvfold | over the faster stock |\n| --- | --- | --- | --- | --- |"
    )
    for depth in options.depths:
        runs = [(model, model) for model in stock.values()] + [(ours, stock["float32"])]
        rounds = [  # in turns, since machines drift
            [decode_speed(model, random_cache(filler, depth - 1), options.tokens) for model, filler in runs]
            for _ in range(options.rounds)
        ]
        *others, speed = map(median, zip(*rounds, strict=True))
        print(
            f"| {depth:,} | {others[0]:.1f} | {others[1]:.1f} | {speed:.1f} | {speed / max(others):.1f}x |", flush=True
        )


if __name__ == "__main__":
    main()
