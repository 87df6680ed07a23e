"""`Encoder`, the public face of models that embed texts or rerank them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Never, Self

import numpy as np
import torch

from kvfold.engine.encoding import EncoderEngine
from kvfold.engine.llm import Source
from kvfold.engine.options import whole_number
from kvfold.errors import KvfoldError, Option
from kvfold.kernels import get_backend
from kvfold.models import Progress, open_files
from kvfold.models.compute.decoder import Floats
from kvfold.models.files.encoder import plan_encoder


@dataclass(frozen=True)
class Ranked:
    index: int  # among the documents
    score: float  # from 0 to 1
    logit: float  # the model's own output, of which the score is the sigmoid


class Encoder:
    """An embedding model or a cross-encoder, which many threads may share. docs/retrieval.md has every option."""

    def __init__(
        self,
        model: Source,
        *,
        weights: str | None = None,
        device: str | torch.device = "auto",
        threads: int | None = None,
        revision: str | None = None,
        max_context: int | None = None,
        progress: Progress | None = None,
        **unknown: Never,
    ) -> None:
        if unknown:
            raise KvfoldError(f"Encoder has no option {next(iter(unknown))!r}")
        limit = None if max_context is None else whole_number("max_context", max_context, 1)
        backend, files = get_backend(device, threads), open_files(model, revision, progress)
        if (plan := plan_encoder(files)) is None:
            raise KvfoldError("this model generates text, and says nothing of how to embed it: use kvfold.LLM")
        engine = EncoderEngine(files, plan, backend, weights=weights, max_context=limit, progress=progress)
        self._engine: EncoderEngine | None = engine
        self.max_context, self.dimensions, self.weights = engine.max_context, engine.dimensions, engine.weights

    def embed(
        self,
        texts: str | Sequence[str],
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        truncate: bool = False,
    ) -> Floats:
        """float32 [texts, dimensions], or for a single text [dimensions]."""
        engine = self._open()
        listed, width = (
            _texts("texts", [texts] if isinstance(texts, str) else texts),
            engine.check_dimensions(dimensions),
        )
        passages = engine.read(listed, prompt_name=prompt_name, truncate=truncate)
        vectors = [engine.run(step, width, normalize) for step in engine.steps(passages)]
        joined: Floats = np.concatenate([np.empty((0, width), np.float32), *vectors])
        return joined.reshape(-1) if isinstance(texts, str) else joined

    def rerank(
        self, query: str, documents: Sequence[str], *, top_n: int | None = None, truncate: bool = False
    ) -> list[Ranked]:
        """The best first."""
        engine, count = self._open(), None if top_n is None else whole_number("top_n", top_n, 1)
        if not isinstance(query, str):
            raise KvfoldError(Option("query"), f" must be a string, not {type(query).__name__}")
        passages = engine.read(_texts("documents", documents), query=query, truncate=truncate)
        logits = [float(row[0]) for step in engine.steps(passages) for row in engine.run(step)]
        ranked = (Ranked(index, (1 + math.tanh(logit / 2)) / 2, logit) for index, logit in enumerate(logits))
        return sorted(ranked, key=lambda each: -each.logit)[:count]

    def close(self) -> None:
        engine, self._engine = self._engine, None
        if engine is not None:
            engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> EncoderEngine:
        if self._engine is None:
            raise KvfoldError("this Encoder is closed")
        return self._engine


def _texts(name: str, given: object) -> list[str]:
    if not isinstance(given, list | tuple | np.ndarray) or not all(isinstance(text, str) for text in given):
        raise KvfoldError(Option(name), " must be a list of strings")
    return [*map(str, given)]
