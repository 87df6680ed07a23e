"""A GGUF file's metadata, and where its tensors lie.

The library's `GGUFReader` makes numpy arrays for every string, which takes seconds over a vocabulary, and it trusts
every count. So only the library's tables are used here.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFReader, GGUFValueType
from numpy.typing import NDArray

from kvfold import _native
from kvfold.errors import File, KvfoldError
from kvfold.formats.catalog import round_up
from kvfold.formats.packing import Bytes
from kvfold.models.config import Config
from kvfold.models.files.gguf.names import parts_of
from kvfold.models.storage.mappings import MAPPINGS

# Several times what the largest vocabularies need. They bound the memory that a wrong count in a large file can take.
MAX_ITEMS, MAX_STRING = 2**21, 2**26
_MAX_AXES = 4
_U32, _U64 = struct.Struct("<I"), struct.Struct("<Q")


@dataclass(frozen=True, eq=False)
class FileTensor:
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # in PyTorch's order, which is the reverse of the file's
    rows: Bytes  # [rows, bytes in each], straight through a stack: a view of the mapped file


@dataclass(frozen=True)
class Contents:
    paths: list[Path]
    metadata: dict[str, Any]  # plain Python values
    tensors: dict[str, FileTensor]


def read_set(path: Path) -> Contents:
    """A whole file, or the split set that `path` is the first of."""
    metadata, tensors = _read_file(path)
    split = Config(metadata, str(path))
    count, paths = split.size("split.count", 0, least=0), [path]
    if count > 1:
        paths = [path.with_name(name) for name in parts_of(path.name)]
        if len(paths) != count:
            raise KvfoldError(
                File(path), f" is one of {count} parts, so its name must end in -00001-of-{count:05}.gguf"
            )
        if split.size("split.no", 0, least=0):
            raise KvfoldError(File(path), f" is not the first part of its split set: give {paths[0].name}")
    for number, part in enumerate(paths[1:], start=1):
        if not part.is_file():
            raise KvfoldError(File(part), f" is missing: it is part {number + 1} of the {count} in a split set")
        own, more = _read_file(part)
        if own.get("split.no") != number or not tensors.keys().isdisjoint(more):
            raise KvfoldError(File(part), f" is not part {number + 1} of the set that {path.name} starts")
        tensors |= more
    if count > 1 and (stated := split.size("split.tensors.count")) != len(tensors):
        raise KvfoldError(File(path), f" starts a split set of {stated} tensors, but its parts hold {len(tensors)}")
    return Contents(paths, metadata, tensors)


def _read_file(path: Path) -> tuple[dict[str, Any], dict[str, FileTensor]]:
    try:
        with open(path, "rb") as file:
            if file.read(4) != b"GGUF":
                raise KvfoldError(File(path), " is not a GGUF file: it does not start with those four letters")
            return _Parser(MAPPINGS.map(file, mmap.ACCESS_READ)).parse()
    except OSError as error:
        raise KvfoldError("cannot read ", File(path), f": {error.strerror or error}") from error
    except _Unreadable as error:
        raise KvfoldError("cannot read ", File(path), f": {error}") from error


class _Unreadable(Exception):
    pass


class _Parser:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self._at = data, len(b"GGUF")
        self._subject = "its header"  # what is being read, for errors

    def parse(self) -> tuple[dict[str, Any], dict[str, FileTensor]]:
        if (version := self._number(_U32)) not in (2, 3):
            kind = "big-endian" if version in (2 << 24, 3 << 24) else f"of version {version}"
            raise _Unreadable(f"it is {kind}, and kvfold reads little-endian files of versions 2 and 3")
        tensor_count, key_count = self._count("tensors"), self._count("keys")
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = self._new_name(metadata, "key")
            metadata[key] = self._value()
        places: dict[str, tuple[int, tuple[int, ...], int]] = {}
        for _ in range(tensor_count):
            name = self._new_name(places, "tensor")
            shape = tuple(self._number(_U64) for _ in range(self._axes()))[::-1]
            places[name] = self._number(_U32), shape, self._number(_U64)
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise _Unreadable(f"general.alignment is {alignment!r:.40}, which is not a power of two")
        start, tensors = round_up(self._at, alignment), {}
        for name, (type_id, shape, offset) in places.items():
            self._subject, self._at = f"tensor {name!r:.100}", start + offset
            if offset % alignment:
                raise _Unreadable(f"{self._subject} has an offset that is not a multiple of {alignment}")
            tensors[name] = self._tensor(type_id, shape)
        return metadata, tensors

    def _tensor(self, type_id: int, shape: tuple[int, ...]) -> FileTensor:
        if type_id not in GGML_QUANT_SIZES:
            raise _Unreadable(f"{self._subject} is of type {type_id}, which kvfold does not know")
        kind = GGMLQuantizationType(type_id)
        block, block_bytes = GGML_QUANT_SIZES[kind]
        if 0 in shape or shape[-1] % block:
            raise _Unreadable(f"{self._subject} has shape {list(shape)}, which is not whole blocks of {kind.name}")
        rows, row_bytes = math.prod(shape[:-1]), shape[-1] // block * block_bytes
        start = self._advance(rows * row_bytes)
        return FileTensor(kind, shape, np.frombuffer(self._data, np.uint8, rows * row_bytes, start).reshape(rows, -1))

    def _value(self) -> Any:
        kind = self._number(_U32)
        if kind == GGUFValueType.ARRAY:
            kind, count = self._number(_U32), self._count("items")
            return self._strings(count) if kind == GGUFValueType.STRING else self._numbers(kind, count).tolist()
        if kind == GGUFValueType.STRING:
            return self._strings(1)[0]
        number = self._numbers(kind, 1)[0]
        return float(str(number)) if kind == GGUFValueType.FLOAT32 else number.item()  # 0.7, and not 0.699999988

    def _numbers(self, kind: int, count: int) -> NDArray[Any]:
        if kind not in GGUFReader.gguf_scalar_to_np:
            raise _Unreadable(f"{self._subject} has values of type {kind}, which kvfold does not know")
        dtype = np.dtype(GGUFReader.gguf_scalar_to_np[GGUFValueType(kind)])
        return np.frombuffer(self._data, dtype, count, self._advance(count * dtype.itemsize))

    def _strings(self, count: int) -> list[str]:
        room = np.frombuffer(self._data, np.uint8)[self._at : self._at + MAX_STRING]
        strings, size = _native.read_strings(room, count)
        self._advance(size)
        if len(strings) < count:
            self._advance(self._number(_U64))  # which fails if it was the file that ended
            raise _Unreadable(f"{self._subject} has over {MAX_STRING:,} bytes of text, so the file is damaged")
        return strings

    def _new_name(self, known: dict[str, Any], noun: str) -> str:
        self._subject = f"the name of {noun} number {len(known) + 1}"
        (name,) = self._strings(1)
        self._subject = f"{noun} {name!r:.100}"
        if name in known:
            raise _Unreadable(f"it has {self._subject} twice")
        return name

    def _axes(self) -> int:
        if not 1 <= (axes := self._number(_U32)) <= _MAX_AXES:
            raise _Unreadable(f"{self._subject} has {axes} axes, so the file is damaged")
        return axes

    def _count(self, noun: str) -> int:
        if (count := self._number(_U64)) > min(MAX_ITEMS, len(self._data) - self._at):
            raise _Unreadable(f"{self._subject} counts {count:,} {noun}, so the file is damaged or cut off")
        return count

    def _number(self, layout: struct.Struct) -> int:
        number: int = layout.unpack_from(self._data, self._advance(layout.size))[0]
        return number

    def _advance(self, size: int) -> int:
        """Step over `size` bytes, and return where they start."""
        start, self._at = self._at, self._at + size
        if self._at > len(self._data):
            raise _Unreadable(
                f"{self._subject} runs to byte {self._at:,} of {len(self._data):,}, so the file is cut off or damaged"
            )
        return start
