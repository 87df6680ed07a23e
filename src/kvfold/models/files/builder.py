"""From named tensors, in files or in a live model, to a `Model`."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kvfold.errors import KvfoldError, Option
from kvfold.formats.weight_format import F16, F32, INT8, WeightFormat, weight_format
from kvfold.formats.weights import FLOAT_FORMATS, Quantized, finite
from kvfold.kernels.backend import Backend
from kvfold.kernels.memory import release_freed
from kvfold.kernels.weight import Weight
from kvfold.models.compute.entries import AbsorbedEntry, Entry, FloatEntry, MatrixEntry, Role, TableEntry
from kvfold.models.compute.matrix import (
    Matrix,
    Named,
    Unpacked,
    is_order,
    keep_weight,
    naming,
    pack_weight,
    part_name,
    row_blocks,
    select_runs,
    split_runs,
)
from kvfold.models.compute.model import Model
from kvfold.models.compute.spec import EMBEDDING, HEAD, ModelSpec
from kvfold.models.families import parse_spec
from kvfold.models.files.rounding import Calibrated, calibrated_format
from kvfold.models.files.source import Progress
from kvfold.models.files.stored import StoredMatrix
from kvfold.models.multimodal import text_config, text_names

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_Runs = list[Sequence[Unpacked]]  # for each part of a matrix, its rows in each matrix of the stack
_Source = Named | _Runs | tuple[Unpacked, ...]  # a tuple is the two stacks of an `AbsorbedEntry`


def build_model(
    config: Mapping[str, Any],
    tensors: Mapping[str, Named],
    *,
    backend: Backend,
    weights: str | None,
    exact: Collection[str] = (),
    input_rms: Mapping[str, Tensor] | None = None,
    progress: Progress | None = None,
) -> Model:
    """Pack a checkpoint's tensors. Experts may be fused, as transformers 5 holds them, or apart, as files do.

    A `Matrix` is taken as final, and shared. Matrices named in `exact` keep their own numbers, as all do if `weights`
    is None. Those named in `input_rms`, which gives float32 [columns] for each, are rounded so as to suit inputs of
    that size. Where a float checkpoint holds a matrix transposed, a `StoredMatrix` is still [rows, columns].
    A matrix may also come a part at a time, under `part_name`, so that each part has its own format.
    """
    format = None if weights is None else weight_format(weights)
    config = text_config(config)
    exact = {short for name, short in text_names(tensors).items() if name in exact}
    # Everything is checked first, so that a fault in the last layer does not take a whole load to show.
    spec, sources = match_entries(config, tensors)
    plan = [(entry, source, entry.nbytes(format or INT8)) for entry, source in sources]

    built: dict[str, Named] = {}
    absorbed: dict[str, tuple[Weight, Weight]] = {}
    done, total = 0, sum(size for *_, size in plan)
    for entry, source, size in plan:
        with naming(entry.name):
            if isinstance(source, list):
                assert isinstance(entry, MatrixEntry)
                rms = None if input_rms is None else input_rms.get(entry.name)
                normalize = spec.normalized_head and entry.name == f"{HEAD}.weight"
                if format is None or entry.name in exact:
                    built[entry.name] = _keep(backend, entry, source, normalize)
                else:
                    built[entry.name] = _round(backend, entry, source, format, rms, normalize)
            elif isinstance(source, tuple):
                built |= {part_name(entry.name, index): stack for index, stack in enumerate(source)}
                absorbed[entry.name] = _absorbed(backend, source[0], format), _absorbed(backend, source[1], format)
            elif isinstance(entry, FloatEntry):
                assert not isinstance(source, Matrix)
                built[entry.name] = _vector(backend, source)
            else:
                built[entry.name] = source
                if isinstance(entry, AbsorbedEntry):
                    absorbed[entry.name] = _absorb(backend, entry, source, format)
        if format is not None and len(built) % 8 == 0:  # each matrix that is rounded may leave a block of floats
            release_freed()
        done += size
        if progress is not None:
            progress("quantize", done, total)
    label = weights or "stored"
    return Model(spec=spec, config=config, backend=backend, weights=label, tensors=built, absorbed=absorbed)


def match_entries(
    config: Mapping[str, Any], tensors: Mapping[str, Named]
) -> tuple[ModelSpec, list[tuple[Entry, _Source]]]:
    """The spec, and the checked tensors for each of its entries."""
    names = text_names(tensors)
    spec, unread = _resolve_head(parse_spec(config), {short: tensors[name] for name, short in names.items()})
    sources = [(entry, _take(entry, unread)) for entry in spec.outline.entries]
    _warn_of_unread(spec, unread)
    return spec, sources


def check_tensors(config: Mapping[str, Any], tensors: Mapping[str, Named]) -> None:
    """Raise what `build_model` would with no `weights`, as far as names, shapes and formats can tell."""
    for entry, source in match_entries(config, tensors)[1]:
        if isinstance(entry, MatrixEntry) and isinstance(source, list):
            with naming(entry.name):
                for run in source:
                    _check_keepable(entry, run)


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


def _take(entry: Entry, unread: dict[str, Named]) -> _Source:
    """Remove an entry's tensors from `unread`, having checked them."""
    if isinstance(entry, FloatEntry | TableEntry):
        return _take_one(entry.name, entry.shape, unread)
    if isinstance(matrix := unread.get(entry.name), Matrix):
        _check_packed(entry, matrix)
        return unread.pop(entry.name)
    if part_name(entry.name, 0) in unread:
        parts = [_take_one(part_name(entry.name, i), shape, unread) for i, shape in enumerate(entry.part_shapes)]
        return tuple(parts) if isinstance(entry, AbsorbedEntry) else [_unstack(part) for part in parts]
    if isinstance(entry, AbsorbedEntry):
        return _take_one(entry.name, entry.shape, unread)
    if entry.experts is not None and entry.name not in unread and entry.per_expert[0].format(0) in unread:
        return [
            [_take_one(pattern.format(expert), (rows, entry.columns), unread) for expert in range(entry.experts)]
            for pattern, (rows, _) in zip(entry.per_expert, entry.parts, strict=True)
        ]
    if not entry.interleaved:
        return split_runs(_take_one(entry.name, entry.shape, unread), [rows for rows, _ in entry.parts])
    *stack, columns, rows = entry.shape
    whole = _take_one(entry.name, (*stack, rows, columns) if isinstance(matrix, StoredMatrix) else entry.shape, unread)
    turns = [slice(part, None, len(entry.parts)) for part in range(len(entry.parts))]
    return select_runs(whole.mT if isinstance(whole, Tensor) else whole, turns)


def _take_one(name: str, shape: tuple[int, ...], unread: dict[str, Named]) -> Unpacked:
    found = unread.pop(name, None)
    if found is None or isinstance(found, Matrix) or (isinstance(found, Tensor) and found.is_meta):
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


def _warn_of_unread(spec: ModelSpec, unread: Collection[str]) -> None:
    # Old checkpoints store RoPE's frequencies.
    names = sorted(name for name in unread if not name.endswith(".inv_freq") and not name.startswith(spec.unused))
    if names:
        message = f"ignoring {len(names)} tensors that config.json does not call for, such as {names[0]}"
        warnings.warn(message, stacklevel=2)


def _unstack(matrices: Unpacked) -> Sequence[Unpacked]:
    return select_runs(matrices, [slice(None)])[0]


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
    if isinstance(source, Matrix):
        source = source.dequantize(backend)
    format = _float_format(source) if weights is None else Role.SENSITIVE.format(weights)
    heads = _dense(source).unflatten(0, (entry.heads, -1))
    keys, values = heads.split([entry.key_dim, entry.value_dim], dim=1)
    return pack_weight(backend, format, keys.mT.unbind()), pack_weight(backend, format, values.unbind())


def _absorbed(backend: Backend, stack: Unpacked, weights: WeightFormat | None) -> Weight:
    """One of the two stacks, from a file that holds it as we do."""
    heads = _unstack(stack)
    if weights is None and isinstance(stack, StoredMatrix):
        return keep_weight(backend, [head for head in heads if isinstance(head, StoredMatrix)])
    return pack_weight(backend, _float_format(stack) if weights is None else Role.SENSITIVE.format(weights), heads)
