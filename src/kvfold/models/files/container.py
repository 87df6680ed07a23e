"""The safetensors file of a converted model: named tensors, each quantized or plain.

Beside it, config.json has "quantization_config": {"quant_method": "kvfold", "version": 2, "weights": NAME}, where NAME
is a format's, or any label for weights that were kept as a file held them. Tensors have the checkpoint's names. Experts
are stacked under `experts.gate_up_proj` and `experts.down_proj`, and a draft head is under `mtp.*`.

A tensor is plain, or it is a matrix in parts: runs of rows, each in its own `WeightFormat`. A matrix computes
`(x * input_scale)[:, input_order] @ concat(parts).T`, and needs no further change. A part has the planes that its
format needs, each [stack, rows, n]. Scaled rows are padded to whole groups, whole blocks and a multiple of 32 columns.

    NAME                       a plain tensor
    NAME:PART:codes            floats; or 8-bit codes as int8, less 128; or the low four bits of shorter codes, with
                               the even column in the low half of a byte
    NAME:PART:high_bits        the rest of 5- or 6-bit codes, eight or four to a byte, from the lowest bits up
    NAME:PART:scales           a float for each block, or without blocks for each group; `offsets` is the same
    NAME:PART:scale_factors    with blocks, an int8 for each group; `offset_factors` is the same
    NAME:PART:zeros            with an offset of "code", a uint8 for each group
    NAME:input_scale           f32 [columns], only if it is calibrated
    NAME:input_order           int32 [columns], a permutation, only with act-order

The metadata has these keys:

    crc32       the CRC-32 of the file from byte 42 on, as 8 hex digits. It comes first, so they are bytes 34 to 41.
    kvfold      the version
    matrices    JSON: each matrix's `columns`, and the formats of its `parts` as objects with a `name` and the format's
                fields. One with a `shape` too stands for a plain tensor, and stays in the file until it is needed.
    aliases     JSON: for each tied tensor, the name that it is stored under

Version 1 is read but not written. It has only f32, bf16, int8, int4 and the two FP8 formats, gives each part's format
by name, and has no `input_order`, `shape` or label.
"""

import json
import math
import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from kvfold.errors import File, KvfoldError
from kvfold.formats.catalog import Element, round_up
from kvfold.formats.planes import from_planes, plane_kinds, plane_packing, to_planes
from kvfold.formats.weight_format import WEIGHT_FORMATS, WeightFormat, matrix_bytes
from kvfold.formats.weights import Quantized
from kvfold.kernels.backend import Backend
from kvfold.kernels.weight import Weight
from kvfold.models.compute.matrix import (
    Matrix,
    Named,
    Parts,
    Unpacked,
    is_order,
    keep_weight,
    row_blocks,
    stored_blocks,
)
from kvfold.models.files.checkpoint import read_safetensors
from kvfold.models.files.checksum import verifying, write_checksum
from kvfold.models.progress import Progress
from kvfold.models.storage.mapped import rows_of
from kvfold.models.storage.stored import PackedReader, StoredMatrix

VERSION = 2
_LARGEST_BLOCK = 2**16  # columns, for which a table of every bit is still small
_VECTORS = ("input_scale", "input_order")
_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_Item = Matrix | Unpacked  # what one name in the file stands for
_Kind = tuple[torch.dtype, tuple[int, ...]]


def check_version(version: int, what: str) -> None:
    if version > VERSION:
        raise KvfoldError(what, f" is in converted format {version}, and this kvfold reads up to {VERSION}: upgrade it")


def write_container(
    path: Path, tensors: Mapping[str, Named], backend: Backend, progress: Progress | None = None
) -> None:
    """Stream the tensors out. safetensors' own writer would need a second copy of the whole model in memory."""
    unique, aliases = _without_repeats(_spelled_out(tensors))
    plain: dict[str, Tensor] = {}
    parts: dict[str, Weight | StoredMatrix] = {}
    matrices = {}
    for name, item in unique.items():
        if isinstance(item, Tensor):
            plain[name] = item
            continue
        own: Sequence[Weight | StoredMatrix] = item.parts if isinstance(item, Matrix) else (item,)
        matrices[name] = {"columns": _shape(own[0])[2], "parts": [_describe(part.format) for part in own]}
        if isinstance(item, StoredMatrix):
            matrices[name]["shape"] = item.shape
        parts |= {f"{name}:{index}": part for index, part in enumerate(own)}
        plain |= {f"{name}:{key}": vector for key in _VECTORS if (vector := getattr(item, key, None)) is not None}

    kinds: dict[str, _Kind] = {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in plain.items()}
    for name, part in parts.items():
        kinds |= {f"{name}:{plane}": kind for plane, kind in _part_kinds(part.format, *_shape(part)).items()}
    metadata = {"kvfold": str(VERSION), "matrices": json.dumps(matrices), "aliases": json.dumps(aliases)}
    header, offsets = _header(kinds, metadata)

    with open(path, "w+b") as file:
        file.write(header)
        for name, tensor in plain.items():
            for block in _plain_blocks(tensor):
                _write(file, offsets, name, block)
        done, total = 0, sum(map(_size, parts.values()))
        for name, part in parts.items():
            for rows in _blocks(backend, part):
                for plane, block in to_planes(rows).items():
                    _write(file, offsets, f"{name}:{plane}", block)
            done += _size(part)
            if progress is not None:
                progress("write", done, total)
        write_checksum(file)
        file.flush()
        os.fsync(file.fileno())


def read_container(path: Path, backend: Backend | None, progress: Progress | None = None) -> dict[str, Named]:
    """Matrices go straight from their codes into the back end. The rest stays in the mapped file.

    With no back end only the header is read, and matrices have their shapes but no contents.
    """
    stored, metadata = read_safetensors(path)
    try:
        check_version(int(metadata["kvfold"]), File(path))
        with nullcontext() if backend is None else verifying(path, metadata["crc32"]):
            return _read_tensors(stored, metadata, backend, progress)
    except KeyError as error:
        raise KvfoldError(File(path), f" is damaged, or is not kvfold's: it lacks {error}") from error
    except (ValueError, TypeError, AttributeError, IndexError, RuntimeError) as error:
        raise KvfoldError(File(path), f" is damaged: {error}") from error


def _read_tensors(
    stored: dict[str, Tensor], metadata: Mapping[str, str], backend: Backend | None, progress: Progress | None
) -> dict[str, Named]:
    device = torch.device("cpu") if backend is None else backend.device
    tensors: dict[str, _Item] = {}
    matrices = json.loads(metadata["matrices"])
    parts = {name: _take_parts(stored, name, description) for name, description in matrices.items()}
    done, total = 0, sum(_size(part) for own in parts.values() for part in own)
    for name, own in parts.items():
        scale, order = _take_vectors(stored, name, own[0].shape[2], device)
        if "shape" in matrices[name]:
            rows = own[0].row_numbers().view(matrices[name]["shape"][:-1])
            tensors[name] = replace(own[0].take_rows(rows), input_order=None if order is None else order.cpu())
        elif backend is None:
            hollow = (Weight(part.format, part.shape[1], part.shape[2], torch.empty(part.shape[0], 0)) for part in own)
            tensors[name] = Matrix(tuple(hollow), scale, order)
        else:
            stacks = ([part.take_rows(rows) for rows in part.row_numbers()] for part in own)
            tensors[name] = Matrix(tuple(keep_weight(backend, stack) for stack in stacks), scale, order)
        done += sum(map(_size, own))
        if progress is not None:
            progress("load", done, total)
    tensors |= stored
    tensors |= {name: tensors[target] for name, target in json.loads(metadata["aliases"]).items()}
    return _with_parts_joined(tensors)


def _spelled_out(tensors: Mapping[str, Named]) -> dict[str, _Item]:
    """The file holds each of a matrix's `Parts` as a tensor of its own: NAME:0, NAME:1 and so on."""
    items: dict[str, _Item] = {}
    for name, item in tensors.items():
        items |= {f"{name}:{i}": part for i, part in enumerate(item.parts)} if isinstance(item, Parts) else {name: item}
    return items


def _with_parts_joined(items: dict[str, _Item]) -> dict[str, Named]:
    """The inverse of `_spelled_out`."""
    joined = {}
    for name in [name.removesuffix(":0") for name in items if name.endswith(":0")]:
        parts: list[Unpacked] = []
        while isinstance(part := items.pop(f"{name}:{len(parts)}", None), Tensor | StoredMatrix):
            parts.append(part)
        joined[name] = Parts(tuple(parts))
    return {**items, **joined}


def _without_repeats(tensors: Mapping[str, _Item]) -> tuple[dict[str, _Item], dict[str, str]]:
    """Tied tensors are stored under their first name, and their other names become aliases of it."""
    first_names: dict[Hashable, str] = {}
    unique, aliases = {}, {}
    for name, item in tensors.items():
        if isinstance(item, Matrix):
            identity: Hashable = (item.parts, id(item.input_scale), id(item.input_order))
        elif isinstance(item, StoredMatrix):
            identity = item
        elif item.dtype not in _DTYPE_NAMES or item.is_meta:
            raise KvfoldError(f"cannot save {name}, a {item.dtype} tensor on {item.device}")
        else:
            identity = (item.device, item.data_ptr(), item.dtype, item.shape, item.stride())
        if first_names.setdefault(identity, name) == name:
            unique[name] = item
        else:
            aliases[name] = first_names[identity]
    return unique, aliases


def _describe(format: WeightFormat) -> dict[str, Any]:
    return {key: value.name.lower() if isinstance(value, Element) else value for key, value in asdict(format).items()}


def _described(description: str | dict[str, Any]) -> WeightFormat:
    if isinstance(description, str):  # version 1 gives only the name
        return WEIGHT_FORMATS[description]
    floats, scales, table = description["floats"], description["scales"], description["table"]
    typed: dict[str, Any] = {
        "floats": floats and Element[floats.upper()],
        "scales": Element[scales.upper()],
        "table": table and tuple(table),
    }
    return WeightFormat(**description | typed)


def _shape(part: Weight | StoredMatrix) -> tuple[int, int, int]:
    """Stack, rows and columns."""
    if isinstance(part, Weight):
        return part.stack, part.rows, part.columns
    return math.prod(part.shape[:-2]), part.shape[-2], part.shape[-1]


def _size(part: Weight | StoredMatrix) -> int:
    stack, rows, columns = _shape(part)
    return matrix_bytes(part.format, stack * rows, columns)


def _blocks(backend: Backend, part: Weight | StoredMatrix) -> Iterator[Quantized]:
    if isinstance(part, StoredMatrix):
        return stored_blocks(part)
    blocks = list(row_blocks(part.rows, part.columns))
    return (backend.read_rows(part, rows.start, rows.stop, index) for index in range(part.stack) for rows in blocks)


def _plain_blocks(tensor: Tensor) -> Iterator[Tensor]:
    """A matrix may still be in the original's mapped file."""
    if tensor.dim() != 2 or not tensor.is_cpu or not tensor.numel():
        return iter([tensor])
    return (rows_of(tensor.detach(), torch.arange(rows.start, rows.stop)) for rows in row_blocks(*tensor.shape))


def _part_kinds(format: WeightFormat, stack: int, rows: int, columns: int) -> dict[str, _Kind]:
    return {plane: (dtype, (stack, rows, count)) for plane, (dtype, count) in plane_kinds(format, columns).items()}


def _header(kinds: Mapping[str, _Kind], metadata: Mapping[str, str]) -> tuple[bytes, dict[str, int]]:
    """The file's first bytes, and where each tensor starts."""
    fields: dict[str, Any] = {"__metadata__": {"crc32": "0" * 8, **metadata}}
    end = 0
    for name in sorted(kinds, key=lambda name: -kinds[name][0].itemsize):  # so that all are aligned, with no gaps
        dtype, shape = kinds[name]
        start, end = end, end + math.prod(shape) * dtype.itemsize
        fields[name] = {"dtype": _DTYPE_NAMES[dtype], "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(fields, separators=(",", ":")).encode()
    text = text.ljust(round_up(len(text), 8))
    offsets = {name: 8 + len(text) + fields[name]["data_offsets"][0] for name in kinds}
    return len(text).to_bytes(8, "little") + text, offsets


def _write(file: BinaryIO, offsets: dict[str, int], name: str, block: Tensor) -> None:
    """Add the next block of a tensor."""
    file.seek(offsets[name])
    offsets[name] += file.write(block.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)


def _take_parts(stored: dict[str, Tensor], name: str, description: dict[str, Any]) -> list[StoredMatrix]:
    """Remove a matrix's planes from `stored`. Each part is [stack, rows, columns]."""
    formats = map(_described, description["parts"])
    return [_take_part(stored, f"{name}:{i}", format, description["columns"]) for i, format in enumerate(formats)]


def _take_part(stored: dict[str, Tensor], name: str, format: WeightFormat, columns: int) -> StoredMatrix:
    stack, rows, _ = stored[f"{name}:codes"].shape
    kinds = _part_kinds(format, stack, rows, columns)
    planes = {plane: stored.pop(f"{name}:{plane}") for plane in kinds}
    if any((tensor.dtype, tensor.shape) != kinds[plane] or not tensor.numel() for plane, tensor in planes.items()):
        raise ValueError(f"{name} is not {format.name} with {columns} columns")

    def read(chosen: Tensor) -> Quantized:
        taken = {plane: rows_of(tensor, chosen) for plane, tensor in planes.items()}
        return from_planes(format, columns, taken)

    packing = plane_packing(format)
    if format.padded(columns) % packing.columns or packing.columns > _LARGEST_BLOCK:
        return StoredMatrix(format, (stack, rows, columns), read)
    arrays = tuple(plane.flatten(0, 1).view(torch.uint8).numpy() for plane in planes.values())
    return StoredMatrix(format, (stack, rows, columns), PackedReader(read, packing, arrays))


def _take_vectors(
    stored: dict[str, Tensor], name: str, columns: int, device: torch.device
) -> tuple[Tensor | None, Tensor | None]:
    """A matrix's input scale and input order."""
    scale, order = (stored.pop(f"{name}:{key}", None) for key in _VECTORS)
    if scale is not None and scale.shape != (columns,):
        raise ValueError(f"{name} has {columns} columns, but an input scale of shape {list(scale.shape)}")
    if order is not None and not is_order(order, columns):
        raise ValueError(f"{name}'s input order is not a permutation of its {columns} columns")
    return (
        None if scale is None else scale.to(device, torch.float32, copy=True),
        None if order is None else order.to(device, torch.int32, copy=True),
    )
