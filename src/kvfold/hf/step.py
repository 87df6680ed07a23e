"""One forward pass over a cache: which tokens are real, and the chunks in which kernels take them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from kvfold.cache.table import PageTable, plan_pages
from kvfold.errors import KvfoldError
from kvfold.hf.cache import Marks, Rows
from kvfold.hf.recurrent import snapshot
from kvfold.kernels.batch import Batch

CHUNK = 512  # rows in one run of the kernels, which bounds their buffers and the pages that are in f16 at once


@dataclass(frozen=True)
class RowRange:
    rows: slice
    batches: list[Batch]  # one for each cache group


class Step:
    """The [batch, columns] grid that transformers passes around, as the ragged rows that kernels take.

    Rows are the real tokens, a sequence after another. Then comes the last column of each sequence that is padded on
    the right: `generate` reads its logits, so it is computed, from that sequence's real tokens, though never stored.

    All chunks are planned first. Later ones reuse the f16 slots of earlier ones, which is safe as long as each layer
    takes the chunks in order: either all layers chunk by chunk, or all chunks layer by layer. If a layer will
    read another's pages after that one has taken every chunk, `reread` gives each chunk slots of its own.
    """

    def __init__(self, rows: Rows, real: Marks, before: list[PageTable], reread: bool) -> None:
        self.rows, self.shape = rows, real.shape
        self.before = before  # tables that hold the earlier columns, in pages that this step leaves alone
        self.marks = np.concatenate([rows.real, real], axis=1)  # of the cache once this step is done
        self.chunks: list[RowRange] = []
        counts: list[int] = real.sum(axis=1).tolist()
        for piece in _cut(counts):
            for row, count in piece.items():
                rows.tables[row].extend(count)
            self._add(plan_pages([rows.tables[row] for row in piece], list(piece.values())))
            if sum(counts) > CHUNK and not reread:
                for row in piece:
                    rows.tables[row].settle(rows.exact_crop)
        self._index: Tensor | None = None
        if not real.all():
            trailing = ~real[:, -1] & self.marks.any(axis=1)
            for piece in _cut(trailing.astype(int).tolist()):
                batches = plan_pages([rows.tables[row] for row in piece], list(piece.values()))
                self._add([replace(b, slots=np.full_like(b.slots, -1), seals=b.seals[:0]) for b in batches])
            cells = np.concatenate([np.flatnonzero(real), (np.flatnonzero(trailing) + 1) * real.shape[1] - 1])
            self._index = torch.from_numpy(cells).to(rows.device)
        if len(self.chunks) > 1:  # the pool may have moved since the first was planned
            for chunk in self.chunks:
                pairs = zip(chunk.batches, rows.tables[0].pool.pages.values(), strict=True)
                chunk.batches[:] = [replace(batch, pages=pages) for batch, pages in pairs]

    def gather(self, grid: Tensor) -> Tensor:
        """[batch, columns, ...] -> [rows, ...]."""
        flat = grid.flatten(0, 1)
        return flat if self._index is None else flat[self._index]

    def gather_heads(self, states: Tensor) -> Tensor:
        """[batch, heads, columns, dim] -> float32 [rows, heads, dim], as kernels read it."""
        return self.gather(states.detach().transpose(1, 2)).float().contiguous()

    def scatter(self, rows: Tensor) -> Tensor:
        """[rows, ...] -> [batch, columns, ...], with zeros for padding."""
        if self._index is not None:
            rows = rows.new_zeros(self.shape[0] * self.shape[1], *rows.shape[1:]).index_copy_(0, self._index, rows)
        return torch.unflatten(rows, 0, self.shape)

    def _add(self, batches: list[Batch]) -> None:
        start = self.chunks[-1].rows.stop if self.chunks else 0
        self.chunks.append(RowRange(slice(start, start + len(batches[0].slots)), batches))


@contextmanager
def stepping(rows: Rows, real: Marks, device: torch.device, *, reread: bool = False) -> Iterator[Step]:
    """Add the columns `real` to a cache. If the block fails, the cache is left as it was."""
    if not rows.columns:
        rows.start(len(real), device)
    elif rows.device != device:
        raise KvfoldError(f"the cache is on {rows.device}, but the model is on {device}")
    lengths = [table.length for table in rows.tables]
    states = [(state, snapshot(state)) for state in rows.states.values()]
    # A step of one chunk gives up no page until it is done, so a crop undoes it. A longer one needs a copy.
    spares = _set_aside(rows.tables) if real.sum() > CHUNK else []
    try:
        step = Step(rows, real, spares or rows.tables, reread)
        yield step
    except BaseException:
        if spares:
            spares, rows.tables = rows.tables, spares
        for table, length in zip(rows.tables, lengths, strict=True):
            table.crop(length)
        for state, saved in states:
            state.restore(saved)
        raise
    finally:
        for table in spares:
            table.release()
    rows.real = step.marks
    for table in rows.tables:
        table.settle(rows.exact_crop)


def read_padding(mask: Tensor | None, rows: Rows, batch: int, count: int) -> Marks:
    """Which of `count` new columns are real. The mask must agree with the cache about the earlier ones."""
    past = rows.columns
    if past and batch != len(rows.tables):
        raise KvfoldError(
            f"the cache holds {len(rows.tables)} sequences, but the input has {batch}: for beams or "
            "num_return_sequences, call the cache's batch_repeat_interleave first"
        )
    if mask is None:
        if not rows.real.all():
            raise KvfoldError("the cache was filled from a padded batch, so every later call needs its attention_mask")
        return np.ones((batch, count), bool)
    marks = read_marks(mask, batch, past + count)
    if past and not np.array_equal(marks[:, :past], rows.real):
        raise KvfoldError(
            "attention_mask has changed for columns that are already cached: a paged cache stores no padding, "
            "and cannot hide a token that it has stored"
        )
    return marks[:, past:]


def read_marks(mask: Tensor, batch: int, columns: int) -> Marks:
    if mask.shape != (batch, columns):
        raise KvfoldError(
            f"attention_mask has shape {tuple(mask.shape)}, but the cached and new tokens need {(batch, columns)}"
        )
    return mask.bool().numpy(force=True)


def _set_aside(tables: list[PageTable]) -> list[PageTable]:
    spares = [table.fork() for table in tables]
    for table in tables:
        table.unshare()  # left until a later chunk is planned, the copy could land in an earlier one's slot
    return spares


def _cut(counts: list[int]) -> Iterator[dict[int, int]]:
    """Sequence -> how many of its tokens, for each chunk."""
    piece: dict[int, int] = {}
    room = CHUNK
    for row, left in enumerate(counts):
        while left:
            piece[row] = min(left, room)
            left, room = left - piece[row], room - piece[row]
            if not room:
                yield piece
                piece, room = {}, CHUNK
    if piece:
        yield piece
