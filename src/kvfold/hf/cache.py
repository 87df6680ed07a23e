"""`PagedCache`: page tables behind transformers' `Cache` interface."""

import copy
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.cache_utils import Cache, CacheLayerMixin

from kvfold.cache.pool import OPEN, PACKED, CachePool
from kvfold.cache.table import PageTable
from kvfold.errors import KvfoldError
from kvfold.formats import pages as codec
from kvfold.formats.catalog import PAGE, kv_format
from kvfold.hf.recurrent import RecurrentLayer, snapshot
from kvfold.hf.shape import CacheShape, read_shape

Marks = NDArray[np.bool_]  # [batch, columns]: True for a real token, False for padding

EXACT_CROP = PAGE  # tokens that can be cropped without a trace
EXACT_CROP_WHEN_RECORDING = 8 * PAGE  # once assisted decoding has announced that it will crop


class Rows:
    """What a cache holds: for each row of the batch, a page table of its real tokens, and the columns they came in.

    A recurrent layer holds the state of all rows at once.
    """

    def __init__(self, shape: CacheShape, kv: str) -> None:
        self.shape, self.format = shape, kv_format(kv)
        self.exact_crop = EXACT_CROP
        self.states = {layer: RecurrentLayer() for layer in shape.recurrent}
        # The layer that last called `update`, with its keys and values. None outside an optimized model's forward.
        self.handed: list[tuple[int, Tensor, Tensor]] | None = None
        self.clear()

    def clear(self) -> None:
        self.tables: list[PageTable] = []
        self.real: Marks = np.zeros((0, 0), bool)
        self.device: torch.device | None = None
        self.earliest_crop = 0  # above 0 if the rows came from a cache that had already dropped part of a window
        for state in self.states.values():
            state.reset()

    @property
    def columns(self) -> int:
        """The length that transformers sees, padding included."""
        return int(self.real.shape[1])

    def start(self, batch: int, device: torch.device) -> None:
        pool = CachePool(self.shape.groups, self.format, device)
        self.tables = [PageTable(pool) for _ in range(batch)]
        self.real, self.device = np.zeros((batch, 0), bool), device

    def select(self, picks: list[int]) -> None:
        """Rearrange the rows. A row that is picked more than once shares its pages with its copies."""
        unclaimed = dict(enumerate(self.tables))
        self.tables = [unclaimed.pop(row) if row in unclaimed else self.tables[row].fork() for row in picks]
        self.real = self.real[picks]
        for state in self.states.values():
            state.reorder_cache(torch.tensor(picks, dtype=torch.long))  # type: ignore[arg-type]
        for table in unclaimed.values():
            table.release()

    def crop(self, columns: int) -> None:
        if not columns:
            self.clear()
            return
        if columns < self.earliest_crop:
            raise KvfoldError(
                f"cannot crop the cache to {columns} tokens: it was converted at {self.earliest_crop}, "
                "from a cache that kept only the attention window"
            )
        count = self.columns - columns
        for state in self.states.values():
            state.check_crop(count)
        if count:
            self._crop_pages(columns)
        for state in self.states.values():
            state.crop(-count)

    def _crop_pages(self, columns: int) -> None:
        cropped = [table.fork() for table in self.tables]  # so that a row which refuses leaves every row as it was
        try:
            for table, length in zip(cropped, self.real[:, :columns].sum(axis=1).tolist(), strict=True):
                table.crop(length)
            cropped, self.tables, self.real = self.tables, cropped, self.real[:, :columns]
        finally:
            for table in cropped:
                table.release()

    def read(self, layer: int, tables: list[PageTable]) -> tuple[Tensor, Tensor]:
        """A layer's keys and values as float32 [batch, kv_heads, columns, dim], with zeros where none are held."""
        index, place = self.shape.places[layer]
        group = self.shape.groups[index]
        size = (len(tables), group.kv_heads, self.columns)
        keys, values = (torch.zeros(*size, dim, device=self.device) for dim in (group.key_dim, group.value_dim))
        for row, table in enumerate(tables):
            pages = table.pool.pages[index]
            for page, columns in enumerate(torch.from_numpy(np.flatnonzero(self.real[row])).split(PAGE)):
                packed = len(columns) == PAGE and table.lasting_form(page) == PACKED
                slot = table.slots.item(index, PACKED if packed else OPEN, page)
                if slot >= 0 and len(columns):
                    stored = (pages.packed if packed else pages.open)[slot, place]
                    for out, part in zip((keys, values), codec.read(pages.layout, stored, packed=packed), strict=True):
                        out[row][:, columns] = part[:, : len(columns)]
        return keys, values

    def __deepcopy__(self, memo: dict[int, Any]) -> "Rows":
        """The copy has a pool of its own, so that the two can be used from different threads."""
        twin = copy.copy(self)
        twin.states = {layer: RecurrentLayer() for layer in self.states}
        for layer, state in self.states.items():
            twin.states[layer].restore(snapshot(state))
        if not self.tables or self.device is None:
            twin.clear()
            return twin
        source, pool = self.tables[0].pool, CachePool(self.shape.groups, self.format, self.device)
        memo[id(source)] = pool
        memo.update({id(old): new for old, new in zip(source.arenas, pool.arenas, strict=True)})
        twin.tables = copy.deepcopy(self.tables, memo)
        moved: dict[tuple[int, int, int], int] = {}
        for table in twin.tables:
            for group, form, page in np.argwhere(table.slots >= 0).tolist():
                arena, old = pool.arenas[group][form], table.slots.item(group, form, page)
                if (slot := moved.get((group, form, old))) is None:
                    slot = moved[group, form, old] = pool.take(arena)
                    arena.slots[slot] = source.arenas[group][form].slots[old]
                else:
                    pool.share(arena, slot)
                table.slots[group, form, page] = slot
        return twin


class PagedLayer(CacheLayerMixin):
    """One layer's view of the rows. A layer with no pages of its own has the view of the one that it reads."""

    is_croppable = True
    supports_early_init = False

    def __init__(self, rows: Rows, index: int) -> None:
        self._rows, self._index = rows, index
        self.sliding_window = rows.shape.group_of(index).window
        self.is_sliding = self.sliding_window is not None

    @property
    def is_initialized(self) -> bool:  # type: ignore[override]
        return self._rows.columns > 0

    @property
    def keys(self) -> Tensor | None:  # type: ignore[override]
        """A dequantized copy, for inspection."""
        return self.read()[0]

    @property
    def values(self) -> Tensor | None:  # type: ignore[override]
        return self.read()[1]

    def read(self) -> tuple[Tensor, Tensor] | tuple[None, None]:
        rows = self._rows
        if not self.is_initialized:
            return None, None
        keys, values = rows.shape.from_pages(self._index, *rows.read(self._index, rows.tables))
        _, first = self.get_mask_sizes(0)
        return keys[:, :, first:], values[:, :, first:]

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        raise KvfoldError("a PagedCache takes its pages on demand, and cannot be initialized ahead")

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Returns only the new tokens. Our attention function writes them, and reads the rest from the pages."""
        if self._rows.handed is None:
            raise KvfoldError(
                "a PagedCache is read by kvfold's attention: pass the model through kvfold.optimize, with a kv format"
            )
        self._rows.handed.append((self._index, key_states, value_states))
        return key_states, value_states

    def get_seq_length(self) -> int:
        return self._rows.columns

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        first = 0 if self.sliding_window is None else max(0, self._rows.columns - self.sliding_window + 1)
        return self._rows.columns + query_length - first, first


class PagedCache(Cache):
    """A transformers cache that keeps keys and values in low-bit pages, for a model that `optimize` has been given.

    It counts columns as other caches do, but stores only the tokens that `attention_mask` marks as real.
    """

    def __init__(self, config: PreTrainedConfig, *, kv: str = "int8") -> None:
        self._hold(Rows(read_shape(config), kv))

    @classmethod
    def _of(cls, rows: Rows) -> "PagedCache":
        cache = cls.__new__(cls)
        cache._hold(rows)
        return cache

    def _hold(self, rows: Rows) -> None:
        owners = (rows.shape.lenders.get(index, index) for index in range(rows.shape.depth))
        super().__init__(layers=[rows.states.get(index) or PagedLayer(rows, index) for index in owners])
        self._rows = rows

    @property
    def kv(self) -> str:
        return self._rows.format.name

    @property
    def nbytes(self) -> int:
        """The size of the pages in use. Those that rows share count once."""
        return self._rows.tables[0].pool.used_bytes if self._rows.tables else 0

    @property
    def batch_size(self) -> int:
        return len(self._rows.tables) or -1

    @property
    def is_initialized(self) -> bool:
        return self._rows.columns > 0

    def __repr__(self) -> str:
        return f"PagedCache(kv={self.kv!r}, rows={len(self._rows.tables)}, length={self._rows.columns})"

    def __iter__(self) -> Iterator[tuple[Tensor | None, Tensor | None, Tensor | None]]:
        """Each layer's dequantized keys and values and its window, as a `DynamicCache` gives them."""
        for layer in self.layers:
            if not isinstance(layer, PagedLayer):
                yield None, None, None
                continue
            keys, values = layer.read()
            yield keys, values, None if layer.sliding_window is None else torch.tensor(layer.sliding_window)

    def __getstate__(self) -> dict[str, Any]:
        raise KvfoldError("a PagedCache cannot be pickled: to keep prefixes across runs, use kvfold.LLM's kv_dir")

    def __deepcopy__(self, memo: dict[int, Any]) -> "PagedCache":
        return self._of(copy.deepcopy(self._rows, memo))

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._rows.columns if layer_idx < len(self) else 0

    def reset(self) -> None:
        self._rows.clear()

    def activate_past_recording(self, **kwargs: Any) -> None:
        self._rows.exact_crop = EXACT_CROP_WHEN_RECORDING
        for state in self._rows.states.values():
            state.activate_past_recording(**kwargs)

    def crop(self, tokens_to_remove: int) -> None:
        """Given -n, drop the last n columns."""
        count, columns = operator.index(tokens_to_remove), self._rows.columns
        if count > 0:
            raise KvfoldError(f"crop takes -n, to drop the last n tokens, as in transformers, and not {count}")
        if columns:
            self._rows.crop(max(0, columns + count))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if repeats < 1:
            raise KvfoldError(f"repeats must be at least 1, not {repeats}")
        self.batch_select_indices(torch.arange(len(self._rows.tables)).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        if not self.is_initialized:
            return
        count = len(self._rows.tables)
        try:
            picks = torch.arange(count)[torch.as_tensor(indices, device="cpu")]
        except IndexError as error:
            raise KvfoldError(f"cannot select those rows from a cache of {count}: {error}") from error
        self._rows.select(picks.reshape(-1).tolist())
