"""What weights that are already quantized will take, worked out without reading them."""

from collections import Counter
from math import prod

from torch import Tensor

from kvfold.formats.weight_format import F16, F32, matrix_bytes
from kvfold.models.compute.entries import FloatEntry, MatrixEntry, Role
from kvfold.models.compute.matrix import Parts, Unpacked
from kvfold.models.compute.spec import HEAD
from kvfold.models.files.checkpoint import read_safetensors
from kvfold.models.files.interface import ModelFiles
from kvfold.models.files.matching import AbsorbedSource, MatrixSource, TableSource, match_entries
from kvfold.models.files.spec import parse_spec
from kvfold.models.multimodal import head_names


def own_sizes(files: ModelFiles) -> dict[str, int]:
    """Each entry's bytes when it keeps the files' own numbers, before a back end pads it."""
    sizes: Counter[str] = Counter()
    if parse_spec(files.config()).saved_weights is not None:
        for name, plane in read_safetensors(files.paths()[0])[0].items():
            if not head_names([name]):
                sizes[name.partition(":")[0]] += plane.nbytes
        return sizes
    spec, sources = match_entries(files.config(), files.tensors(None))
    for source in sources:
        entry = source.entry
        is_router = isinstance(entry, MatrixEntry) and entry.parts[0][1] is Role.ROUTER
        if is_router or isinstance(entry, FloatEntry):
            sizes[entry.name] = entry.nbytes(F32)
        elif spec.normalized_head and entry.name == f"{HEAD}.weight":
            sizes[entry.name] = entry.nbytes(F16)
        elif isinstance(source, MatrixSource):
            sizes[entry.name] = sum(_size(matrix) for run in source.runs for matrix in run)
        elif isinstance(source, TableSource):
            sizes[entry.name] = _size(source.table)
        elif isinstance(source, AbsorbedSource) and isinstance(source.given, Parts):
            sizes[entry.name] = sum(map(_size, source.given.parts))
        else:
            sizes[entry.name] = entry.nbytes(F16)
    return sizes


def _size(matrix: Unpacked) -> int:
    if isinstance(matrix, Tensor):
        return matrix.nbytes
    return matrix_bytes(matrix.format, prod(matrix.shape[:-1]), matrix.shape[-1])
