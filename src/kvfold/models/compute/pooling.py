"""From a text's hidden states to its vector. Each text is done alone, so batching changes no bit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from kvfold.models.compute.decoder import Floats

POOLS: Mapping[str, Callable[[Floats], Floats]] = {
    "cls": lambda rows: rows[0],
    "max": lambda rows: rows.max(axis=0),
    "mean": lambda rows: rows.mean(axis=0),
    "mean_sqrt_len_tokens": lambda rows: rows.sum(axis=0) / len(rows) ** 0.5,
    "lasttoken": lambda rows: rows[-1],
}


@dataclass(frozen=True, eq=False)
class Dense:
    matrix: Floats
    bias: Floats
    tanh: bool

    def __call__(self, x: Floats) -> Floats:
        y: Floats = (self.matrix * x).sum(axis=1) + self.bias  # BLAS would wake its threads, to fight with ours
        return np.tanh(y) if self.tanh else y


@dataclass(frozen=True, kw_only=True)
class Pooling:
    """What a model's sentence-transformers files say. The defaults are that library's, for a model with none."""

    modes: tuple[str, ...] = ("mean",)  # whose results are joined
    pools_prompt: bool = True
    dense: tuple[Dense, ...] = ()
    normalizes: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    max_length: int | None = None
    lower_case: bool = False

    def dimensions(self, hidden: int) -> int:
        return len(self.dense[-1].bias) if self.dense else hidden * len(self.modes)

    def __call__(self, rows: Floats, prompt_tokens: int = 0) -> Floats:
        """Not yet normalized."""
        pooled = rows if self.pools_prompt else rows[min(prompt_tokens, len(rows) - 1) :]
        vector = np.concatenate([POOLS[mode](pooled) for mode in self.modes])
        for layer in self.dense:
            vector = layer(vector)
        return vector
