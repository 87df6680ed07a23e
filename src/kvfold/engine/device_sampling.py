"""Choosing tokens from logits that are on a GPU. Only token ids and log-probabilities come back to the host."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvfold.engine.results import TokenLogprob
from kvfold.engine.sampling import COLUMNS, NO_TOKEN, Draw


class DeviceSampler:
    """The race of `sampling.py`, for a whole batch at once. A GPU sorts quickly, so the filters are thresholds."""

    def __init__(self, vocab: int) -> None:
        self._vocab = vocab

    def draw(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        rows = [draw.row for draw in draws]
        if rows == list(range(len(rows))):  # uploading an index would wait for the forward pass to end
            scores = logits[: len(rows), : self._vocab].clone()
        else:
            scores = logits[rows, : self._vocab]
        for row, draw in enumerate(draws):
            if draw.sampling.penalized or draw.sampling.options.logit_bias or draw.allowed is not None:
                self._adjust(scores[row], draw)
        peaks, tokens = scores.max(dim=1)
        if rows := [row for row, draw in enumerate(draws) if not draw.sampling.greedy]:
            tokens[rows] = self._race(scores[rows] - peaks[rows, None], [draws[row] for row in rows])
        chosen: list[int] = tokens.where(peaks.isfinite(), NO_TOKEN).tolist()
        return chosen

    def score(self, logits: Tensor, first_row: int, tokens: Sequence[int], top: int) -> list[TokenLogprob]:
        logprobs = logits[first_row : first_row + len(tokens)].log_softmax(dim=1)
        own = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None])[:, 0]
        values, ids = logprobs[:, : self._vocab].topk(top)
        return [
            TokenLogprob(token, logprob, dict(zip(others, theirs, strict=True)))
            for token, logprob, others, theirs in zip(tokens, own.tolist(), ids.tolist(), values.tolist(), strict=True)
        ]

    def _adjust(self, scores: Tensor, draw: Draw) -> None:
        sampling, device = draw.sampling, scores.device
        if sampling.penalized:
            ids, costs = (torch.tensor(array, device=device) for array in sampling.penalties())
            seen, penalty = scores[ids], sampling.options.repetition_penalty
            scores[ids] = torch.where(seen < 0, seen * penalty, seen / penalty) - costs
        if sampling.options.logit_bias:
            scores[torch.tensor(sampling.bias_ids, device=device)] += torch.tensor(sampling.bias, device=device)
        if draw.allowed is not None:
            scores.masked_fill_(torch.tensor(~draw.allowed[: self._vocab], device=device), -torch.inf)

    def _race(self, scores: Tensor, draws: Sequence[Draw]) -> Tensor:
        """[draws, vocab], each row's largest being 0 -> tokens [draws]."""
        samplings = [draw.sampling for draw in draws]
        settings = [(each.coldness, each.top_k, each.options.top_p, each.options.min_p) for each in samplings]
        coldness, top_k, top_p, floor = torch.tensor(settings, device=scores.device).split(1, dim=1)
        weights = (scores * coldness).exp()
        if any(each.top_k < self._vocab or each.options.top_p < 1 for each in samplings):
            ranked = weights.sort(dim=1, descending=True).values
            kth = ranked.gather(1, top_k.long() - 1)
            running = (ranked * (ranked >= kth)).cumsum(dim=1)
            last = (running[:, :-1] < top_p * running[:, -1:]).sum(dim=1, keepdim=True)
            floor = floor.maximum(kth).maximum(ranked.gather(1, last) * (top_p < 1))
        grid = torch.nn.functional.pad(weights * (weights >= floor), (0, -self._vocab % COLUMNS))
        grid = grid.unflatten(1, (-1, COLUMNS))
        numbers = np.array([draw.sampling.noise(draw.position, 0, COLUMNS + grid.shape[1]) for draw in draws])
        noise = torch.tensor(numbers, device=scores.device)
        columns = (grid.sum(dim=1) / noise[:, :COLUMNS]).argmax(dim=1)
        inside = grid[torch.arange(len(draws), device=scores.device), :, columns]
        tokens: Tensor = (inside / noise[:, COLUMNS:]).argmax(dim=1) * COLUMNS + columns
        return tokens
