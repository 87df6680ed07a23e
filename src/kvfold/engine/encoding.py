"""What is behind `Encoder`: texts become passages, which are packed into steps, which give vectors."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from kvfold.engine.core import Engine
from kvfold.engine.options import whole_number
from kvfold.engine.request import Counts, Event, Scoring
from kvfold.engine.results import Stats
from kvfold.engine.runner import Errands, Runner
from kvfold.engine.settings import Settings
from kvfold.errors import KvfoldError, Option
from kvfold.kernels.backend import Backend
from kvfold.models import ModelFiles, Progress, load_model
from kvfold.models.compute.decoder import Floats, on_host
from kvfold.models.compute.encoder import PackedEncoder
from kvfold.models.compute.encoder_spec import EncoderSpec
from kvfold.models.compute.matrix import Matrix
from kvfold.models.files.encoder import EncoderPlan, load_encoder_weights, load_reader
from kvfold.models.text.passages import Passage

DECODER_KV = "f16"  # the pages last for only one text, so packing them would cost accuracy and save little
_ROWS_A_THREAD, _GPU_ROWS = 256, 8192


class EncoderEngine:
    """Safe to use from many threads. A model that embeds with a decoder runs on an `Engine`, as `decoder`."""

    def __init__(
        self,
        files: ModelFiles,
        plan: EncoderPlan,
        backend: Backend,
        *,
        weights: str | None,
        max_context: int | None,
        kv_memory: int | None = None,
        progress: Progress | None = None,
    ) -> None:
        self.reranks, self._pooling = plan.reranks, plan.pooling
        self.dimensions = plan.pooling.dimensions(plan.spec.hidden)
        self._reader = load_reader(files, plan, max_context)
        self._step_rows = _ROWS_A_THREAD * backend.threads if backend.device.type == "cpu" else _GPU_ROWS
        self._lock, self._counts = threading.Lock(), Counts()
        self._errands: Errands | None = None
        self.decoder: Engine | None = None
        if isinstance(plan.spec, EncoderSpec):
            loaded = load_encoder_weights(files, plan.spec, backend, weights, progress)
            self._packed = PackedEncoder(plan.spec, loaded, max(self._step_rows, self.max_context))
            self._pooling = replace(plan.pooling, dense=self._packed.classifier or plan.pooling.dense)
            self._bytes = sum(each.nbytes for each in loaded.tensors.values() if isinstance(each, Matrix))
        else:
            loaded = load_model(files, backend=backend, weights=weights, progress=progress, needs_head=False)
            settings = Settings.check(label="", kv=DECODER_KV, kv_memory=kv_memory, prefix_cache=False)
            self.decoder = Engine(loaded, None, settings)
            self._reader.max_length = min(self.max_context, self.decoder.longest_prompt)
        self.weights = loaded.weights

    @property
    def max_context(self) -> int:
        return self._reader.max_length

    def read(
        self, texts: Sequence[str], *, query: str | None = None, prompt_name: Any = None, truncate: bool = False
    ) -> list[Passage]:
        """Documents to rank if there is a `query`, and else texts to embed."""
        if self.reranks != (query is not None):
            does, asked = ("reranks", "embed") if self.reranks else ("embeds", "rerank")
            raise KvfoldError(f"this model {does}, and cannot {asked}")
        prompts = self._pooling.prompts
        if prompt_name is not None and prompt_name not in tuple(prompts):
            raise KvfoldError(
                Option("prompt_name"),
                f" is {prompt_name!r:.80}, but the model has {', '.join(prompts) or 'no prompts'}",
            )
        prompt = prompts.get(prompt_name, self._pooling.default_prompt)
        return self._reader.read(texts, prompt=prompt, query=query, truncate=truncate)

    def steps(self, passages: Sequence[Passage]) -> Iterator[Sequence[Passage]]:
        start = rows = 0
        for index, passage in enumerate(passages):
            if rows and rows + len(passage.ids) > self._step_rows:
                yield passages[start:index]
                start, rows = index, 0
            rows += len(passage.ids)
        if rows:
            yield passages[start:]

    def run(self, step: Sequence[Passage], dimensions: int | None = None, normalize: bool | None = None) -> Floats:
        """[passages, dimensions], or for a reranker each passage's logit, as [passages, 1]."""
        with self._lock:
            if self.decoder is not None:
                states = self._decode(self.decoder, step)
            else:
                states = self._encode(step) if self._errands is None else self._errands.call(lambda: self._encode(step))
            vectors = np.stack(
                [self._pooling(rows, each.prompt_tokens) for rows, each in zip(states, step, strict=True)]
            )
        if not np.isfinite(vectors).all():
            raise KvfoldError("the model's output is not finite")
        if self.reranks:
            return vectors if vectors.shape[1] == 1 else vectors[:, 1:] - vectors[:, :1]
        vectors = vectors[:, :dimensions]
        if self._pooling.normalizes if normalize is None else normalize:
            vectors = vectors / np.sqrt(np.square(vectors).sum(axis=1, keepdims=True)).clip(min=1e-12)
        return vectors

    def check_dimensions(self, dimensions: Any) -> int:
        return self.dimensions if dimensions is None else whole_number("dimensions", dimensions, 1, self.dimensions)

    def start(self, runner: Runner) -> None:
        """Compute in turns with the runner's other engines from now on."""
        if self.decoder is None:
            self._errands = Errands(runner)
        else:
            self.decoder.start(runner)

    def stats(self) -> Stats:
        if self.decoder is not None:
            return self.decoder.stats()
        idle = Stats(**dict.fromkeys((field.name for field in fields(Stats)), 0))
        counts = {"steps": self._counts.steps, "prompt_tokens": self._counts.prompt_tokens}
        return replace(idle, weight_bytes=self._bytes, running=int(self._lock.locked()), **counts)

    def close(self) -> None:
        """No step may be under way."""
        for part in (self.decoder, self._errands):
            if part is not None:
                part.close()

    def _encode(self, step: Sequence[Passage]) -> list[Floats]:
        self._counts.steps += 1
        self._counts.prompt_tokens += sum(len(each.ids) for each in step)
        return self._packed.forward([each.ids for each in step], [each.types for each in step])

    def _decode(self, engine: Engine, step: Sequence[Passage]) -> list[Floats]:
        """Only the rows that are pooled go through the model's tail."""
        events: deque[Event] = deque()
        states: list[list[Floats]] = [[] for _ in step]

        def keep(index: int, rows: Tensor) -> None:
            states[index].append(on_host(rows, len(rows)).copy())

        requests = [engine.request(each.ids, {"max_tokens": 0}, listener=events.append) for each in step]
        for index, request in enumerate(requests):
            positions = range(request.prompt_tokens)[-1 if self._pooling.modes == ("lasttoken",) else 0 :]
            request.scoring = Scoring(positions, partial(keep, index), hidden=True)
        deque(engine.follow(requests, events), maxlen=0)
        return [np.concatenate(rows) for rows in states]
