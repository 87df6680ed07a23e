"""Resume points: the page boundaries at which a later prompt should be able to pick up a sequence.

Full attention can pick up at any page. A recurrent layer needs a snapshot there, and a windowed one the pages in its
window, which cost too much to keep everywhere. A point is a count of pages.
"""

from dataclasses import dataclass, field


def snapshot_points(end: int) -> set[int]:
    """Points that thin out back from `end`: for each power of two, its last odd multiple.

    There are at most log2(end) + 1. From d pages before the end, one lies at most 2d pages further back. As the end
    moves on, a point that has left this set never returns, so none is wanted after the sequence has passed it.
    """
    return {((end >> level) - 1 | 1) << level for level in range(end.bit_length())}


@dataclass
class ResumePoints:
    """One sequence's. Its prompt has points of its own, as a chat's next turn often drops or rewrites the reply."""

    prompt: int  # the point at the end of the prompt
    branches: set[int] = field(default_factory=set)  # where other prompts are seen to leave the sequence

    def up_to(self, end: int) -> list[int]:
        """The points while the sequence has `end` pages. The likeliest to be used comes last."""
        points = {
            point
            for point in (*snapshot_points(self.prompt), *snapshot_points(end), *self.branches)
            if 0 < point <= end
        }
        return sorted(points, key=lambda point: (point in self.branches, point == self.prompt, point))

    def is_likely(self, point: int, end: int) -> bool:
        return point in (self.prompt, end) or point in self.branches
