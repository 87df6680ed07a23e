"""Random histories of sequences that share a small pool: the books balance, and nobody's tokens are overwritten."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from kvfold.cache.pool import OPEN, Demand
from kvfold.cache.prefix import CachedSequence
from kvfold.cache.table import PageTable
from kvfold.errors import KvfoldError
from kvfold.formats.catalog import PAGE, kv_format
from tests.cache.pages import FULL, LATENT, WINDOWED, assert_holds, forward, new_pool

counts = st.sampled_from([1, 2, 31, 63, 64, 65, 128, 150])
picks = st.integers(0, 5)
has_sequences = precondition(lambda machine: machine.sequences)


def text(style, start, count):
    """Few styles, so that prefixes often agree. No two pages of one style are alike."""
    return [(position % (3 + position // PAGE) + style) % 4 for position in range(start, start + count)]


class Machine(RuleBasedStateMachine):
    def __init__(self, groups, kv):
        super().__init__()
        self.pool = new_pool(groups, kv, limit=9 * sum(group.slot_bytes(kv_format(kv))[OPEN] for group in groups))
        self.sequences = []

    def pick(self, index):
        return self.sequences[index % len(self.sequences)]

    @rule(style=st.integers(0, 1), pages=st.integers(0, 4), salt=st.sampled_from(["", "", "tenant", None]))
    def start(self, style, pages, salt):
        found = CachedSequence(PageTable(self.pool), text(style, 0, pages * PAGE), salt).match(pages)
        self.sequences.append(CachedSequence(PageTable(self.pool), text(style, 0, found * PAGE), salt))
        self.sequences[-1].restore(found)

    @has_sequences
    @rule(index=picks, style=st.integers(0, 1), count=counts, guesses=st.sampled_from([0, 0, 3, 70]))
    def step(self, index, style, count, guesses):
        sequence = self.pick(index)
        demand = sequence.table.demand(count + guesses)
        if self.pool.has_room(demand):
            before = sequence.table.held().total()
            new = text(style, len(sequence.tokens), count)
            sequence.tokens += new
            forward([sequence.table], [new + [3] * guesses])
            assert sequence.table.held().total() - before <= demand.total()
            sequence.commit(len(sequence.tokens))

    @has_sequences
    @rule(index=picks, count=st.sampled_from([0, 1, 40, 64, 100]))
    def fork_and_crop(self, index, count):
        sequence = self.pick(index)
        if not self.pool.has_room(Demand(arenas[OPEN] for arenas in self.pool.arenas)):
            return
        twin = sequence.table.fork()
        try:
            twin.crop(max(0, twin.length - count))
        except KvfoldError:
            assert any(group.window for group in twin.groups)
        self.sequences.append(CachedSequence(twin, sequence.tokens[: twin.length], None))

    @has_sequences
    @rule(index=picks)
    def release(self, index):
        self.sequences.pop(index % len(self.sequences)).table.release()

    @rule()
    def reset(self):
        if len(self.sequences) > 2:
            self.sequences.clear()
            self.pool.reset()

    @invariant()
    def sound(self):
        self.pool.check(reference for sequence in self.sequences for reference in sequence.table.references())
        for sequence in self.sequences:
            assert_holds(sequence.table, sequence.tokens)

    def teardown(self):
        for sequence in self.sequences:
            sequence.table.release()
        assert self.pool.held_bytes == 0


@pytest.mark.parametrize(
    ("groups", "kv"),
    [((FULL,), "int8"), ((FULL, WINDOWED), "int4"), ((WINDOWED,), "f16"), ((LATENT, WINDOWED), "fp8_e4m3")],
)
def test_random_histories(groups, kv):
    run_state_machine_as_test(lambda: Machine(groups, kv), settings=settings(max_examples=25, stateful_step_count=35))
