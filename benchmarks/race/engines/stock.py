"""Stock transformers, called in a bare loop, which is a little faster than its `generate`."""

from pathlib import Path
from time import perf_counter

import torch
import transformers
from transformers import AutoModelForCausalLM, DynamicCache, QuantizedCache

from benchmarks.race.engines import TILE, Prompts


class Transformers:
    version = f"transformers {transformers.__version__}, torch {torch.__version__}"

    def __init__(self, model: Path, *, cache: str, threads: int, dtype: str) -> None:
        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        transformers.logging.disable_progress_bar()
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=dtype, trust_remote_code=False)
        self.quantized = cache == "fp8"

    def prefill(self, prompts: Prompts, room: int) -> float:
        self._reset()
        self.tokens = torch.tensor(prompts)
        return self.decode(1)

    def tile(self, prompt: list[int], room: int) -> None:
        first = DynamicCache(config=self.model.config)
        self.model(torch.tensor([prompt[:TILE]]), cache=first, logits_to_keep=1)
        self._reset()
        for index, layer in enumerate(first.layers):
            self.cache.update(*(x.repeat(1, 1, len(prompt) // TILE, 1) for x in (layer.keys, layer.values)), index)
        self.tokens = torch.tensor([prompt[-1:]])

    def decode(self, steps: int) -> float:
        start = perf_counter()
        for _ in range(steps):
            self.tokens = self.model(self.tokens, cache=self.cache, logits_to_keep=1).logits.argmax(-1)
        return perf_counter() - start

    def _reset(self) -> None:
        config = self.model.config
        self.cache = QuantizedCache("fp8", config) if self.quantized else DynamicCache(config=config)
