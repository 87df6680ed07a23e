"""Drafts from Gemma 4's assistant. It reads the real model's pages, so it needs no cache and no prefill of its own."""

from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from kvfold.cache.table import plan_pages
from kvfold.engine.drafting.drafter import Workspace
from kvfold.engine.drafting.head import HeadDrafter, Row, kept_rows
from kvfold.engine.request import Request, Work
from kvfold.engine.sampling import Floats
from kvfold.kernels.batch import AnyBatch
from kvfold.models.compute.head_decoder import HeadDecoder


class AssistantDrafter(HeadDrafter):
    """Every guess of a draft is made at the position of the request's last token, and sees the tokens before that."""

    def start(self, workspace: Workspace) -> None:
        super().start(workspace)
        self._latest: WeakKeyDictionary[Request, Row] = WeakKeyDictionary()

    def observe(self, step: Sequence[Work]) -> None:
        super().observe(step)
        states = self.workspace.decoder.sampled_states()
        for request, rows in kept_rows(step):
            if rows[-1] in states and request.backlog == 1:
                self._latest[request] = Row(request.tokens[-1], len(request.tokens) - 1, states[rows[-1]])

    def _first_rows(self, request: Request, decoder: HeadDecoder) -> list[Row]:
        row = self._latest.get(request)
        return [row] if row is not None and row.position == len(request.tokens) - 1 else []

    def _next_row(self, request: Request, draft: list[int], state: Floats) -> Row:
        return Row(draft[-1], len(request.tokens) - 1, state)

    def _batches(self, pieces: dict[Request, list[Row]]) -> Sequence[AnyBatch]:
        """A table's last token has its slot, but has not been computed."""
        batches = plan_pages([request.cache.table for request in pieces], [1] * len(pieces))
        return [replace(each, lengths=each.lengths - 1, slots=each.slots[:0], seals=each.seals[:0]) for each in batches]
