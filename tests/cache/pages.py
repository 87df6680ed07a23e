"""A stand-in for a model: every key channel of a token holds the token's id, which is 0 to 3 and so survives 4 bits.

A recurrent state holds a running hash of the ids.
"""

from functools import reduce

import torch

from kvfold.cache.group import PageGroup, StateGroup
from kvfold.cache.pool import OPEN, PACKED, CachePool
from kvfold.cache.table import plan
from kvfold.formats import pages as codec
from kvfold.formats.catalog import PAGE, kv_format
from kvfold.kernels.batch import StateBatch
from kvfold.kernels.instructions import Append, Seal
from kvfold.kernels.reference import paged

CPU = torch.device("cpu")
FULL = PageGroup(layers=1, kv_heads=1, key_dim=16, value_dim=16)
WINDOWED = PageGroup(layers=2, kv_heads=1, key_dim=16, value_dim=32, window=70)
LATENT = PageGroup(layers=1, kv_heads=1, key_dim=16, value_dim=48, latent=True)
STATE = StateGroup(layers=2, state=1024, input=1)
SMALL_STATE = StateGroup(layers=3, state=5, input=2)


def new_pool(groups=(FULL,), kv="int8", **options):
    return CachePool(groups, kv_format(kv), CPU, **options)


def forward(tables, pieces, certain=None):
    """Extend each table by a list of tokens, and write them as a step's kernels would."""
    for table, piece in zip(tables, pieces, strict=True):
        table.extend(len(piece))
    compute(tables, pieces, certain)


def step(sequences, counts, guesses=(), accepted=0):
    """Compute each sequence's next tokens and then `guesses`, as the engine does. `accepted` of those join it."""
    pieces = [
        [*each.tokens[each.table.length :][:count], *guesses] for each, count in zip(sequences, counts, strict=True)
    ]
    for sequence, piece in zip(sequences, pieces, strict=True):
        sequence.table.extend(len(piece))
    for sequence in sequences:
        sequence.prepare()
    compute([each.table for each in sequences], pieces, [len(each.tokens) for each in sequences])
    for sequence in sequences:
        sequence.tokens += guesses[:accepted]
        sequence.commit(len(sequence.tokens))


def compute(tables, pieces, certain):
    ids = torch.tensor([token for piece in pieces for token in piece], dtype=torch.float32)[:, None, None]
    for group, batch in zip(tables[0].pool.groups, plan(tables, list(map(len, pieces)), certain), strict=True):
        if isinstance(batch, StateBatch):
            scan(group, batch, pieces)
            continue
        keys, values = ids.expand(-1, 1, group.key_dim), ids.expand(-1, 1, group.value_dim)
        paged.append(Append(keys=keys, values=values), len(ids), batch)
        paged.seal(Seal(), batch)


def digest(tokens, state=0):
    return reduce(lambda state, token: (state * 31 + int(token) + 1) % 1_000_003, tokens, int(state))


def scan(group, batch, pieces):
    for sequence, piece in enumerate(pieces):
        live, commits = batch.states.live.numpy()[batch.slots[sequence]], batch.commits[sequence]
        state, held = live[:, : group.state], live[:, group.state :: group.input]
        tokens = [*held[0, : batch.replays[sequence]], *piece]
        for _, count, slot in batch.saves[batch.saves[:, 0] == sequence]:
            batch.states.snapshots.numpy()[slot] = digest(tokens[:count], state[-1, -1])
        state[:] = digest(tokens[:commits], state[-1, -1])
        held[:, : len(tokens) - commits] = tokens[commits:]


def assert_holds(table, tokens):
    """Every form of every page that the next token can see has the right tokens, and so has every state."""
    assert table.length == len(tokens)
    if table.state is not None and tokens:
        for index, slot in zip(table.state.group_ids, table.state.slots, strict=True):
            group, live = table.pool.groups[index], table.pool.states[index].live.numpy()[slot]
            assert (live[:, : group.state] == digest(tokens[: table.state.length])).all()
            held = tokens[table.state.length :]
            assert live[0, group.state :: group.input][: len(held)].tolist() == held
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
