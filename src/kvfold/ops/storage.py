"""One layer's pages under the numbers that the caller gives them, and the record of what each one holds."""

import numpy as np
import torch
from torch import Tensor

from kvfold.cache.arena import Arena
from kvfold.errors import KvfoldError
from kvfold.formats import pages as codec
from kvfold.formats.catalog import PAGE
from kvfold.formats.layout import PageLayout
from kvfold.kernels.batch import Batch, Pages
from kvfold.kernels.instructions import Append, Seal
from kvfold.ops.operators import Opaque, backend_for, buffer
from kvfold.ops.tables import Array, Sequences, check_range

_WARM_SLOTS = 8  # f16 slots that keep their memory after sealing, for the next pages to open
_PAGES_AT_ONCE = 32  # bounds what `read` holds beside its result
_NONE = np.zeros(0, np.int32)
_NO_SEALS = np.zeros((0, 2), np.int32)


class Storage(Opaque):
    """A page is empty, open or sealed. An open page borrows an f16 slot, which sealing trades for a packed one.

    On the host a slot takes memory only once used. A GPU commits memory as it is allocated, so there the f16 slots
    grow with the number of pages that are open at once.
    """

    def __init__(self, layout: PageLayout, pages: int, kv_heads: int, device: torch.device) -> None:
        super().__init__()
        self.layout, self.kv_heads, self.device = layout, kv_heads, device
        packs = layout.format.packs
        self._open = Arena((1, kv_heads, layout.open_bytes), 1 if packs and device.type != "cpu" else pages, device)
        self._packed = Arena((1, kv_heads, layout.packed_bytes), pages if packs else 0, device)
        self._pages = Pages(layout, self._open.slots, self._packed.slots)
        self._open_slots, self._packed_slots = np.full((2, pages), -1, np.int32)
        self._sealed = np.zeros(pages, bool)
        self._written = np.zeros((pages, PAGE), bool)
        self._filled = np.zeros(pages, np.int64)  # tokens before a page's first gap

    @property
    def nbytes(self) -> int:
        return sum(arena.used * arena.slot_bytes for arena in (self._open, self._packed))

    def append(self, keys: Tensor, values: Tensor, slots: Array) -> None:
        limit = len(self._sealed) * PAGE
        check_range("slots", slots, -1, limit - 1, f"the pool's slots are 0 to {limit - 1}, and -1 is padding")
        real = slots >= 0
        kept = slots[real]
        if not kept.size:
            return
        ordered = np.sort(kept)
        if (repeated := ordered[1:] == ordered[:-1]).any():
            raise KvfoldError(f"slots names slot {ordered[repeated.argmax()]} twice")
        pages, offsets = np.divmod(kept, PAGE)
        if (sealed := self._sealed[pages]).any():
            at = sealed.argmax()
            raise KvfoldError(f"slots names slot {kept[at]}, but page {pages[at]} is sealed: free it to write it again")
        touched = list(dict.fromkeys(pages.tolist()))
        for page in touched:
            if self._open_slots[page] < 0:
                self._open_slots[page] = self._take_open_slot()
        targets = np.full(len(slots), -1, np.int32)
        targets[real] = self._open_slots[pages] * PAGE + offsets
        self._write(Append(keys=buffer(keys), values=buffer(values)), targets, _NO_SEALS)
        self._written[pages, offsets] = True
        self._filled[touched] = np.logical_and.accumulate(self._written[touched], axis=1).sum(axis=1)

    def seal(self, pages: Array, name: str = "pages") -> None:
        pages = self._named(name, pages)
        pages = np.unique(pages[~self._sealed[pages]])
        if (partial := self._filled[pages] < PAGE).any():
            page = pages[partial.argmax()]
            raise KvfoldError(f"{name} names page {page} to be sealed, but it holds {self._written[page].sum()} tokens")
        if pages.size and self.layout.format.packs:
            targets = [self._packed.take() for _ in pages]
            self._write(Seal(), _NONE, np.stack((self._open_slots[pages], targets), axis=1).astype(np.int32))
            self._packed_slots[pages] = targets
            _release(self._open, self._open_slots, pages)
            while self._open.warm > _WARM_SLOTS:
                self._open.trim()
        self._sealed[pages] = True

    def seal_full(self, sequences: Sequences) -> None:
        full = sequences.tokens == PAGE
        full[:, :1] &= not self.layout.format.keeps_first_page
        self.seal(np.where(full, sequences.pages, -1), sequences.name)

    def free(self, pages: Array) -> None:
        pages = np.unique(self._named("pages", pages))
        _release(self._open, self._open_slots, pages)
        _release(self._packed, self._packed_slots, pages)
        self._sealed[pages], self._written[pages], self._filled[pages] = False, False, 0

    def batch(self, sequences: Sequences, starts: Array, window: int | None = None) -> Batch:
        """What `Attend` needs. Pages behind every query's window are not looked at, so they may be gone."""
        tokens = sequences.tokens
        if window is not None:
            counts = starts[1:] - starts[:-1]
            first_pages = (sequences.lengths - counts - window + 1) // PAGE
            tokens = tokens * ((np.arange(tokens.shape[1]) >= first_pages[:, None]) & (counts[:, None] > 0))
        pages, needed = self._holding(sequences, tokens), tokens > 0
        open_table, packed_table = (np.where(needed, x[pages], -1) for x in (self._open_slots, self._packed_slots))
        bounds, lengths = starts.astype(np.int32), sequences.lengths.astype(np.int32)
        open_table, packed_table = np.ascontiguousarray(open_table), np.ascontiguousarray(packed_table)
        return Batch(self._pages, bounds, lengths, open_table, packed_table, _NONE, _NO_SEALS)

    def read(self, sequences: Sequences, keys: Tensor, values: Tensor) -> None:
        """Fill `keys` and `values`, each [tokens, kv_heads, dim], with one sequence after another."""
        needed = sequences.tokens > 0
        pages, counts = self._holding(sequences, sequences.tokens)[needed], sequences.tokens[needed]
        rows = (counts.cumsum() - counts)[:, None] + np.arange(PAGE)
        for packed, arena, table in ((False, self._open, self._open_slots), (True, self._packed, self._packed_slots)):
            stored = np.flatnonzero(table[pages] >= 0)
            for start in range(0, len(stored), _PAGES_AT_ONCE):
                chosen = stored[start : start + _PAGES_AT_ONCE]
                page, token = np.nonzero(np.arange(PAGE) < counts[chosen, None])
                numbers = codec.read(self.layout, arena.slots[table[pages[chosen]], 0], packed=packed)
                for out, part in zip((keys, values), numbers, strict=True):
                    out[rows[chosen[page], token]] = part.transpose(1, 2)[page, token]

    def _holding(self, sequences: Sequences, tokens: Array) -> Array:
        """The table's pages, and 0 where no token is wanted, once each is known to hold the tokens wanted of it."""
        pages, last = np.where(tokens > 0, sequences.pages, 0), len(self._sealed) - 1
        if pages.size and (pages.min() < 0 or pages.max() > last):
            s, p = np.argwhere((pages < 0) | (pages > last))[0]
            raise KvfoldError(f"{sequences.name} gives sequence {s} page {pages[s, p]}, but the pool's are 0 to {last}")
        if (short := self._filled[pages] < tokens).any():
            s, p = np.argwhere(short)[0]
            raise KvfoldError(
                f"{sequences.name} gives sequence {s} {tokens[s, p]} tokens in page {pages[s, p]}, "
                f"but only its first {self._filled[pages[s, p]]} have been appended"
            )
        return pages

    def _named(self, name: str, pages: Array) -> Array:
        last = len(self._sealed) - 1
        check_range(name, pages, -1, last, f"the pool's pages are 0 to {last}, and -1 is padding")
        return pages[pages >= 0]

    def _take_open_slot(self) -> int:
        if self._open.used == self._open.capacity:
            self._open.grow()
            self._pages = Pages(self.layout, self._open.slots, self._packed.slots)
        return self._open.take()

    def _write(self, instruction: Append | Seal, slots: np.ndarray, seals: np.ndarray) -> None:
        no_table = _NONE.reshape(0, 0)
        batch = Batch(self._pages, np.zeros(1, np.int32), _NONE, no_table, no_table, slots, seals)
        backend_for(self.device).run([instruction], max(len(slots), 1), [batch])


def _release(arena: Arena, table: np.ndarray, pages: Array) -> None:
    for slot in table[pages].tolist():
        if slot >= 0:
            arena.free(slot)
    table[pages] = -1
