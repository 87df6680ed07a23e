"""Append, seal and attention in PyTorch, a page at a time."""

import torch
from torch import Tensor

from kvfold.errors import KvfoldError
from kvfold.formats import pages as codec
from kvfold.formats.catalog import PAGE
from kvfold.kernels.batch import Batch
from kvfold.kernels.instructions import Append, Attend, Seal


def append(op: Append, rows: int, batch: Batch) -> None:
    layout = batch.pages.layout
    slots = torch.tensor(batch.slots[:rows], dtype=torch.long, device=op.keys.device)
    kept = slots >= 0
    stored = codec.to_stored(layout, op.keys[:rows][kept], op.values[:rows][kept])
    for view, new in zip(codec.open_views(layout, batch.pages.open[:, op.layer]), stored, strict=True):
        view[slots[kept] // PAGE, :, slots[kept] % PAGE] = new


def seal(op: Seal, batch: Batch) -> None:
    pages = batch.pages
    for source, target in batch.seals.tolist():
        pages.packed[target, op.layer] = codec.seal(pages.layout, pages.open[source, op.layer])


def attend(op: Attend, batch: Batch) -> None:
    for sequence, length in enumerate(batch.lengths.tolist()):
        row, end = batch.starts[sequence : sequence + 2].tolist()
        while row < end:  # queries in one page agree on the form of every page
            position = length - (end - row)
            count = min(end - row, PAGE - position % PAGE)
            _attend_block(op, batch, sequence, slice(row, row + count), position)
            row += count


def _attend_block(op: Attend, batch: Batch, sequence: int, rows: slice, first: int) -> None:
    out, device = op.out[rows].zero_(), op.out.device
    count, heads, _ = out.shape
    lse = torch.full((count, heads), -torch.inf, device=device)
    if op.sinks is not None:
        lse[:] = op.sinks
    length = int(batch.lengths[sequence])
    reach = op.window or length + count + abs(first)
    stop = min(length, first + count + (0 if op.causal and op.ahead is None else reach - 1))
    for start in range(max(0, first - reach + 1) // PAGE * PAGE, stop, PAGE):
        own = op.causal and start // PAGE >= batch.pages.layout.format.span_start(first // PAGE)
        size = min(PAGE, stop - start)
        keys, values = (x[:, :size] for x in _read(op, batch, sequence, start // PAGE, own))
        scores = _dot(op.queries[rows], keys)
        if op.latent_queries is not None:
            scores += _dot(op.latent_queries[rows], values)
        distance = torch.arange(size, device=device) + start - first - torch.arange(count, device=device)[:, None, None]
        scores = _adjust(op, scores, distance, None if op.mask is None else op.mask[rows, :, start : start + size])
        if op.causal:
            scores = scores.masked_fill(distance > (0 if op.ahead is None else op.ahead[rows, None, None]), -torch.inf)
        merged = torch.logaddexp(lse, scores.logsumexp(dim=-1))
        base = merged.nan_to_num(neginf=0.0)[..., None]
        weights = (scores - base).exp().unflatten(1, (len(values), -1))
        out[:] = out * (lse[..., None] - base).exp() + torch.einsum("qkgt,ktd->qkgd", weights, values).flatten(1, 2)
        lse = merged
    if op.lse is not None:
        op.lse[rows] = lse


def _read(op: Attend, batch: Batch, sequence: int, page: int, own: bool) -> tuple[Tensor, Tensor]:
    pages = batch.pages
    open_slot, packed_slot = int(batch.open_table[sequence, page]), int(batch.packed_table[sequence, page])
    if open_slot >= 0 and (own or packed_slot < 0):
        return codec.read(pages.layout, pages.open[open_slot, op.layer], packed=False)
    if packed_slot < 0:
        raise KvfoldError(f"sequence {sequence} attends to its page {page}, which is in neither page table")
    return codec.read(pages.layout, pages.packed[packed_slot, op.layer], packed=True)


def _dot(queries: Tensor, keys: Tensor) -> Tensor:
    """[queries, heads, dim] . [kv_heads, tokens, dim] -> [queries, heads, tokens]."""
    return torch.einsum("qkgd,ktd->qkgt", queries.unflatten(1, (len(keys), -1)), keys).flatten(1, 2)


def _adjust(op: Attend, scores: Tensor, distance: Tensor, mask: Tensor | None) -> Tensor:
    """Raw dot products -> scores. `distance` is key position - query position, [queries, 1, tokens]."""
    scores = scores * op.scale
    if op.softcap is not None:
        scores = op.softcap * torch.tanh(scores / op.softcap)
    if op.slopes is not None:
        scores = scores + op.slopes[:, None] * distance
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    if op.window is not None:
        scores = scores.masked_fill(distance.abs() >= op.window, -torch.inf)
    return scores
