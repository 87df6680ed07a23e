"""Drafts from a 4-bit copy of the model, which draws with the same random numbers as the real one will."""

from collections.abc import Iterable

from torch import Tensor

from kvfold.engine.drafting.drafter import MAX_DRAFT, Drafter, Drafts, Workspace, forward
from kvfold.engine.request import Request
from kvfold.engine.sampling import NO_TOKEN, Draw
from kvfold.engine.scheduler import max_running
from kvfold.errors import KvfoldError, Option
from kvfold.formats.weight_format import WEIGHT_FORMATS
from kvfold.models import Decoder, Model, requantize


class CopyDrafter(Drafter):
    """It reads the real model's pages, so it needs no cache and no prefill of its own.

    It writes its keys and values where the real model will overwrite them when it checks the draft. It reads
    the real model's recurrent state too, and leaves that as it is.
    """

    held_inputs = 2 * MAX_DRAFT  # it drafts on top of the last draft's

    def __init__(self, model: Model) -> None:
        self._copy = requantize(model, "int4")
        as_small = model.weights not in WEIGHT_FORMATS and self._copy.weight_bytes > 0.9 * model.weight_bytes
        if model.weights == "int4" or as_small:
            raise KvfoldError(
                Option("speculate", "self"), f" drafts with a 4-bit copy, and these weights are already {model.weights}"
            )

    def start(self, workspace: Workspace) -> None:
        super().start(workspace)
        self._decoder = Decoder(self._copy, max_running(workspace.decoder.max_rows))

    def buffers(self) -> Iterable[Tensor]:
        return self._copy.buffers()

    def propose(self, wanted: dict[Request, int], cost: float) -> Drafts:
        drafts: Drafts = {request: [] for request in wanted}
        active = list(wanted)
        while active:
            tables = [request.cache.table for request in active]
            forward(self._decoder, tables, [(drafts[each] or each.tokens)[-1:] for each in active], [0] * len(active))
            draws = [Draw(row, each.sampling, each.cache.table.length) for row, each in enumerate(active)]
            tokens = self.workspace.sampler.draw(self._decoder.logits(range(len(active))), draws)
            drawn, active = zip(active, tables, tokens, strict=True), []
            for request, table, token in drawn:
                if token == NO_TOKEN:
                    continue
                drafts[request].append(token)
                if len(drafts[request]) < wanted[request] and token not in request.rules.eos_ids and table.fits(1):
                    table.extend(1)
                    active.append(request)
        for request in wanted:
            request.cache.table.crop(len(request.tokens))
        return drafts
