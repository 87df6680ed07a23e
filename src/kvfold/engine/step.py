"""One step: the forward pass over scheduled work, and the tokens that come of it."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from torch import Tensor

from kvfold.cache.table import plan
from kvfold.engine.image_spans import ImageSpan
from kvfold.engine.request import Counts, Request, Work
from kvfold.engine.sampling import NO_TOKEN, Draw, Sampler
from kvfold.errors import KvfoldError
from kvfold.models import Decoder
from kvfold.models.compute.decoder import Floats, ImageRows

SCORED_ROWS = 64  # a prompt's logits are made this many rows at a time, never as context x vocabulary
_NO_TOKEN = "no token can come next: logit_bias or the grammar rules out all of them, or the model's output is NaN"


ImageReader = Callable[[Request, ImageSpan], Floats]


class Stepper:
    def __init__(self, decoder: Decoder, sampler: Sampler, counts: Counts, image_rows: ImageReader) -> None:
        self._image_rows = image_rows
        self._decoder, self._sampler, self._counts = decoder, sampler, counts
        self.updating: Request | None = None  # an interruption may have left this request half changed
        self.at_fault: Request | None = None  # an error now is this request's alone

    def run(self, step: Sequence[Work]) -> None:
        """Compute the work, and give each of its requests the new tokens, or an error.

        Afterwards each table holds only real tokens, and its full pages are named.
        """
        tokens: list[int] = []
        positions: list[int] = []
        for work in step:
            end = work.request.cache.table.length
            start = end - work.count - len(work.draft)
            tokens += work.request.tokens[start : start + work.count]
            tokens += work.draft
            positions += range(start, end)
            work.request.cache.prepare()
        tables = [work.request.cache.table for work in step]
        counts, certain = [work.count + len(work.draft) for work in step], [len(work.request.tokens) for work in step]
        batches, seeing = plan(tables, counts, certain), [work.request.images for work in step if work.request.images]
        if not seeing:
            self._decoder.forward(tokens, positions, batches)
        elif images := list(self._images(step)):
            self._decoder.forward_images(tokens, _turned(step), batches, images, seeing[0].sight)
        else:
            self._decoder.forward(tokens, _turned(step), batches)

        row = 0
        rows: list[int] = []
        ready: list[tuple[Work, int]] = []  # work that has caught up with its request, and its first row of logits
        for work in step:
            request = work.request
            if request.scoring.positions:
                self._score(request, row - positions[row], positions[row] + work.count)
            row += work.count + len(work.draft)
            if request.backlog > 0:
                continue
            if len(request.tokens) >= request.max_length:
                request.reply.finish_reason = "length"
            else:
                ready.append((work, len(rows)))
                rows += range(row - 1 - len(work.draft), row)
        if ready:
            self._extend_replies(self._decoder.logits(rows), ready)

        for work, length in zip(step, certain, strict=True):
            work.request.cache.commit(length + work.accepted)

    def _images(self, step: Sequence[Work]) -> Iterator[ImageRows]:
        row = 0
        for work in step:
            tokens, images = work.positions, work.request.images
            for span, own in images.within(tokens.start, tokens.stop) if images else ():
                inside = np.arange(own.start, own.stop) - span.start
                places = np.stack([*np.divmod(inside, span.columns), span.end - span.start - 1 - inside])
                self.at_fault = work.request
                embeddings, self.at_fault = self._image_rows(work.request, span), None
                yield ImageRows(row + own.start - tokens.start, embeddings[inside], places)
            row += len(tokens)

    def _score(self, request: Request, origin: int, end: int) -> None:
        """Use the wanted logits of a prompt's positions before `end`. Position p is row `origin + p` of this step."""
        scoring, reply = request.scoring, request.reply
        while positions := range(scoring.positions.start, min(scoring.positions.stop, end))[:SCORED_ROWS]:
            readout = self._decoder.hidden_states if scoring.hidden else self._decoder.logits
            logits = readout([origin + position for position in positions])
            self.updating = request
            if scoring.reader is not None:
                scoring.reader(logits)
            elif reply.prompt_logprobs is not None:
                following = request.tokens[positions.start + 1 : positions.stop + 1]
                top = request.sampling.options.prompt_logprobs or 0
                reply.prompt_logprobs += self._sampler.score(logits, 0, following, top)
            scoring.positions = scoring.positions[len(positions) :]
            self.updating = None

    def _extend_replies(self, logits: Tensor, ready: list[tuple[Work, int]]) -> None:
        """Draw each request's next token, and go on through its draft for as long as the draws agree with it.

        A draft decides only how many draws one step can make, never their outcome.
        """
        depth = 0
        while ready:
            draws, agreeing = [], []
            for work, row in ready:
                request = work.request
                draws.append(Draw(row + depth, request.sampling, len(request.tokens)))
                try:
                    draws[-1].allowed = request.rules.allowed()
                except Exception as error:
                    request.error = error
            for (work, row), token in zip(ready, self._sampler.draw(logits, draws), strict=True):
                request = work.request
                if request.error is not None:
                    continue
                try:
                    self._add(request, token, logits, row + depth)
                except Exception as error:
                    request.error, self.updating = error, None
                    continue
                if depth < len(work.draft) and request.tokens[-1] == work.draft[depth]:
                    work.accepted += 1
                    if request.reply.finish_reason is None:
                        agreeing.append((work, row))
            ready, depth = agreeing, depth + 1

    def _add(self, request: Request, token: int, logits: Tensor, row: int) -> None:
        if token == NO_TOKEN:
            raise KvfoldError(_NO_TOKEN)
        self.updating = request
        token = request.rules.accept(token)
        top = request.sampling.options.logprobs
        logprob = None if top is None else self._sampler.score(logits, row, [token], top)[0]
        request.add(token, logprob)
        self.updating = None
        self._counts.generated_tokens += 1


def _turned(step: Sequence[Work]) -> list[int]:
    """The positions that RoPE turns by, which an image may make smaller than those in the cache."""
    positions: list[int] = []
    for work in step:
        own, images = work.positions, work.request.images
        positions += own if images is None else images.positions(own.start, own.stop).tolist()
    return positions
