"""Finding each entry's source among a checkpoint's tensors, and checking it. No weight is read."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kvfold.errors import KvfoldError
from kvfold.models.compute.entries import AbsorbedEntry, Entry, FloatEntry, MatrixEntry, TableEntry
from kvfold.models.compute.matrix import Matrix, Named, Parts, Unpacked, is_order, select_runs, split_runs, unstack
from kvfold.models.compute.spec import EMBEDDING, HEAD, ModelSpec
from kvfold.models.files.spec import parse_spec
from kvfold.models.multimodal import text_names
from kvfold.models.storage.mappings import MAPPINGS
from kvfold.models.storage.stored import StoredMatrix

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


@dataclass(frozen=True)
class FloatSource:
    entry: FloatEntry
    numbers: Unpacked


@dataclass(frozen=True)
class TableSource:
    entry: TableEntry
    table: Unpacked


@dataclass(frozen=True)
class MatrixSource:
    entry: MatrixEntry
    runs: list[Sequence[Unpacked]]  # for each part of the matrix, its rows in each matrix of the stack


@dataclass(frozen=True)
class PackedSource:
    """A matrix that a back end holds already."""

    entry: MatrixEntry
    matrix: Matrix


@dataclass(frozen=True)
class AbsorbedSource:
    entry: AbsorbedEntry
    given: Named  # the whole of `kv_b_proj`, or `Parts` if the file holds the two stacks as we do


EntrySource = FloatSource | TableSource | MatrixSource | PackedSource | AbsorbedSource


def match_entries(
    config: Mapping[str, Any], tensors: Mapping[str, Named], spec: ModelSpec | None = None
) -> tuple[ModelSpec, list[EntrySource]]:
    """The spec, which is the config's unless one is given, and the checked source of each of its entries."""
    names = text_names(tensors)
    spec, unread = _resolve_head(spec or parse_spec(config), {short: tensors[name] for name, short in names.items()})
    return spec, match(spec.outline.entries, unread, spec.unused)


def match(entries: Sequence[Entry], unread: dict[str, Named], unused: tuple[str, ...]) -> list[EntrySource]:
    """Take each entry's source from `unread`. The rest get a warning, unless their names start as in `unused`."""
    sources = [_take(entry, unread) for entry in entries]
    _warn_of_unread(unread, unused)
    return sources


def _resolve_head(spec: ModelSpec, tensors: dict[str, Named]) -> tuple[ModelSpec, dict[str, Named]]:
    """Decide whether the head really is the embedding, and leave a head among the tensors only if it is not."""
    embedding_name, head_name = f"{EMBEDDING}.weight", f"{HEAD}.weight"
    if embedding_name.removeprefix("model.") in tensors:  # saved from the bare decoder
        tensors = {name if name == head_name else f"model.{name}": tensor for name, tensor in tensors.items()}
    if not spec.tied or not tensors.keys() & {embedding_name, head_name}:
        return spec, tensors
    embedding = tensors[embedding_name] = tensors[embedding_name if embedding_name in tensors else head_name]
    head = tensors.setdefault(head_name, embedding)
    if isinstance(head, Tensor) and isinstance(embedding, Tensor):
        same = head is embedding or torch.equal(head, embedding)
        MAPPINGS.let_go()
        if not same:
            warnings.warn(
                f"config.json ties {head_name} to the embedding, but the checkpoint's differs, and is kept",
                stacklevel=2,
            )
    elif isinstance(head, Matrix) and isinstance(embedding, Matrix):
        same = head.parts == embedding.parts
    else:
        same = head is embedding
    if not same or spec.normalized_head:
        return replace(spec, tied=False), tensors
    del tensors[head_name]
    return spec, tensors


def _take(entry: Entry, unread: dict[str, Named]) -> EntrySource:
    """Remove an entry's tensors from `unread`, having checked them."""
    found = unread.pop(entry.name, None)
    if isinstance(entry, FloatEntry):
        return FloatSource(entry, _checked(entry.name, entry.shape, found))
    if isinstance(entry, TableEntry):
        return TableSource(entry, _checked(entry.name, entry.shape, found))
    if isinstance(found, Matrix):
        _check_packed(entry, found)
        return PackedSource(entry, found) if isinstance(entry, MatrixEntry) else AbsorbedSource(entry, found)
    if isinstance(entry, AbsorbedEntry):
        given = _checked_parts(entry, found) if isinstance(found, Parts) else _checked(entry.name, entry.shape, found)
        return AbsorbedSource(entry, given)
    return MatrixSource(entry, _runs(entry, found, unread))


def _runs(entry: MatrixEntry, found: Unpacked | Parts | None, unread: dict[str, Named]) -> list[Sequence[Unpacked]]:
    if isinstance(found, Parts):
        return [unstack(part) for part in _checked_parts(entry, found).parts]
    if found is None and entry.experts is not None and entry.per_expert[0].format(0) in unread:
        return [
            [_checked(name, shape[1:], unread.pop(name, None)) for name in map(pattern.format, range(entry.experts))]
            for pattern, shape in zip(entry.per_expert, entry.part_shapes, strict=True)
        ]
    if not entry.interleaved:
        return split_runs(_checked(entry.name, entry.shape, found), [rows for rows, _ in entry.parts])
    *stack, columns, rows = entry.shape
    whole = _checked(entry.name, (*stack, rows, columns) if isinstance(found, StoredMatrix) else entry.shape, found)
    turns = [slice(part, None, len(entry.parts)) for part in range(len(entry.parts))]
    return select_runs(whole.mT if isinstance(whole, Tensor) else whole, turns)


def _checked_parts(entry: MatrixEntry | AbsorbedEntry, found: Parts) -> Parts:
    shapes = entry.part_shapes
    if len(found.parts) != len(shapes):
        raise KvfoldError(f"{entry.name} is in {len(found.parts)} parts, but config.json calls for {len(shapes)}")
    names = (f"part {index + 1} of {entry.name}" for index in range(len(shapes)))
    return Parts(tuple(map(_checked, names, shapes, found.parts)))


def _checked(name: str, shape: tuple[int, ...], found: Named | None) -> Unpacked:
    if not isinstance(found, Tensor | StoredMatrix) or (isinstance(found, Tensor) and found.is_meta):
        raise KvfoldError(f"the checkpoint lacks {name}, which config.json calls for")
    if isinstance(found, Tensor) and found.dtype not in _FLOATS:
        raise KvfoldError(f"{name} is {found.dtype}, from a quantization that kvfold does not read: use the original")
    if tuple(found.shape) != shape:
        raise KvfoldError(f"{name} has shape {list(found.shape)}, but config.json calls for {list(shape)}")
    if isinstance(found, Tensor):
        return found.detach()
    if found.input_order is not None and not is_order(found.input_order, shape[-1]):
        raise KvfoldError(f"{name}'s act-order is not a permutation of its {shape[-1]} columns")
    return found


def _check_packed(entry: MatrixEntry | AbsorbedEntry, matrix: Matrix) -> None:
    if isinstance(entry, AbsorbedEntry):
        expected = [(1, *entry.shape)]
    else:
        expected = [(entry.experts or 1, rows, entry.columns) for rows, _ in entry.parts]
    shapes = [(part.stack, part.rows, part.columns) for part in matrix.parts]
    if shapes != expected:
        raise KvfoldError(f"{entry.name} is packed in parts of shape {shapes}, but config.json calls for {expected}")


def _warn_of_unread(unread: Collection[str], unused: tuple[str, ...]) -> None:
    # Old checkpoints store RoPE's frequencies.
    names = sorted(name for name in unread if not name.endswith(".inv_freq") and not name.startswith(unused))
    if names:
        message = f"ignoring {len(names)} tensors that config.json does not call for, such as {names[0]}"
        warnings.warn(message, stacklevel=2)
