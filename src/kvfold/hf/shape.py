"""The shape of a transformers model's cache, read from its config."""

from contextlib import suppress
from dataclasses import dataclass

from torch import Tensor
from transformers import PreTrainedConfig

from kvfold.cache.group import CacheGroup
from kvfold.errors import KvfoldError
from kvfold.models import parse_spec

WEIGHTS_ONLY = "pass kv=None to kvfold.optimize to convert only the weights"


@dataclass(frozen=True)
class CacheShape:
    groups: tuple[CacheGroup, ...]
    places: tuple[tuple[int, int], ...]  # for each layer, its group and its index among that group's layers
    # DeepSeek V3's modules move the two channels of each rotary pair apart. The fused decoder, whose order pages are
    # in, leaves them side by side.
    split_pairs: bool

    def group_of(self, layer: int) -> CacheGroup:
        return self.groups[self.places[layer][0]]

    def join_pairs(self, rotary: Tensor) -> Tensor:
        return rotary.unflatten(-1, (2, -1)).mT.flatten(-2) if self.split_pairs else rotary

    def to_pages(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """What a module hands its cache, each [batch, kv_heads, tokens, dim] -> a page's keys and values."""
        group = self.group_of(layer)
        if group.latent:
            keys, values = self.join_pairs(values), keys  # transformers calls the latent the key, and `k_pe` the value
        found = (keys.shape[1], keys.shape[3], values.shape[3])
        if found != (expected := (group.kv_heads, group.key_dim, group.value_dim)):
            raise KvfoldError(
                f"layer {layer} caches (KV heads, key size, value size) of {found}, but the config says {expected}"
            )
        return keys, values

    def from_pages(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """The inverse of `to_pages`."""
        if not self.group_of(layer).latent:
            return keys, values
        return values, keys.unflatten(-1, (-1, 2)).mT.flatten(-2) if self.split_pairs else keys


def read_shape(config: PreTrainedConfig) -> CacheShape:
    if not isinstance(config, PreTrainedConfig):
        raise KvfoldError(f"expected a model's config, such as model.config, not {type(config).__name__}")
    if config.is_encoder_decoder:
        raise _unsupported(config, "is an encoder-decoder")
    config = config.get_text_config(decoder=True)
    windows = _windows(config)
    if latent := bool(getattr(config, "kv_lora_rank", None)):
        kv_heads, key_dim, value_dim = 1, config.qk_rope_head_dim, config.kv_lora_rank
    else:
        kv_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        key_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        value_dim = getattr(config, "v_head_dim", None) or key_dim
    order = list(dict.fromkeys(windows))
    groups = tuple(
        CacheGroup(
            layers=windows.count(window),
            kv_heads=kv_heads,
            key_dim=key_dim,
            value_dim=value_dim,
            latent=latent,
            window=window,
        )
        for window in order
    )
    places = tuple((order.index(window), windows[:layer].count(window)) for layer, window in enumerate(windows))
    return CacheShape(groups, places, split_pairs=latent and getattr(config, "rope_interleave", False))


def _windows(config: PreTrainedConfig) -> tuple[int | None, ...]:
    with suppress(KvfoldError):  # a spec knows which of these fields its family ignores
        return parse_spec(config.to_dict()).windows
    if getattr(config, "num_kv_shared_layers", None) or "reuse" in (getattr(config, "kv_sharing_modes", None) or ()):
        raise _unsupported(config, "shares keys and values between layers")
    if not hasattr(config, "num_attention_heads"):
        raise _unsupported(config, "has no attention heads")
    window: int | None = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None)
    if kinds is None:
        return (window,) * int(config.num_hidden_layers)
    if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
        raise _unsupported(config, f"has layers of type {', '.join(sorted(unknown))}")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _unsupported(config: PreTrainedConfig, why: str) -> KvfoldError:
    return KvfoldError(f"a paged cache cannot serve {config.model_type}, which {why}: {WEIGHTS_ONLY}")
