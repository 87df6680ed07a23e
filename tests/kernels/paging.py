"""Paged sequences for the attention tests: shuffled slots, and NaN wherever nothing was written."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch

from kvfold.formats import pages as codec
from kvfold.formats.catalog import KV_FORMATS, PAGE
from kvfold.formats.layout import PageLayout
from kvfold.kernels.batch import Batch, Pages
from kvfold.kernels.instructions import Append, Attend, Seal
from tests.kernels import oracle, page_oracle
from tests.kernels.rig import assert_close, attention_error

LAYERS, LAYER = 3, 1
POISON = 0xFF  # as f16, and as either FP8 type, these bytes are NaN


@dataclass(frozen=True)
class Shape:
    kv: str
    kv_heads: int = 2
    group: int = 2
    key_dim: int = 32
    value_dim: int = 32
    latent: bool = False

    @property
    def layout(self):
        return PageLayout(KV_FORMATS[self.kv], self.key_dim, self.value_dim, self.latent)

    @property
    def span(self):
        """In tokens."""
        return self.layout.format.span * PAGE

    @property
    def heads(self):
        return self.kv_heads * self.group

    @property
    def query_dim(self):
        """Latent queries follow the others in one tensor."""
        return self.key_dim + self.latent * self.value_dim

    def tokens(self, length):
        """Keys and values whose channels and tokens differ in scale and centre, so that mixing either up shows."""
        keys = torch.randn(length, self.kv_heads, self.key_dim) * (0.5 + torch.rand(self.key_dim))
        values = torch.randn(length, self.kv_heads, self.value_dim) * (0.5 + torch.rand(length, 1, 1))
        return keys + 0.5 * torch.randn(self.key_dim), values + 0.3 * torch.randn(length, 1, 1)

    def queries(self, count):
        return torch.randn(count, self.heads, self.query_dim)

    def joined(self, keys, values):
        """The keys and values of the plain attention that this shape's attention equals."""
        return torch.cat((keys, values), dim=-1) if self.latent else keys, values

    def packs(self, page):
        return self.layout.format.packs and not (page == 0 and self.layout.format.keeps_first_page)


def indices(values):
    return np.array(values, dtype=np.int32)


def poisoned_pages(rig, shape, slots):
    """A strided rig lays each head's pages next to each other, and a dense one each slot's."""

    def storage(count, size):
        if rig.strided:
            return rig.constant(torch.full((LAYERS, shape.kv_heads, count, size), POISON).byte()).permute(2, 0, 1, 3)
        return rig.constant(torch.full((count, LAYERS, shape.kv_heads, size), POISON, dtype=torch.uint8))

    layout = shape.layout
    return Pages(layout, storage(slots, layout.open_bytes), storage(slots * layout.format.packs, layout.packed_bytes))


def writes(pages, slots=(), seals=()):
    """A batch that only appends and seals."""
    empty = np.zeros((0, 0), np.int32)
    return Batch(pages, indices([0]), indices([]), empty, empty, indices(slots), indices(seals).reshape(-1, 2))


def shuffled_table(sequences, width):
    return (torch.randperm(sequences * width) + 1).view(sequences, width).int().numpy()


def attend(rig, shape, queries, **options):
    """The instruction for `queries` [rows, heads, query_dim], with new output buffers."""
    options = {name: rig.constant(x) if torch.is_tensor(x) else x for name, x in options.items()}
    defaults = {
        "queries": rig.input(queries[..., : shape.key_dim]),
        "latent_queries": rig.input(queries[..., shape.key_dim :]) if shape.latent else None,
        "out": rig.output(len(queries), shape.heads, shape.value_dim),
        "lse": rig.output(len(queries), shape.heads),
        "scale": shape.query_dim**-0.5,
        "layer": LAYER,
    }
    return Attend(**defaults | options)


class Step:
    """Sequences whose last `counts` tokens are about to attend. The codec writes their pages; the oracle reads them.

    As in the engine, a full page is packed, and keeps its f16 form only if its span holds one of those tokens.
    """

    def __init__(self, rig, shape, sequences, counts, *, keep_open=False):
        self.rig, self.shape, self.counts, self._numbers = rig, shape, counts, []
        lengths = [len(keys) for keys, _ in sequences]
        width = max(lengths) // PAGE + 1
        pages = poisoned_pages(rig, shape, len(sequences) * width + 1)
        open_table, packed_table = (shuffled_table(len(sequences), width) for _ in range(2))
        for s, (keys, values) in enumerate(sequences):
            open_pages = self._open_pages(keys, values, width)
            is_packed = torch.tensor([shape.packs(p) and p < lengths[s] // PAGE for p in range(width)])
            first_open = (lengths[s] - counts[s]) // shape.span * shape.span // PAGE
            is_open = ~is_packed | keep_open | (torch.arange(width) >= first_open)
            is_open &= torch.arange(width) * PAGE < lengths[s]
            pages.open[open_table[s][is_open.numpy()], LAYER] = rig.constant(open_pages[is_open])
            own = page_oracle.read(shape, open_pages, packed=False)
            others = [x.clone() for x in own]
            if is_packed.any():
                packed = codec.seal(shape.layout, open_pages[is_packed])
                pages.packed[packed_table[s][is_packed.numpy()], LAYER] = rig.constant(packed)
                others[0][is_packed], others[1][is_packed] = page_oracle.read(shape, packed, packed=True)
            open_table[s][~is_open.numpy()] = packed_table[s][~is_packed.numpy()] = -1
            by_token = [x.transpose(1, 2).flatten(0, 1)[: lengths[s]] for x in (*others, *own)]
            self._numbers.append((shape.joined(*by_token[:2]), shape.joined(*by_token[2:])))
        starts, nothing = indices([0, *accumulate(counts)]), writes(pages)
        self.batch = Batch(pages, starts, indices(lengths), open_table, packed_table, nothing.slots, nothing.seals)

    @classmethod
    def random(cls, rig, shape, *sizes, **options):
        """Each size is a sequence's (length, count)."""
        return cls(rig, shape, [shape.tokens(length) for length, _ in sizes], [count for _, count in sizes], **options)

    def actual(self, queries, **options):
        op = attend(self.rig, self.shape, queries, **options)
        self.rig.run([op], len(queries), self.batch)
        return op.out.cpu(), None if op.lse is None else op.lse.cpu()

    def expected(self, queries, scale=None, mask=None, **options):
        """Attention over the numbers that the pages stand for, which leaves quantization error out."""
        masks = [None] * len(self.counts) if mask is None else mask.split(self.counts)
        scale = self.shape.query_dim**-0.5 if scale is None else scale
        results = [
            oracle.attention(rows, *others, scale, own=own, span=self.shape.span, mask=part, **options)
            for rows, part, (others, own) in zip(queries.split(self.counts), masks, self._numbers, strict=True)
        ]
        return tuple(torch.cat(parts) for parts in zip(*results, strict=True))

    def _open_pages(self, keys, values, count):
        layout, at = self.shape.layout, torch.arange(len(keys))
        pages = torch.full((count, self.shape.kv_heads, layout.open_bytes), POISON, dtype=torch.uint8)
        for view, new in zip(codec.open_views(layout, pages), codec.to_stored(layout, keys, values), strict=True):
            view[at // PAGE, :, at % PAGE] = new
        return pages


def check(step, queries=None, slack=1, **options):
    """Hold a step's output and log-sum-exp to the oracle's, and return them."""
    queries = step.shape.queries(sum(step.counts)) if queries is None else queries
    (out, lse), (expected, expected_lse) = step.actual(queries, **options), step.expected(queries, **options)
    tolerance = slack * attention_error(step.rig.backend, step.shape.kv)
    assert_close(out, expected, tolerance)
    rounding = 2**-11 if step.rig.backend.name == "triton" else 2e-6  # an f16 query moves all its scores alike
    torch.testing.assert_close(lse.double(), expected_lse, atol=tolerance, rtol=rounding)
    return out, lse


def generate(rig, shape, sequences, schedule, **options):
    """Append, seal and attend as the engine does. Returns each sequence's [tokens, heads, value_dim + 1]: out and lse.

    A sequence is (queries, keys, values), and `schedule` gives, for each step, every sequence's number of new tokens.
    """
    width = max(len(keys) for _, keys, _ in sequences) // PAGE + 1
    pages = poisoned_pages(rig, shape, len(sequences) * width + 1)
    open_table, packed_slots = (shuffled_table(len(sequences), width) for _ in range(2))
    packed_table = np.full_like(open_table, -1)
    lengths, results = np.zeros(len(sequences), np.int32), [[] for _ in sequences]
    for counts in schedule:
        spans = [slice(length, length + count) for length, count in zip(lengths.tolist(), counts, strict=True)]
        queries, keys, values = (
            torch.cat([x[span] for x, span in zip(parts, spans, strict=True)]) for parts in zip(*sequences, strict=True)
        )
        tokens = [(s, *divmod(at, PAGE)) for s, span in enumerate(spans) for at in range(span.start, span.stop)]
        full = [(s, page) for s, page, offset in tokens if offset == PAGE - 1 and shape.packs(page)]
        for at in full:
            packed_table[at] = packed_slots[at]
        lengths = lengths + indices(counts)
        slots = indices([open_table[s, page] * PAGE + offset for s, page, offset in tokens])
        seals = indices([(open_table[at], packed_table[at]) for at in full]).reshape(-1, 2)
        batch = Batch(pages, indices([0, *accumulate(counts)]), lengths, open_table, packed_table, slots, seals)
        op = attend(rig, shape, queries, **options)
        append = Append(keys=rig.input(keys), values=rig.input(values), layer=LAYER)
        rig.backend.run([append, Seal(layer=LAYER), op], len(queries), [batch])
        for result, rows in zip(results, torch.cat((op.out, op.lse[..., None]), -1).split(list(counts)), strict=True):
            result.append(rows.cpu())
        done = (packed_table >= 0) & (np.arange(width) * PAGE < (lengths // shape.span * shape.span)[:, None])
        pages.open[open_table[done & (open_table >= 0)]] = POISON
        open_table[done] = -1
    return [torch.cat(result) for result in results]


def chunks(length, size):
    """The schedule of one sequence in equal chunks."""
    return [[min(size, length - start)] for start in range(0, length, size)]
