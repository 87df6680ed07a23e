"""A GGUF's tensors under a checkpoint's names, and as they were before the converter changed them."""

import math
import re
from collections.abc import Mapping

import torch
from torch import Tensor

from kvfold.errors import KvfoldError
from kvfold.models.compute.entries import AbsorbedEntry, Entry, FloatEntry, MatrixEntry
from kvfold.models.compute.matrix import Parts, Unpacked, naming
from kvfold.models.compute.spec import ModelSpec
from kvfold.models.files.gguf.architectures import NAMES, Architecture
from kvfold.models.files.gguf.blocks import stored_matrix
from kvfold.models.files.gguf.header import FileTensor
from kvfold.models.files.gguf.keys import Fields
from kvfold.models.storage.stored import StoredMatrix

_Shape = tuple[int, ...]
_THEIRS = re.compile(r"(?:blk\.(?P<layer>\d{1,9})\.)?(?P<stem>.*?)(?:\.weight|\.bias)?", re.DOTALL)
_OURS = re.compile(r"(?:model\.layers\.(?P<layer>\d+)\.)?(?P<stem>.*?)(?P<suffix>\.weight|\.bias)?")
# A file may hold these runs of rows joined or apart.
_JOINED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
_IN_CONFIG = ("rope_freqs", "rope_factors_long", "rope_factors_short")
# These say how llama.cpp would round activations, keys and values. kvfold measures its own scales as it runs.
_RUN_TIME = (".input_scale", ".k_scale", ".v_scale")


def checkpoint_tensors(
    tensors: Mapping[str, FileTensor], architecture: Architecture, config: Fields, spec: ModelSpec
) -> dict[str, Unpacked | Parts]:
    """Only vectors are read."""
    unread: dict[str, Unpacked] = {}
    for name, tensor in tensors.items():
        if not name.endswith(_RUN_TIME):
            with naming(name):
                unread[name] = stored_matrix(tensor)
    names = {**NAMES, **architecture.names}
    sources = [(entry, _sources(entry, names, tensors)) for entry in spec.outline.entries]
    wanted = {name: shape for _, shapes in sources for name, shape in shapes.items()}
    _apply_scales(unread, wanted)
    _separate(unread, wanted)

    found: dict[str, Unpacked | Parts] = {}
    for entry, shapes in sources:
        parts = []
        for name, shape in shapes.items():
            part = _take(unread, name, shape, floats=isinstance(entry, FloatEntry))
            for undo in architecture.undo:
                part = undo(config, _parse(name)[1], part)
            parts.append(part)
        if len(parts) == 1:
            found[entry.name] = parts[0]
        elif isinstance(entry, FloatEntry):  # the experts' gate and up biases, which take turns
            found[entry.name] = torch.stack([torch.as_tensor(part) for part in parts], dim=-1).flatten(-2)
        else:
            found[entry.name] = Parts(tuple(parts))

    for name in unread:
        layer, stem = _parse(name)
        drafts = layer >= len(spec.layers) and any(".nextn." in other for other in unread)
        if not drafts and stem not in (*_IN_CONFIG, *architecture.spare):
            raise KvfoldError(f"it has a tensor {name!r:.100}, which kvfold's {spec.family} has no place for")
    return found


def _parse(name: str) -> tuple[int, str]:
    """A tensor's layer, or 0, and its name without that or a suffix."""
    parsed = _THEIRS.fullmatch(name)
    assert parsed is not None
    return int(parsed["layer"] or 0), parsed["stem"]


def _sources(entry: Entry, names: Mapping[str, str], present: Mapping[str, FileTensor]) -> dict[str, _Shape]:
    """The file's tensors that make up an entry, and the shape that each must have."""
    ours = _OURS.fullmatch(entry.name)
    assert ours is not None
    prefix, suffix = "" if ours["layer"] is None else f"blk.{ours['layer']}.", ours["suffix"] or ""
    theirs = [prefix + stem + suffix for stem in names[ours["stem"]].split()]
    shapes: list[_Shape] = [entry.shape]
    if isinstance(entry, AbsorbedEntry) and theirs[0] not in present:
        theirs = [f"{prefix}attn_kv_b.weight"]  # older files hold it whole
    elif isinstance(entry, MatrixEntry | AbsorbedEntry) and len(theirs) == len(entry.part_shapes):
        shapes = entry.part_shapes
    elif len(theirs) > 1:
        shapes = [(*entry.shape[:-1], entry.shape[-1] // len(theirs))] * len(theirs)
    return dict(zip(theirs, shapes, strict=True))


def _apply_scales(unread: dict[str, Unpacked], wanted: Mapping[str, _Shape]) -> None:
    """NAME.scale multiplies NAME.weight, as NVFP4's second scale does. Each expert has a number of its own."""
    for name in [name for name in unread if name.endswith(".scale") and name not in wanted]:
        weight = f"{name.removesuffix('.scale')}.weight"
        if isinstance(matrix := unread.get(weight), StoredMatrix) and len(matrix.shape) > 1:
            factors = _take(unread, name, (math.prod(matrix.shape[:-2]),), floats=True)
            unread[weight] = matrix.scaled(torch.as_tensor(factors))


def _separate(unread: dict[str, Unpacked], wanted: Mapping[str, _Shape]) -> None:
    """Cut each joined tensor into the runs that are wanted of it."""
    for name in unread.keys() - wanted.keys():
        stem = _parse(name)[1]
        runs = [run for each in _JOINED.get(stem, ()) if (run := name.replace(stem, each)) in wanted]
        if not runs or not unread.keys().isdisjoint(runs):
            continue
        axis = -1 if name.endswith(".bias") else -2
        counts, shape = [wanted[run][axis] for run in runs], list(wanted[runs[0]])
        shape[axis] = sum(counts)
        whole = _take(unread, name, tuple(shape), floats=axis == -1)
        if isinstance(whole, Tensor):
            unread.update(zip(runs, whole.split(counts, dim=-1), strict=True))
        else:
            unread.update(zip(runs, map(whole.take_rows, whole.row_numbers().split(counts, dim=-1)), strict=True))


def _take(unread: dict[str, Unpacked], name: str, shape: _Shape, *, floats: bool) -> Unpacked:
    """Remove a tensor from `unread`, having checked it. Converters drop axes of length 1."""
    if (found := unread.pop(name, None)) is None:
        raise KvfoldError(f"it lacks {name}, which its metadata calls for")
    same = [size for size in found.shape if size > 1] == [size for size in shape if size > 1]
    if not same or not (floats or found.shape[-1] == shape[-1]):
        raise KvfoldError(f"{name} has shape {list(found.shape)}, but the metadata calls for {list(shape)}")
    if isinstance(found, Tensor):
        return found
    if floats:
        return found.dequantize().view(shape)
    return found if found.shape == shape else found.take_rows(found.row_numbers().view(shape[:-1]))
