"""How far formats move a model from a reference. They run side by side, so only a few rows of logits exist at once."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.resources import files
from itertools import chain, islice
from math import exp
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from kvfold.engine.core import Engine
from kvfold.engine.request import Event
from kvfold.engine.results import Chunk
from kvfold.errors import KvfoldError
from kvfold.measure.costs import token_bytes
from kvfold.measure.engines import open_engine
from kvfold.measure.passkey import ANSWER_TOKENS, DEPTHS, Passkey
from kvfold.models import Model, Progress, Tokenizer

MIN_TOKENS = 128  # with fewer, the scored half would read no sealed page, and every cache format would look exact
_ROWS = 32  # of logits, compared at a time


@dataclass(frozen=True)
class Accuracy:
    """One pair of formats, over the second half of the text."""

    weights: str
    kv: str
    kl: float  # KL(reference || this) in nats, the mean over positions
    top1: float  # the share of positions whose likeliest token is the reference's
    perplexity: float
    passkeys: dict[int, float]  # the share that was found at each depth
    weight_bytes: int
    bytes_per_token: float


@dataclass(frozen=True)
class Exam:
    """What every format is put through."""

    reference: Model
    tokenizer: Tokenizer | None
    token_ids: list[int]
    passkeys: Sequence[Passkey]


@dataclass
class _Sums:
    kl: float = 0.0
    agreed: int = 0
    surprise: float = 0.0

    def add(self, exact: Tensor, logprobs: Tensor, targets: Tensor) -> None:
        """Log-probabilities [rows, vocab], and the tokens that came next: one fewer at the text's end."""
        self.kl += float((exact.exp() * (exact - logprobs)).sum(-1).double().sum())
        self.agreed += int((exact.argmax(-1) == logprobs.argmax(-1)).sum())
        self.surprise -= float(logprobs[torch.arange(len(targets)), targets].double().sum())


def sample_text() -> str:
    """Just over 2,048 tokens of invented history, science, talk and code. A language model wrote it."""
    return files(__package__).joinpath("sample.txt").read_text("utf-8")


def sample_ids(reference: Model, tokenizer: Tokenizer | None, count: int, progress: Progress) -> list[int]:
    """The sample text. Where it runs out, or there is no tokenizer to read it, the model writes the rest."""
    ids = [0] if tokenizer is None else tokenizer.encode(sample_text())[:count]
    if len(ids) < count:
        options = {"max_tokens": count - len(ids), "temperature": 1.0, "top_k": 0, "top_p": 1.0, "seed": 0}
        with open_engine(reference, tokenizer, "f16", tokens=count) as engine:
            for chunk in _generate(engine, list(ids), options | {"ignore_eos": True}):
                ids += chunk.token_ids
                progress("write a text", len(ids), count)
    return ids


def evaluate(exam: Exam, model: Model, caches: Sequence[str], progress: Progress) -> list[Accuracy]:
    """A row for each cache format under these weights."""
    if model.spec.vocab != exam.reference.spec.vocab:
        sizes = f"{exam.reference.spec.vocab:,} tokens, and the model's has {model.spec.vocab:,}"
        raise KvfoldError(f"the reference's vocabulary has {sizes}")
    if not caches:
        return []
    tokens = len(exam.token_ids)
    scored = tokens - tokens // 2
    with ExitStack() as stack:
        exact = stack.enter_context(open_engine(exam.reference, exam.tokenizer, "f16", tokens=tokens))
        engines = [
            exact
            if model is exam.reference and kv == "f16"
            else stack.enter_context(open_engine(model, exam.tokenizer, kv, tokens=tokens))
            for kv in caches
        ]
        return [
            Accuracy(
                weights=model.weights,
                kv=kv,
                kl=max(0.0, sums.kl / scored),  # rounding can take a KL of next to nothing below zero
                top1=sums.agreed / scored,
                perplexity=exp(min(sums.surprise / (scored - 1), 700)),
                passkeys=_retrieve(engine, exam.passkeys, progress),
                weight_bytes=model.weight_bytes,
                bytes_per_token=token_bytes(model.spec, kv),
            )
            for kv, engine, sums in zip(
                caches, engines, _compare(exact, engines, exam.token_ids, progress), strict=True
            )
        ]


def _compare(exact: Engine, engines: list[Engine], ids: list[int], progress: Progress) -> list[_Sums]:
    start, stage = len(ids) // 2, f"score {engines[0].model.weights} weights"
    rows = {
        engine: chain.from_iterable(engine.stream_logits(ids, start)) for engine in dict.fromkeys((exact, *engines))
    }

    def take(engine: Engine) -> Tensor:
        return torch.stack(list(islice(rows[engine], _ROWS))).log_softmax(-1)

    totals = [_Sums() for _ in engines]
    for position in range(start, len(ids), _ROWS):
        progress(stage, position - start, len(ids) - start)
        reference, targets = take(exact), torch.tensor(ids[position + 1 : position + 1 + _ROWS], dtype=torch.long)
        for engine, sums in zip(engines, totals, strict=True):
            sums.add(reference, reference if engine is exact else take(engine), targets)
    progress(stage, 1, 1)
    return totals


def _retrieve(engine: Engine, trials: Sequence[Passkey], progress: Progress) -> dict[int, float]:
    stage = f"passkeys, {engine.model.weights} weights, {engine.settings.kv.name} cache"
    # A model's own repetition penalty would push it away from the digits that it has just read.
    options = {"max_tokens": ANSWER_TOKENS, "temperature": 0, "repetition_penalty": 1.0}
    found: dict[int, list[bool]] = {depth: [] for depth in DEPTHS if trials}
    for index, trial in enumerate(trials):
        progress(stage, index, len(trials))
        found[trial.depth].append(trial.key in "".join(c.text for c in _generate(engine, trial.prompt, options)))
    progress(stage, 1, 1)
    return {depth: fmean(hits) for depth, hits in found.items()}


def _generate(engine: Engine, prompt: list[int], options: dict[str, Any]) -> Iterator[Chunk]:
    events: deque[Event] = deque()
    return engine.follow([engine.request(prompt, options, listener=events.append)], events)
