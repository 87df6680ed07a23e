"""Ragged batches in shuffled pages, described in either form of page table."""

from itertools import accumulate

import pytest
import torch

from kvfold import ops
from tests.kernels import oracle

either_form = pytest.mark.parametrize("form", ["padded", "ragged"])
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
ROUNDING = {torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 6e-3}
PAGES = 24


def scattered(x):
    """The same numbers, with no axis contiguous."""
    return torch.stack((x, x), dim=-1)[..., 0]


class Batch:
    """Each size is a sequence's (length, new tokens)."""

    def __init__(self, *sizes):
        self.lengths, self.counts = ([size[axis] for size in sizes] for axis in (0, 1))
        free = iter(torch.randperm(PAGES).tolist())
        self.pages = [[next(free) for _ in range(0, length, 64)] for length in self.lengths]
        pairs = zip(self.pages, self.lengths, strict=True)
        self.slots = torch.tensor([pages[at // 64] * 64 + at % 64 for pages, length in pairs for at in range(length)])

    def table(self, form="padded"):
        starts = torch.tensor([0, *accumulate(self.counts)])
        if form == "padded":
            junk = [[*pages, *[-5, 10**6, 0][: 3 - len(pages)], 7] for pages in self.pages]
            return ops.PaddedTable(torch.tensor(junk), torch.tensor(self.lengths), query_starts=starts)
        indptr, last = [0, *accumulate(map(len, self.pages))], [(n - 1) % 64 + 1 if n else 0 for n in self.lengths]
        arrays = indptr, [page for pages in self.pages for page in pages], last
        return ops.RaggedTable(*(torch.tensor(x, dtype=torch.int32) for x in arrays), query_starts=starts)

    def attention(self, queries, keys, values, scale, mask=None, **options):
        """The oracle's output and log-sum-exp, for every sequence's keys and values one after another."""
        masks = [None] * len(self.counts) if mask is None else mask.expand(len(queries), -1, -1).split(self.counts)
        rows = zip(queries.split(self.counts), keys.split(self.lengths), values.split(self.lengths), masks, strict=True)
        results = [oracle.attention(q, k, v, scale, mask=part, **options) for q, k, v, part in rows]
        return tuple(torch.cat(parts) for parts in zip(*results, strict=True))

    def pool(self, kv="f16", value_dim=None):
        """A pool of 2 KV heads of size 20 that holds the batch, with its full pages sealed."""
        pool, tokens = ops.PagePool(PAGES, 2, 20, kv=kv, value_dim=value_dim), len(self.slots)
        pool.append(torch.randn(tokens, 2, 20), torch.randn(tokens, 2, value_dim or 20), self.slots)
        pool.seal(self.table())
        return pool


def mixed():
    """Decode, an empty row, a chunk on a cached prefix, a sequence that sits this step out, and a cold prompt."""
    return Batch((150, 1), (0, 0), (128, 70), (30, 0), (5, 5))
