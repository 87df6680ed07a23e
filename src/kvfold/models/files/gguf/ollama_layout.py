"""Puts a GGUF from Ollama's own converter in llama.cpp's terms. Any other file passes through unchanged."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from kvfold.errors import KvfoldError
from kvfold.models.files.gguf.header import Contents, FileTensor

_ARCHITECTURES = {"gptoss": "gpt-oss", "glm4moelite": "deepseek2"}
# Ollama keeps a model's towers for images and sound in its own file, and Qwen3.5's head under a checkpoint's names.
_OTHER_TENSORS = ("v.", "a.", "mm.", "model.vision_tower.", "mtp.")
_OTHER_KEYS = ("vision", "audio", "mm.", "image_", "video_", "spatial_merge_size", "mrope_", "rope.mrope_")
_RENAMED_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
# At these values, a key says only what llama.cpp's files leave unsaid.
_USUAL: dict[str, tuple[object, ...]] = {
    "attention.key_length": (0,),
    "norm_top_k_prob": (True,),
    "rope.scaling.extrapolation_factor": (1,),
    "rope.scaling.mscale": (1,),
    "rope.scaling.type": ("", "default"),
    "ssm.v_head_reordered": (True,),
}
_PRE, _TOKENS = "tokenizer.ggml.pre", "tokenizer.ggml.tokens"
_GEMMA3_SCALED_CONTEXT, _LLAMA3_EOT = 131_072, 128_009


@dataclass
class _File:
    keys: dict[str, Any]  # those under the architecture's name, without it
    others: dict[str, Any]
    tensors: dict[str, FileTensor]
    is_ollamas: bool  # whether it has anything that only Ollama writes

    def rename(self, old: str, new: str) -> None:
        """Change the end of the tensors' names."""
        self.tensors = {name.removesuffix(old) + new * name.endswith(old): x for name, x in self.tensors.items()}

    def split_as(self, rule: str) -> None:
        if self.others.get(_PRE, "default") == "default":
            self.others[_PRE] = rule


def as_llama_cpp(contents: Contents) -> Contents:
    if not isinstance(given := contents.metadata.get("general.architecture"), str) or given == "clip":
        return contents
    name, prefix = _ARCHITECTURES.get(given, given), f"{given}."
    stated = {key.removeprefix(prefix): value for key, value in contents.metadata.items() if key.startswith(prefix)}
    kept = {key: x for key, x in stated.items() if not key.startswith(_OTHER_KEYS) and x not in _USUAL.get(key, ())}
    keys = {_RENAMED_KEYS.get(key, key): value for key, value in kept.items()}
    tensors = {name: tensor for name, tensor in contents.tensors.items() if not name.startswith(_OTHER_TENSORS)}
    others = {key: value for key, value in contents.metadata.items() if not key.startswith(prefix)}
    file = _File(keys, others, tensors, keys.keys() != stated.keys() or len(tensors) < len(contents.tensors))
    if given in _REPAIRS:
        _REPAIRS[given](file)
    metadata = file.others | {"general.architecture": name} | {f"{name}.{key}": x for key, x in file.keys.items()}
    return replace(contents, metadata=metadata, tensors=file.tensors)


def _gemma3(file: _File) -> None:
    epsilon = "attention.layer_norm_rms_epsilon"
    if not (file.is_ollamas or epsilon not in file.keys or "tokenizer.ggml.add_padding_token" in file.others):
        return
    file.keys.setdefault(epsilon, 1e-6)
    if file.keys.get("context_length") == _GEMMA3_SCALED_CONTEXT:
        file.keys.setdefault("rope.scaling.factor", 8.0)
    if (embedding := file.tensors.get("token_embd.weight")) is not None:  # it has no row for the token of an image
        for key in (_TOKENS, "tokenizer.ggml.scores", "tokenizer.ggml.token_type"):
            if isinstance(file.others.get(key), list):
                file.others[key] = file.others[key][: embedding.shape[0]]


def _gemma4(file: _File) -> None:
    if file.others.get("tokenizer.ggml.model") == "llama" and "tokenizer.ggml.merges" in file.others:
        file.others["tokenizer.ggml.model"] = "gemma4"
    file.rename(".ffn_gate_inp.per_expert_scale", ".ffn_down_exps.scale")


def _glm(file: _File) -> None:
    """Its plain keys hold a head's sizes, and these two the latent's."""
    file.keys.pop("attention.key_length_mla", None)
    file.keys.pop("attention.value_length_mla", None)
    file.others[_PRE] = "glm4"


def _gpt_oss(file: _File) -> None:
    if any("ffn_gate_up_exps" in name for name in file.tensors):
        raise KvfoldError("it is in the first layout that Ollama gave gpt-oss: pull it again")
    if (experts := file.tensors.get("blk.0.ffn_gate_exps.weight")) is not None and len(experts.shape) == 3:
        file.keys.setdefault("expert_feed_forward_length", experts.shape[1])
    file.keys.setdefault("rope.scaling.type", "yarn")
    file.others[_PRE] = "gpt-4o"
    file.rename(".attn_out.weight", ".attn_output.weight")
    file.rename(".attn_out.bias", ".attn_output.bias")
    file.rename(".attn_sinks", ".attn_sinks.weight")
    file.rename(".ffn_norm.weight", ".post_attention_norm.weight")


def _lfm2(file: _File) -> None:
    if "output_norm.weight" in file.tensors and "token_embd_norm.weight" not in file.tensors:
        file.tensors["token_embd_norm.weight"] = file.tensors.pop("output_norm.weight")
        file.others[_PRE] = "lfm2"
        if (gate := file.tensors.get("blk.0.ffn_gate.weight")) is not None:  # some state another width
            file.keys["feed_forward_length"] = gate.shape[0]


def _llama(file: _File) -> None:
    if isinstance(tokens := file.others.get(_TOKENS), list) and tokens[_LLAMA3_EOT:][:1] == ["<|eot_id|>"]:
        file.split_as("llama-bpe")


def _qwen35(file: _File) -> None:
    file.rename(".ssm_dt", ".ssm_dt.bias")


_REPAIRS: dict[str, Callable[[_File], None]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "glm4moelite": _glm,
    "gptoss": _gpt_oss,
    "lfm2": _lfm2,
    "llama": _llama,
    "mistral3": lambda file: file.split_as("tekken"),
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
}
