"""From named tensors, in files or in a live model, to a `Model`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from kvfold.errors import KvfoldError, Option
from kvfold.formats.weight_format import F16, F32, INT8, WeightFormat, weight_format
from kvfold.formats.weights import FLOAT_FORMATS, Quantized, finite
from kvfold.kernels.backend import Backend
from kvfold.kernels.memory import release_freed
from kvfold.kernels.weight import Weight
from kvfold.models.compute.entries import AbsorbedEntry, MatrixEntry, Role
from kvfold.models.compute.matrix import (
    Matrix,
    Named,
    Parts,
    Unpacked,
    keep_weight,
    naming,
    pack_weight,
    row_blocks,
    unstack,
)
from kvfold.models.compute.model import Model
from kvfold.models.compute.spec import HEAD, ModelSpec
from kvfold.models.files.matching import (
    AbsorbedSource,
    EntrySource,
    FloatSource,
    MatrixSource,
    PackedSource,
    TableSource,
    match_entries,
)
from kvfold.models.files.rounding import Calibrated, calibrated_format
from kvfold.models.multimodal import text_config, text_names
from kvfold.models.progress import Progress
from kvfold.models.storage.mappings import MAPPINGS
from kvfold.models.storage.stored import StoredMatrix

_Runs = list[Sequence[Unpacked]]  # for each part of a matrix, its rows in each matrix of the stack


def build_model(
    config: Mapping[str, Any],
    tensors: Mapping[str, Named],
    *,
    backend: Backend,
    weights: str | None,
    exact: Collection[str] = (),
    input_rms: Mapping[str, Tensor] | None = None,
    progress: Progress | None = None,
    spec: ModelSpec | None = None,
) -> Model:
    """Pack a checkpoint's tensors. Experts may be fused, as transformers 5 holds them, or apart, as files do.

    A `Matrix` is taken as final, and shared. Matrices named in `exact` keep their own numbers, as all do if `weights`
    is None. Those named in `input_rms`, which gives float32 [columns] for each, are rounded so as to suit inputs of
    that size. Where a float checkpoint holds a matrix transposed, a `StoredMatrix` is still [rows, columns].
    """
    format = None if weights is None else weight_format(weights)
    config = text_config(config)
    exact = {short for name, short in text_names(tensors).items() if name in exact}
    # Everything is checked first, so that a fault in the last layer does not take a whole load to show.
    spec, sources = match_entries(config, tensors, spec)
    normalized = f"{HEAD}.weight" if spec.normalized_head else None
    built, absorbed = pack_sources(sources, backend, format, exact, input_rms, progress, normalized)
    label = weights or "stored"
    return Model(spec=spec, config=config, backend=backend, weights=label, tensors=built, absorbed=absorbed)


def pack_sources(
    sources: Sequence[EntrySource],
    backend: Backend,
    format: WeightFormat | None,
    exact: Collection[str] = (),
    input_rms: Mapping[str, Tensor] | None = None,
    progress: Progress | None = None,
    normalized: str | None = None,
) -> tuple[dict[str, Named], dict[str, tuple[Weight, Weight]]]:
    """The `tensors` and the `absorbed` of `Weights`. Each row of the matrix `normalized` gets a length of 1."""
    sizes = [source.entry.nbytes(format or INT8) for source in sources]

    built: dict[str, Named] = {}
    absorbed: dict[str, tuple[Weight, Weight]] = {}
    for source, done in zip(sources, accumulate(sizes), strict=True):
        name = source.entry.name
        with naming(name):
            match source:
                case MatrixSource(entry, runs):
                    rms = None if input_rms is None else input_rms.get(name)
                    normalize = name == normalized
                    if format is None or name in exact:
                        built[name] = _keep(backend, entry, runs, normalize)
                    else:
                        built[name] = _round(backend, entry, runs, format, rms, normalize)
                case AbsorbedSource(_, given):
                    built[name], absorbed[name] = given, _absorb(backend, source.entry, given, format)
                case FloatSource(_, numbers):
                    built[name] = _vector(backend, numbers)
                case TableSource(_, table):
                    built[name] = table
                case PackedSource(_, matrix):
                    built[name] = matrix
        if format is not None and len(built) % 8 == 0:  # each matrix that is rounded may leave a block of floats
            release_freed()
        if progress is not None:
            progress("quantize", done, sum(sizes))
    MAPPINGS.let_go()
    backend.finish_model()
    return built, absorbed


def check_tensors(config: Mapping[str, Any], tensors: Mapping[str, Named]) -> None:
    """Raise what `build_model` would with no `weights`, as far as names, shapes and formats can tell."""
    for source in match_entries(config, tensors)[1]:
        if isinstance(source, MatrixSource):
            with naming(source.entry.name):
                for run in source.runs:
                    _check_keepable(source.entry, run)


def requantize(model: Model, weights: str) -> Model:
    """A coarser copy of a model, to draft for it. Whatever would not shrink is shared."""
    format, backend = weight_format(weights), model.backend

    def shrink(part: Weight, target: WeightFormat) -> Weight:
        if target.bits >= part.format.bits:
            return part
        copy = backend.new_weight(target, part.rows, part.columns, part.stack)
        for index in range(part.stack):
            for block in row_blocks(part.rows, part.columns):
                rows = backend.read_rows(part, block.start, block.stop, index).dequantize()
                backend.write_rows(copy, rows.contiguous(), block.start, index)
        return copy

    tensors = dict(model.tensors)
    for entry in model.spec.outline.entries:
        if isinstance(entry, MatrixEntry):
            matrix = model.matrix(entry)
            targets = (role.format(format) for _, role in entry.parts)
            tensors[entry.name] = replace(matrix, parts=tuple(map(shrink, matrix.parts, targets)))
    return replace(model, weights=weights, tensors=tensors, stamps=())


def _dense(source: Unpacked) -> Tensor:
    return source if isinstance(source, Tensor) else source.dequantize()


def _vector(backend: Backend, source: Unpacked) -> Tensor:
    return finite(_dense(source).to(backend.device, torch.float32, copy=True))  # a view would keep its file mapped


def _floats(rows: Tensor, normalize: bool = False) -> Tensor:
    return torch.nn.functional.normalize(rows.float(), dim=1) if normalize else rows


def _float_format(source: Unpacked) -> WeightFormat:
    """For numbers that cannot keep their codes. f16's rounding is far finer than that of any code."""
    return FLOAT_FORMATS.get(source.dtype, F32) if isinstance(source, Tensor) else F16


def _round(
    backend: Backend, entry: MatrixEntry, runs: _Runs, weights: WeightFormat, rms: Tensor | None, normalize: bool
) -> Matrix:
    calibrated = None if rms is None else Calibrated.for_inputs(rms, rescale=entry.experts is None)

    def prepare(rows: Tensor, format: WeightFormat) -> Tensor | Quantized:
        rows = _floats(rows, normalize)
        return rows if calibrated is None else calibrated.quantize(rows, format)

    formats = [
        role.format(weights) if calibrated is None else calibrated_format(weights, role, rows, entry.columns)
        for rows, role in entry.parts
    ]
    parts = tuple(pack_weight(backend, format, run, prepare) for format, run in zip(formats, runs, strict=True))
    scale = None if calibrated is None else calibrated.input_scale
    return Matrix(parts, None if scale is None else scale.to(backend.device))


def _keep(backend: Backend, entry: MatrixEntry, runs: _Runs, normalize: bool) -> Matrix:
    """A matrix with the numbers that its file holds."""
    parts, order = [], None
    for (_, role), run in zip(entry.parts, runs, strict=True):
        stored = [matrix for matrix in run if isinstance(matrix, StoredMatrix)]
        if not stored or normalize or role is Role.ROUTER:
            format = role.format(max(map(_float_format, run), key=lambda format: format.bits))
            parts.append(pack_weight(backend, format, run, lambda rows, _: _floats(rows, normalize)))
            continue
        _check_keepable(entry, run)
        parts.append(keep_weight(backend, stored))
        order = stored[0].input_order
    return Matrix(tuple(parts), input_order=None if order is None else order.to(backend.device, torch.int32, copy=True))


def _check_keepable(entry: MatrixEntry, run: Sequence[Unpacked]) -> None:
    stored = [matrix for matrix in run if isinstance(matrix, StoredMatrix)]
    if 0 < len(stored) < len(run) or any(matrix.format != stored[0].format for matrix in stored):
        raise KvfoldError(
            "its experts are not all in one format: name one with ", Option("weights"), ", to round them to it"
        )
    if entry.experts is not None and any(matrix.input_order is not None for matrix in stored):
        raise KvfoldError(
            "experts cannot keep an act-order: name a format with ", Option("weights"), ", to round them to it"
        )


def _absorb(
    backend: Backend, entry: AbsorbedEntry, source: Named, weights: WeightFormat | None
) -> tuple[Weight, Weight]:
    """The keys' stack is transposed, so that its rows cross the file's groups and cannot keep their codes."""
    if isinstance(source, Parts):
        return _absorbed(backend, source.parts[0], weights), _absorbed(backend, source.parts[1], weights)
    if isinstance(source, Matrix):
        source = source.dequantize(backend)
    format = _float_format(source) if weights is None else Role.SENSITIVE.format(weights)
    heads = _dense(source).unflatten(0, (entry.heads, -1))
    keys, values = heads.split([entry.key_dim, entry.value_dim], dim=1)
    return pack_weight(backend, format, keys.mT.unbind()), pack_weight(backend, format, values.unbind())


def _absorbed(backend: Backend, stack: Unpacked, weights: WeightFormat | None) -> Weight:
    """One of the two stacks, from a file that holds it as we do."""
    heads = unstack(stack)
    if weights is None and isinstance(stack, StoredMatrix):
        return keep_weight(backend, [head for head in heads if isinstance(head, StoredMatrix)])
    return pack_weight(backend, _float_format(stack) if weights is None else Role.SENSITIVE.format(weights), heads)
