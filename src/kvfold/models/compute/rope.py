"""Rotary positions and their scalings, with the same float32 rounding as transformers."""

import math
import warnings
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from kvfold.models.config import MAX_SIZE, Config

_LENGTHS = ("max_position_embeddings", "original_max_position_embeddings")
_COMMON_FIELDS = ("type", "rope_type", "rope_theta", "partial_rotary_factor", *_LENGTHS)
_FIELDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "attention_factor", "beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim"),
    "longrope": ("factor", "attention_factor", "short_factor", "long_factor"),
    "proportional": ("factor",),
}


@dataclass(frozen=True)
class LinearScaling:
    factor: float


@dataclass(frozen=True)
class Llama3Scaling:
    """Pairs that turn fewer than `slow` times in the trained context are slowed; more than `fast` times, left alone."""

    factor: float
    trained_context: int
    slow: float
    fast: float


@dataclass(frozen=True)
class YarnScaling:
    """As Llama 3's, but the blend between `slow` and `fast` is linear in the pair's index."""

    factor: float
    trained_context: int
    slow: float
    fast: float
    truncate: bool


@dataclass(frozen=True)
class LongScaling:
    """LongRoPE: each pair is slowed by a factor of its own, from one list in a short context and another in a long."""

    trained_context: int
    short: tuple[float, ...]
    long: tuple[float, ...]


@dataclass(frozen=True)
class ProportionalScaling:
    """Only the fastest `pairs` turn at all."""

    factor: float
    pairs: int


Scaling = LinearScaling | Llama3Scaling | YarnScaling | LongScaling | ProportionalScaling


@dataclass(frozen=True)
class Rope:
    dim: int  # the first channels of a head, which are all that turn
    theta: float
    scaling: Scaling | None = None
    gain: float = 1.0  # multiplies cos and sin
    score_gain: float = 1.0  # YaRN's mscale squared, which only latent attention applies
    interleaved: bool = False
    growth: float = 0.0  # with `period`, as in `kernels.instructions.Angles`
    period: int = 1

    @property
    def reach(self) -> int:
        """The context that YaRN stretches a model to, or 0 without it."""
        yarn = self.scaling
        return min(int(yarn.factor * yarn.trained_context), MAX_SIZE) if isinstance(yarn, YarnScaling) else 0

    def frequencies(self, max_context: int) -> Tensor:
        """float32 [dim / 2]: the angle that each pair turns by from one position to the next."""
        periods = self.theta ** (torch.arange(0, self.dim, 2).float() / self.dim)
        plain: Tensor = 1.0 / periods
        match self.scaling:
            case LinearScaling(factor):
                return plain / factor
            case ProportionalScaling(factor, pairs):
                return plain / factor * (torch.arange(self.dim // 2) < pairs)
            case LongScaling(context, short, long):
                return torch.reciprocal(torch.tensor(long if max_context > context else short) * periods)
            case Llama3Scaling(factor, context, slow, fast):
                turns = context / (2 * math.pi / plain)
                kept = ((turns - slow) / (fast - slow)).clamp(0, 1)
                return torch.lerp(plain / factor, plain, kept)
            case YarnScaling(factor, context, slow, fast, truncate):
                first, last = (self._pair_that_turns(turns, context) for turns in (fast, slow))
                if truncate:
                    first, last = math.floor(first), math.ceil(last)
                first, last = max(first, 0), min(last, self.dim - 1)
                slowed = ((torch.arange(self.dim // 2) - first) / (last - first or 0.001)).clamp(0, 1)
                return torch.lerp(plain, 1.0 / (factor * periods), slowed)
        return plain

    def _pair_that_turns(self, turns: float, context: int) -> float:
        return self.dim / 2 * math.log(context / (2 * math.pi * turns), self.theta)


def rope_fields(config: Config) -> Config:
    """Either spelling: `rope_scaling`, with `rope_theta` beside it, or transformers 5's `rope_parameters`."""
    return config.section("rope_scaling" if config.fields.get("rope_scaling") else "rope_parameters")


def read_rope(config: Config, dim: int, extras: Collection[str] = ()) -> Rope:
    """`extras` names the fields and the types that only some families implement, and that this one does."""
    fields = rope_fields(config)
    for name, value in fields.fields.items():
        if isinstance(value, dict) or (name == "mrope_section" and name not in extras):
            raise fields.error(name, "this family has one RoPE for all layers and channels")
    kinds = ["default", "linear", "llama3", "yarn", *(kind for kind in ("longrope", "proportional") if kind in extras)]
    kind = fields.choice("rope_type" if fields.has("rope_type") else "type", *kinds)
    for name in filter(fields.has, fields.fields):
        if name not in (*_COMMON_FIELDS, *_FIELDS[kind], *extras):
            warnings.warn(str(fields.error(name, f"kvfold computes {kind} RoPE without it")), stacklevel=1)
    share_scope = fields if fields.has("partial_rotary_factor") else config
    if (share := share_scope.number("partial_rotary_factor", 1.0)) > 1:
        raise share_scope.error("partial_rotary_factor", "it cannot be above 1")
    if "partial_rotary_factor" in extras:
        dim = int(dim * share)
    elif kind != "proportional":
        for scope in (config, fields):
            scope.choice("partial_rotary_factor", 1.0)
    if dim % 2 or not dim:
        raise config.error("head_dim", f"RoPE needs an even number of channels, not {dim}")
    theta_scope = fields if fields.has("rope_theta") else config
    theta = theta_scope.number("rope_theta", 10_000.0)
    # As when YaRN is added by hand to a config that transformers 5 saved. transformers would silently lose the base.
    if not fields.has("rope_theta") and config.section("rope_parameters").number("rope_theta", theta) != theta:
        raise config.error("rope_scaling", "it hides the rope_theta in rope_parameters, so move its fields in there")
    if theta <= 1:
        raise theta_scope.error("rope_theta", "it must be above 1")
    if kind == "default":
        return Rope(dim, theta)

    context = config.size("max_position_embeddings")
    trained = config.size("original_max_position_embeddings", fields.size("original_max_position_embeddings", context))
    factor = fields.number(
        "factor", {"yarn": context / trained, "longrope": context / trained, "proportional": 1.0}.get(kind)
    )
    if factor < 1e-3:
        raise fields.error("factor", "it is too small")
    mscale, mscale_all_dim = (fields.number(name, 0, may_be_zero=True) for name in ("mscale", "mscale_all_dim"))
    scaling: Scaling = LinearScaling(factor)
    gain = 1.0
    if kind == "proportional":
        scaling = ProportionalScaling(factor, int(share * dim // 2))
    elif kind == "longrope":
        short, long = (fields.numbers(name, dim // 2) for name in ("short_factor", "long_factor"))
        scaling = LongScaling(trained, short, long)
        gain = fields.number("attention_factor", math.sqrt(1 + math.log(max(factor, 1), max(trained, 2))))
    elif kind == "llama3":
        scaling = Llama3Scaling(factor, trained, fields.number("low_freq_factor"), fields.number("high_freq_factor"))
        if scaling.fast <= scaling.slow:
            raise fields.error("high_freq_factor", "it must be above low_freq_factor")
    elif kind == "yarn":
        slow, fast = fields.number("beta_slow", 1), fields.number("beta_fast", 32)
        scaling = YarnScaling(factor, trained, slow, fast, fields.flag("truncate", True))
        relative = _sharpening(factor, mscale) / _sharpening(factor, mscale_all_dim)
        gain = fields.number("attention_factor", relative if mscale and mscale_all_dim else _sharpening(factor, 1))
    return Rope(dim, theta, scaling, gain, _sharpening(factor, mscale_all_dim) ** 2)


def _sharpening(factor: float, mscale: float) -> float:
    """How much YaRN scales attention up, to make up for the extra keys in a context `factor` times as long."""
    return 1 + 0.1 * mscale * math.log(max(factor, 1))
