"""Where a prompt's images lie among its tokens, and what follows from that for positions and for steps."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvfold.images import Image
from kvfold.models.compute.recorder import Sight
from kvfold.models.compute.tower_spec import View


@dataclass(frozen=True, kw_only=True)
class ImageSpan:
    """The tokens of one view of an image."""

    start: int
    rows: int
    columns: int
    image: Image
    view: View
    digest: bytes  # of the image, the view and the tower

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns


@dataclass(frozen=True)
class ImageSpans:
    spans: tuple[ImageSpan, ...]  # in order
    sight: Sight

    def within(self, start: int, end: int) -> Iterator[tuple[ImageSpan, range]]:
        """Each span that has tokens from `start` to `end`, with those."""
        return ((span, both) for span in self.spans if (both := range(max(start, span.start), min(end, span.end))))

    def stops(self, position: int) -> tuple[int, int]:
        """The nearest places at which a step can end, at or before `position` and at or after it."""
        inside = (span for span in self.spans if self.sight.both_ways and span.start < position < span.end)
        return next(((span.start, span.end) for span in inside), (position, position))

    def positions(self, start: int, end: int) -> NDArray[np.int64]:
        """RoPE's. Where it has axes, an image's tokens all have its first, and it takes up only its longer side."""
        tokens = np.arange(start, end)
        positions = tokens.copy()
        for span in self.spans if self.sight.axis_pairs else ():
            past = tokens - span.start
            positions -= np.where(
                tokens < span.end, past.clip(min=0), span.end - span.start - max(span.rows, span.columns)
            )
        return positions
