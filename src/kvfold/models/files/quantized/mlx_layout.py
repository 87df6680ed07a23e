"""Undoes what mlx-lm does to a checkpoint as it converts it, whether or not it also quantizes it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from kvfold.errors import KvfoldError
from kvfold.formats.weight_format import F32
from kvfold.formats.weights import Quantized
from kvfold.models.compute.entries import AbsorbedEntry, FloatEntry, MatrixEntry, TableEntry
from kvfold.models.compute.matrix import Unpacked
from kvfold.models.compute.spec import ModelSpec
from kvfold.models.storage.stored import StoredMatrix

_EXPERTS = re.compile(r"\.(switch_mlp|experts\.switch_glu)\.")
_SHIFTED_NORMS = (".input_layernorm", ".post_attention_layernorm", "model.norm", ".q_norm", ".k_norm")


def plain_name(name: str) -> str:
    """MLX has three names for a layer's experts."""
    return _EXPERTS.sub(".experts.", name)


def columns(spec: ModelSpec) -> dict[str, int]:
    """Of each matrix that MLX may hold, by its plain name."""
    found: dict[str, int] = {}
    for entry in spec.outline.entries:
        if isinstance(entry, MatrixEntry):
            found |= dict.fromkeys([entry.name, *map(_stacked, entry.per_expert)], entry.columns)
        elif isinstance(entry, AbsorbedEntry):
            keys, values = _halves(entry)
            found |= {entry.name: entry.rank, keys: entry.key_dim, values: entry.rank}
        elif isinstance(entry, TableEntry):
            found[entry.name] = entry.shape[1]
    return found


def restore(checkpoint: Mapping[str, Unpacked], spec: ModelSpec) -> dict[str, Unpacked]:
    """Any other checkpoint has none of these names or shapes, and comes back as it is."""
    tensors, shifted = dict(checkpoint), False
    for entry in spec.outline.entries:
        if isinstance(entry, MatrixEntry) and entry.experts is not None:
            tensors |= dict(_split_experts(entry, entry.experts, tensors))
        elif isinstance(entry, AbsorbedEntry) and any(name in tensors for name in _halves(entry)):
            tensors[entry.name] = _join_halves(entry, tensors)
        elif isinstance(entry, FloatEntry) and len(entry.shape) == 3:
            (channels, _, taps), kernel = entry.shape, tensors.get(entry.name)
            if isinstance(kernel, Tensor) and kernel.shape == (channels, taps, 1):
                tensors[entry.name] = kernel.mT
                shifted |= entry.name.endswith(".conv1d.weight")  # which is how mlx-lm tells too
    if shifted:  # Qwen3.5's gains, which its own checkpoints hold less 1
        for name, gain in tensors.items():
            if isinstance(gain, Tensor) and name.removesuffix(".weight").endswith(_SHIFTED_NORMS):
                tensors[name] = gain.float() - 1
    return tensors


def _stacked(pattern: str) -> str:
    return pattern.replace("{}.", "")


def _halves(entry: AbsorbedEntry) -> tuple[str, str]:
    return entry.name.replace("kv_b_proj", "embed_q"), entry.name.replace("kv_b_proj", "unembed_out")


def _take(name: str, shape: tuple[int, ...], tensors: dict[str, Unpacked]) -> Unpacked:
    if name not in tensors:
        raise KvfoldError(f"the checkpoint lacks {name}, which config.json calls for")
    found = tensors.pop(name)
    if isinstance(found, Tensor) and not found.is_floating_point():
        raise KvfoldError(f"{name} is {found.dtype}, but config.json names no quantization to read it by")
    if tuple(found.shape) != shape:
        raise KvfoldError(f"{name} has shape {list(found.shape)}, but config.json calls for {list(shape)}")
    return found


def _one_of(stack: Unpacked, index: int) -> Unpacked:
    if isinstance(stack, Tensor):
        return stack[index]
    return replace(stack, shape=stack.shape[1:], read=lambda rows: stack.read(rows + index * stack.shape[1]))


def _floats(matrix: Unpacked) -> Tensor:
    return matrix.float() if isinstance(matrix, Tensor) else matrix.dequantize()


def _split_experts(entry: MatrixEntry, count: int, tensors: dict[str, Unpacked]) -> Iterator[tuple[str, Unpacked]]:
    """MLX stacks the gate and up matrices apart, and their biases too."""
    if not any(_stacked(pattern) in tensors for pattern in entry.per_expert):
        return
    biases = []
    for pattern, (rows, _) in zip(entry.per_expert, entry.parts, strict=True):
        stack = _take(_stacked(pattern), (count, rows, entry.columns), tensors)
        yield from ((pattern.format(expert), _one_of(stack, expert)) for expert in range(count))
        if entry.interleaved:
            biases.append(_floats(_take(_stacked(pattern).removesuffix("weight") + "bias", (count, rows), tensors)))
    if biases:
        yield f"{entry.name}_bias", torch.stack(biases, dim=-1).flatten(1)


def _join_halves(entry: AbsorbedEntry, tensors: dict[str, Unpacked]) -> StoredMatrix:
    """MLX holds each head's keys transposed, with groups that cross `kv_b_proj`'s rows, so these come out as floats."""
    key_name, value_name = _halves(entry)
    keys = _take(key_name, (entry.heads, entry.rank, entry.key_dim), tensors)
    values = _take(value_name, (entry.heads, entry.value_dim, entry.rank), tensors)
    height = entry.key_dim + entry.value_dim

    def read(rows: Tensor) -> Quantized:
        numbers = torch.empty(len(rows), entry.rank)
        for head in sorted(set((rows // height).tolist())):
            whole = torch.cat((_floats(_one_of(keys, head)).T, _floats(_one_of(values, head))))
            own = rows // height == head
            numbers[own] = whole[rows[own] % height]
        return Quantized(F32, entry.rank, numbers)

    return StoredMatrix(F32, entry.shape, read)
