"""A tower's tensors under llama.cpp's names and in the shapes that `TowerSpec` asks for, whoever wrote them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

from torch import Tensor

from kvfold.errors import KvfoldError
from kvfold.models.compute.matrix import Unpacked, split_runs
from kvfold.models.compute.tower_spec import TowerSpec
from kvfold.models.storage.mapped import Watch

# Applied in order, to the names of transformers' checkpoints and of Ollama's converter.
_RENAMES = {
    r"^(model\.)?(vision_tower\.vision_model|vision_tower|vision_model|visual)\.(embeddings\.|patch_embedder\.)?": "v.",
    r"^(model\.)?(multi_modal_projector\.mm_|mm\.mm_)": "mm.",
    r"^(model\.)?connector\.modality_projection\.proj": "mm.model.fc",
    r"^(model\.)?embed_vision\.embedding_projection": "mm.input_projection",
    r"^v\.(encoder\.layers|blocks)\.": "v.blk.",
    r"^v\.(patch_embedding|patch_embed\.proj|patch_embed|input_proj)\.": "v.patch_embd.",
    r"^v\.(position_embedding_table|position_embedding\.weight|pos_embed\.weight)$": "v.position_embd.weight",
    r"^v\.(post_layernorm|merger\.norm)\.": "v.post_ln.",
    r"^v\.merger\.linear_fc1": "mm.0",
    r"^v\.merger\.linear_fc2": "mm.2",
    r"input_projection_weight$": "input_projection.weight",
    r"\.linear\.": ".",
    r"\.(layer_norm1|norm1|input_layernorm)\.": ".ln1.",
    r"\.(layer_norm2|norm2|pre_feedforward_layernorm)\.": ".ln2.",
    r"\.post_attention_layernorm\.": ".attn_post_norm.",
    r"\.post_feedforward_layernorm\.": ".ffn_post_norm.",
    r"\.(self_attn\.o(ut)?_proj|attn\.proj|attn_output)\.": ".attn_out.",
    r"\.self_attn\.([qkv])_proj\.": r".attn_\1.",
    r"\.(self_attn|attn)\.(q_norm|k_norm|qkv)\.": r".attn_\2.",
    r"\.mlp\.(linear_)?fc1\.": ".ffn_up.",
    r"\.mlp\.(linear_)?fc2\.": ".ffn_down.",
    r"\.mlp\.(gate|up|down)_proj\.": r".ffn_\1.",
}
_PATCHES, _PROJECTION, _NORM = "v.patch_embd.weight", "mm.input_projection.weight", "mm.soft_emb_norm.weight"
_LARGEST = 3e38


@dataclass(frozen=True, kw_only=True)
class TowerFiles:
    """The configs are in the terms of a transformers checkpoint."""

    config: Mapping[str, Any]
    processor: Mapping[str, Any]
    tensors: Mapping[str, Unpacked]  # as `renamed` gives them
    is_gguf: bool
    watch: Watch


def renamed(tensors: Mapping[str, Unpacked]) -> dict[str, Unpacked]:
    """Only those of a vision tower and its projector."""
    found = {}
    for name, tensor in tensors.items():
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        if name.startswith(("v.", "mm.")) and not name.startswith(("v.head.", "mm.a.")):
            found[name] = tensor
    return found


def shaped(files: TowerFiles, spec: TowerSpec) -> dict[str, Unpacked]:
    tensors = dict(files.tensors)
    for name in list(tensors):
        if ".attn_qkv." in name:
            whole = tensors.pop(name)
            third = whole.shape[0] // 3
            parts = (
                _dense(whole).chunk(3) if len(whole.shape) == 1 else [run[0] for run in split_runs(whole, [third] * 3)]
            )
            tensors |= {name.replace("qkv", part): each for part, each in zip("qkv", parts, strict=False)}
        elif name.endswith(("put_min", "put_max")):  # infinite in a linear that is not clipped
            tensors[name] = _dense(tensors[name]).float().flatten().clamp(-_LARGEST, _LARGEST)
    if _PATCHES in tensors:
        tensors[_PATCHES] = _patch_matrix(_dense(tensors[_PATCHES]).float(), tensors.pop(f"{_PATCHES}.1", None), spec)
    if _NORM in tensors and _PROJECTION in tensors:  # Gemma 3's
        tensors[_PROJECTION] = _dense(tensors[_PROJECTION]).t().contiguous()
        tensors[_NORM] = _dense(tensors[_NORM]).float() + (not files.is_gguf)
    up, down = (tensors.get(f"v.blk.0.ffn_{part}.weight") for part in ("up", "down"))
    if up is not None and down is not None and up.shape[0] == spec.hidden != down.shape[0]:  # as older converters wrote
        swap = {"up": "ffn_down", "down": "ffn_up"}
        return {re.sub("ffn_(up|down)", lambda part: swap[part[1]], name): each for name, each in tensors.items()}
    return tensors


def _dense(tensor: Unpacked) -> Tensor:
    return tensor if isinstance(tensor, Tensor) else tensor.dequantize().view(tensor.shape)


def _patch_matrix(kernel: Tensor, later_frame: Unpacked | None, spec: TowerSpec) -> Tensor:
    """[hidden, channel * y * x]. An image is a video of two equal frames to Qwen, so their kernels are added."""
    hidden, patch = spec.hidden, spec.patch
    if kernel.shape == (hidden, 3 * patch * patch):  # Gemma 4's checkpoint, with the channels last
        return kernel.view(hidden, -1, 3).mT.flatten(1)
    frames = 1 + (kernel.numel() > 3 * hidden * patch * patch)
    kernels = [kernel] if later_frame is None else [kernel, _dense(later_frame)]
    if any(each.shape[-2:] != (patch, patch) or prod(each.shape[:-2]) != 3 * frames * hidden for each in kernels):
        raise KvfoldError(f"its tower's kernel has shape {list(kernel.shape)}, which does not fit patches of {patch}")
    summed = [each.reshape(hidden, 3, frames, -1).sum(2).flatten(1) for each in kernels]
    return sum(summed[1:], summed[0])
