"""A sequence's live recurrent state, and the batches that scans read."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
from torch import Tensor

from kvfold.cache.arena import Arena
from kvfold.cache.pool import LIVE, SNAPSHOT, CachePool, Demand
from kvfold.kernels.batch import StateBatch


class LiveState:
    """One live slot in each of `group_ids`, from the sequence's first token until its `release`.

    A state cannot be cropped, so it stops short of guesses. The slot holds their inputs, and the next step scans again
    those that turned out right.
    """

    def __init__(self, pool: CachePool, group_ids: Sequence[int]) -> None:
        self.pool, self.group_ids = pool, group_ids
        self.live = [pool.arenas[index][LIVE] for index in group_ids]
        self.snapshots = [pool.arenas[index][SNAPSHOT] for index in group_ids]
        self.slots: list[int] = []  # [group]
        self.length = 0  # the tokens that are in the state for good, once the planned step has run
        self.saves: dict[int, list[int]] = {}  # length -> [group], the snapshot slot that is to get the state then

    def demand(self) -> Demand:
        """The slots that `start` would take."""
        return Demand(() if self.slots else self.live)

    def start(self, length: int = 0) -> None:
        """Take the slots. After `length` tokens the caller fills `contents`; before any, the state is zero."""
        self.slots, self.length = [self.pool.take(arena) for arena in self.live], length
        if not length:
            for state in self.contents():
                if state.is_cpu:  # PyTorch would wake its thread pool beside the kernels'
                    state.numpy().fill(0)
                else:
                    state.zero_()

    def contents(self) -> list[Tensor]:
        """For each group, a view of the state in the shape of a snapshot: uint8 [layers, bytes]."""
        places = zip(self.live, self.slots, self.snapshots, strict=True)
        return [arena.slots[slot, :, : snapshots.slots.shape[2]] for arena, slot, snapshots in places]

    def release(self) -> None:
        for arena, slot in self.references():
            self.pool.release(arena, slot)
        self.slots, self.length, self.saves = [], 0, {}

    def references(self) -> Iterator[tuple[Arena, int]]:
        yield from zip(self.live, self.slots, strict=False)
        for slots in self.saves.values():
            yield from zip(self.snapshots, slots, strict=True)


def plan_scans(
    states: Sequence[LiveState], lengths: Sequence[int], counts: Sequence[int], certain: Sequence[int]
) -> list[StateBatch]:
    """One batch for each group of the states, which move on to where the step will leave them. See `table.plan`."""
    slots, replays, commits, saves = [], [], [], []
    for sequence, (state, length, count) in enumerate(zip(states, lengths, counts, strict=True)):
        start, end = state.length, max(state.length, min(length, certain[sequence]))
        slots.append(state.slots)
        replays.append(length - count - start)
        commits.append(end - start)
        saves += [(sequence, at - start, *state.saves[at]) for at in sorted(state.saves) if start < at <= end]
        state.length = end
    pool, group_ids = states[0].pool, states[0].group_ids
    starts, replayed, committed = (np.array(each, np.int32) for each in ([0, *accumulate(counts)], replays, commits))
    live, saved = np.array(slots, np.int32), np.array(saves, np.int32).reshape(-1, 2 + len(group_ids))
    return [
        StateBatch(
            pool.states[index], starts, live[:, group].copy(), replayed, committed, saved.take([0, 1, 2 + group], 1)
        )
        for group, index in enumerate(group_ids)
    ]
