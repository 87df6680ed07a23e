"""Checks made on the host before a step. On a GPU, a bad index would end the process or spoil another request."""

from collections.abc import Sequence

import numpy as np
import torch

from kvfold.errors import KvfoldError
from kvfold.formats.catalog import PAGE
from kvfold.kernels.batch import Batch, Indices, Pages
from kvfold.kernels.instructions import Append, Attend, Instruction, Seal


class Bounds:
    """What a program's instructions ask of its batches, gathered once so that a step checks each batch once."""

    def __init__(self, instructions: Sequence[Instruction], device: torch.device) -> None:
        self._device = device
        self._paged = [op for op in instructions if isinstance(op, Append | Seal | Attend)]
        self._groups = {op.group for op in self._paged}
        self._appended = {op.group for op in self._paged if isinstance(op, Append)}
        attends = [op for op in self._paged if isinstance(op, Attend)]
        self._sights = {(op.group, op.window) for op in attends}
        self._masks = {(op.group, op.mask.shape[2]) for op in attends if op.mask is not None}

    def check_batches(self, rows: int, batches: Sequence[Batch]) -> None:
        """For every step."""
        for group in self._groups:
            _require(0 <= group < len(batches), f"an instruction uses batch {group} of {len(batches)}")
        for batch in batches:
            _check_indices(batch, rows)
        for group in self._appended:
            _require(
                len(batches[group].slots) >= rows, f"{rows} rows are appended, to {len(batches[group].slots)} slots"
            )
        for group, window in self._sights:
            _check_visible(batches[group], window)
        for group, keys in self._masks:
            _require(batches[group].lengths.max(initial=0) <= keys, f"a sequence is longer than the mask's {keys} keys")

    def check_pages(self, batches: Sequence[Batch]) -> None:
        """For every new shape of step."""
        for batch in batches:
            _check_storage(batch.pages, self._device)
        for op in self._paged:
            pages = batches[op.group].pages
            layout, (_, layers, kv_heads, _) = pages.layout, pages.open.shape
            _require(0 <= op.layer < layers, f"an instruction uses layer {op.layer} of pages that have {layers}")
            if isinstance(op, Seal):
                continue
            keys, values = (op.keys, op.values) if isinstance(op, Append) else (op.queries, op.out)
            heads = kv_heads if isinstance(op, Append) else max(keys.shape[1] // kv_heads, 1) * kv_heads
            _require(
                (*keys.shape[1:], *values.shape[1:]) == (heads, layout.key_dim, heads, layout.value_dim),
                f"buffers {list(keys.shape)} and {list(values.shape)} don't suit pages of {kv_heads} heads "
                f"with keys of {layout.key_dim} and values of {layout.value_dim}",
            )
            if isinstance(op, Attend):
                _require(layout.latent == (op.latent_queries is not None), "latent queries go with latent pages")


def _require(condition: object, message: str) -> None:
    if not condition:
        raise KvfoldError(message)


def _within(name: str, indices: Indices, least: int, count: int) -> None:
    if indices.size and (indices.min() < least or indices.max() >= count):
        bad = indices[(indices < least) | (indices >= count)][0]
        raise KvfoldError(f"the batch's {name} holds {bad}, which is outside {least} to {count - 1}")


def _check_storage(pages: Pages, device: torch.device) -> None:
    for form, size in ((pages.open, pages.layout.open_bytes), (pages.packed, pages.layout.packed_bytes)):
        _require(form.device == device, f"the pages are on {form.device}, and the back end on {device}")
        shape = (*pages.open.shape[1:3], size)
        _require(form.dtype == torch.uint8 and form.shape[1:] == shape, f"slots must be uint8 {list(shape)}")
        *strides, last = form.stride()
        aligned = last == 1 and not any(offset % 4 for offset in (form.data_ptr(), *strides))
        _require(aligned or not len(form), "each page must be contiguous, and start on a multiple of 4 bytes")


def _check_indices(batch: Batch, rows: int) -> None:
    starts, lengths, table, seals = batch.starts, batch.lengths, batch.open_table, batch.seals
    arrays = (starts, lengths, table, batch.packed_table, batch.slots, seals)
    _require(all(array.dtype == np.int32 for array in arrays), "a batch's arrays must be int32")
    _require(
        [array.ndim for array in arrays] == [1, 1, 2, 2, 1, 2]
        and len(starts) - 1 == len(lengths) == len(table)
        and table.shape == batch.packed_table.shape
        and seals.shape[1] == 2,
        "the shapes of a batch's arrays don't agree",
    )
    _within("starts", starts, 0, rows + 1)
    _require((starts[1:] >= starts[:-1]).all(), "the batch's starts must not fall")
    _within("lengths", lengths, 0, table.shape[1] * PAGE + 1)
    open_slots, packed_slots = len(batch.pages.open), len(batch.pages.packed) * batch.pages.layout.format.packs
    _within("open table", table, -1, open_slots)
    _within("packed table", batch.packed_table, -1, packed_slots)
    _within("slots", batch.slots[:rows], -1, open_slots * PAGE)
    _within("seals", seals[:, 0], 0, open_slots)
    _within("seals", seals[:, 1], 0, packed_slots)


def _check_visible(batch: Batch, window: int | None) -> None:
    """Every page from the first query's window to the end has a form. The last query always sees the last key."""
    _require(window is None or window >= 1, f"a window must be at least 1, not {window}")
    counts, lengths = np.diff(batch.starts)[:, None], batch.lengths[:, None].astype(np.int64)
    page_starts = np.arange(batch.open_table.shape[1]) * PAGE
    missing = ((batch.open_table & batch.packed_table) < 0) & (page_starts < lengths * (counts > 0))
    if window is not None:
        missing &= page_starts + PAGE > lengths - counts + 1 - min(window, 1 << 31)
    if missing.any():
        sequence, page = np.argwhere(missing)[0]
        raise KvfoldError(f"sequence {sequence} attends to its page {page}, which is in neither page table")
