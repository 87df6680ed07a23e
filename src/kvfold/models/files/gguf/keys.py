"""A GGUF's hyperparameters, and the fields of config.json that every architecture takes from them alike."""

import math
from collections.abc import Mapping
from typing import Any

from kvfold.errors import KvfoldError
from kvfold.models.config import Config
from kvfold.models.families.common import MAX_WIDTH
from kvfold.models.files.gguf.blocks import stored_matrix
from kvfold.models.files.gguf.header import Contents

Fields = dict[str, Any]
# Keys that repeat what the tensors' shapes say, or that llama.cpp does not act on either.
_IDLE = {
    "attention.layer_norm_epsilon",
    "attention.value_length",
    "attention.value_length_swa",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    "feed_forward_length",
    "pooling_type",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "rope.scaling.yarn_attn_factor",
    "rope.scaling.yarn_ext_factor",
    "tensor_data_layout",
    "vocab_size",
    "vocab_size_unpadded",
}
_YARN = {
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
}


class Keys:
    """The keys under the architecture's name, without it. It notes which are read, so that none is passed over."""

    def __init__(self, contents: Contents, architecture: str) -> None:
        prefix = f"{architecture}."
        values = {key.removeprefix(prefix): value for key, value in contents.metadata.items() if key.startswith(prefix)}
        self._config, self._unread = Config(values, None, "its metadata"), set(values)
        self.tensors = contents.tensors

    def get(self, key: str, default: Any = None) -> Any:
        """Unchecked, for a value that goes into the config as it is."""
        return self._reading(key).fields.get(key, default)

    def take(self, keys: Mapping[str, str]) -> Fields:
        """For each field, the value of its key, if that is there."""
        return {field: self.get(key) for field, key in keys.items() if self._config.has(key)}

    def size(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        return self._reading(key).size(key, default, least=least)

    def number(self, key: str, default: float | None = None) -> float:
        return self._reading(key).number(key, default, may_be_zero=True)

    def choice(self, key: str, *allowed: Any) -> Any:
        return self._reading(key).choice(key, *allowed)

    def by_layer(self, key: str, default: int | None = None) -> list[int]:
        """A whole number or a flag for each layer. One value stands for them all."""
        if not isinstance(values := self.get(key), list):
            return [self.size(key, default, least=0)] * self.layers
        if len(values) < self.layers or not all(isinstance(value, int) for value in values):
            raise self._config.error(key, f"it must have a whole number for each of the {self.layers} layers")
        return [int(value) for value in values[: self.layers]]

    @property
    def layers(self) -> int:
        """The count of blocks includes those that only draft tokens. In an assistant, they all do."""
        blocks, drafting = self.size("block_count"), self.size("nextn_predict_layers", 0, least=0)
        layers = blocks if "nextn.pre_projection.weight" in self.tensors else blocks - drafting
        if not 0 < layers <= len(self.tensors):
            raise self._config.error("block_count", f"that does not fit its {len(self.tensors)} tensors")
        return layers

    def vector(self, name: str) -> list[float]:
        """A small tensor that holds what a config would."""
        if name not in self.tensors or len(self.tensors[name].shape) != 1 or self.tensors[name].shape[0] > MAX_WIDTH:
            raise KvfoldError(f"it lacks a vector {name}")
        return stored_matrix(self.tensors[name]).dequantize().tolist()

    def refuse_unread(self) -> None:
        """Converters write a zero for whatever a model does not have."""
        for key in sorted(self._unread - _IDLE):
            if self._config.fields[key]:
                raise self._config.error(key, "kvfold does not implement that for this architecture")

    def _reading(self, key: str) -> Config:
        self._unread.discard(key)
        return self._config


def common_fields(keys: Keys) -> Fields:
    keys.choice("attention.causal", True)
    if "token_embd.weight" not in keys.tensors:
        raise KvfoldError("it lacks token_embd.weight, so it is not a whole model")
    heads, hidden = max(keys.by_layer("attention.head_count")) or 1, keys.size("embedding_length")
    return {
        "vocab_size": keys.tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "num_hidden_layers": keys.layers,
        "intermediate_size": keys.by_layer("feed_forward_length", 0)[0] or keys.size("expert_feed_forward_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": max(keys.by_layer("attention.head_count_kv", heads)),
        "head_dim": keys.size("attention.key_length", max(hidden // heads, 1)),
        "max_position_embeddings": keys.size("context_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in keys.tensors,
    }


def rope(keys: Keys, dim: int, theta: float = 10_000.0) -> Fields:
    """`rope_parameters`, for heads of `dim` channels."""
    fields: Fields = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base", theta)}
    if (turning := keys.size("rope.dimension_count", dim)) != dim:
        fields["partial_rotary_factor"] = turning / dim
    kind = keys.choice("rope.scaling.type", "linear", "none", "yarn", "longrope")
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 0))
    context = keys.size("context_length")
    trained_context = keys.size("rope.scaling.original_context_length", context)
    trained = {"original_max_position_embeddings": trained_context}
    lists = {"rope_freqs.weight", "rope_factors_long.weight"} & keys.tensors.keys()
    is_linear = kind == "linear" and factor not in (0, 1)
    if len(lists) + (kind == "yarn" or is_linear) > 1:
        raise KvfoldError(f"its RoPE is scaled by {min(lists)} and in a second way, and kvfold applies only one")
    if kind == "yarn":
        return fields | trained | keys.take(_YARN) | _yarn_gain(keys, factor) | {"rope_type": "yarn", "factor": factor}
    if is_linear:
        return fields | {"rope_type": "linear", "factor": factor}
    if "rope_freqs.weight" in lists:
        # All that is left of Llama 3's scaling is what it divides each frequency by. LongRoPE can say just that.
        short = long = keys.vector("rope_freqs.weight")
    elif lists or kind == "longrope":
        short, long = (keys.vector(f"rope_factors_{length}.weight") for length in ("short", "long"))
    else:
        return fields
    factors = {"short_factor": short, "long_factor": long, "factor": context / trained_context}
    gain = keys.number("rope.scaling.attn_factor", 1)
    return fields | trained | factors | {"rope_type": "longrope", "attention_factor": gain}


def _yarn_gain(keys: Keys, factor: float) -> Fields:
    """The converter writes two fields under one key: `attention_factor`, and vLLM's `attn_factor`.

    transformers leaves out the second, which is known by its use: to cancel the gain that YaRN would have.
    """
    gain = keys.number("rope.scaling.yarn_attn_factor", 0)
    cancels = math.isclose(gain * (1 + 0.1 * math.log(max(factor, 1))), 1, rel_tol=1e-5)
    return {"attention_factor": gain} if gain and not cancels else {}
