"""A stand-in for a model: every key channel of a token holds the token's id, which is 0 to 3 and so survives 4 bits."""

import torch

from kvfold.cache.group import CacheGroup
from kvfold.cache.pool import OPEN, PACKED, PagePool
from kvfold.cache.table import plan
from kvfold.formats import pages as codec
from kvfold.formats.catalog import PAGE, kv_format
from kvfold.kernels.instructions import Append, Seal
from kvfold.kernels.reference import paged

CPU = torch.device("cpu")
FULL = CacheGroup(layers=1, kv_heads=1, key_dim=16, value_dim=16)
WINDOWED = CacheGroup(layers=2, kv_heads=1, key_dim=16, value_dim=32, window=70)
LATENT = CacheGroup(layers=1, kv_heads=1, key_dim=16, value_dim=48, latent=True)


def new_pool(groups=(FULL,), kv="int8", **options):
    return PagePool(groups, kv_format(kv), CPU, **options)


def forward(tables, pieces):
    """Extend each table by a list of tokens, and write them as a step's kernels would."""
    for table, piece in zip(tables, pieces, strict=True):
        table.extend(len(piece))
    ids = torch.tensor([token for piece in pieces for token in piece], dtype=torch.float32)[:, None, None]
    for group, batch in zip(tables[0].groups, plan(tables, [len(piece) for piece in pieces]), strict=True):
        keys, values = ids.expand(-1, 1, group.key_dim), ids.expand(-1, 1, group.value_dim)
        paged.append(Append(keys=keys, values=values), len(ids), batch)
        paged.seal(Seal(), batch)


def assert_holds(table, tokens):
    """Every form of every page that the next token can see has the right tokens."""
    assert table.length == len(tokens)
    expected = torch.tensor(tokens + [-1] * (-len(tokens) % PAGE)).view(-1, PAGE)
    for index, group in enumerate(table.groups):
        visible = slice(group.first_visible_page(table.length), len(expected))
        slots = torch.tensor(table.slots[index, :, visible]).long()
        assert (slots.amax(dim=0) >= 0).all(), "a visible page is missing"
        for form in (OPEN, PACKED):
            if (present := slots[form] >= 0).any():
                stored = table.arenas[index][form].slots[slots[form][present], 0, 0]
                keys, _ = codec.read(group.layout(table.pool.format), stored, packed=form == PACKED)
                wanted = expected[visible][present]
                assert (keys[..., 0].round() == wanted)[wanted >= 0].all()
