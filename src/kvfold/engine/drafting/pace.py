"""What a token and a guess's row cost at the moment, from the times of steps that only extend replies.

A machine's speed drifts by more than a row costs. So a row is timed by the difference between neighbouring steps,
and never against an old one.
"""

from collections import deque
from statistics import median_low

_MEMORY = 0.97  # how much of the estimate of a row's cost outlives each row of difference
_RETIME_AFTER = 64  # steps in a row with as many guesses, which tell nothing about a row's cost


class Pace:
    """For steps of about `batch` requests."""

    def __init__(self, batch: int) -> None:
        self.batch = batch
        self.gain = 1.0  # how many times faster tokens have been coming than they would without drafts
        self._extra, self._rows = 0.15, 1.0  # that many rows have taken as long as that many tokens
        self._plain: deque[float] = deque(maxlen=5)  # what the latest steps would have taken without drafts
        self._last: tuple[int, float] | None = None
        self._alike = 0

    @property
    def needs_plain_step(self) -> bool:
        return self._last is None or (self._alike >= _RETIME_AFTER and self._last[0] > 0)

    @property
    def row_cost(self) -> float:
        """As a share of what a token costs without drafts."""
        return min(max(self._extra / self._rows, 0.01), 1.5)

    def in_tokens(self, seconds: float) -> float:
        return seconds / median_low(self._plain) * self.batch if self._plain else 0.0

    def interrupt(self) -> None:
        """A prompt has come between the steps, so the depth may have changed."""
        self._last = None
        self._plain.clear()

    def observe(self, drafted: int, accepted: int, drafting: float, running: float) -> None:
        last_drafted, last_running = self._last or (drafted, running)
        if rows := drafted - last_drafted:
            each = self.in_tokens(running - last_running) / rows
            kept = _MEMORY ** abs(rows)
            self._extra = kept * self._extra + abs(rows) * min(max(each, -1), 1.5)
            self._rows = kept * self._rows + abs(rows)
        self._last, self._alike = (drafted, running), 0 if rows else self._alike + 1
        self._plain.append(running / (1 + self.row_cost * drafted / self.batch))
        self.gain += ((self.batch + accepted) / self.in_tokens(drafting + running) - self.gain) * 0.05
