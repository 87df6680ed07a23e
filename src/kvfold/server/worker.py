"""Runs requests on one `LLM`, and carries their tokens from its thread to the event loop."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from typing import Any

from kvfold.chat.request import Chat
from kvfold.engine import LLM
from kvfold.engine.chats import ChatPrompt
from kvfold.engine.options import Options
from kvfold.engine.request import Request
from kvfold.engine.results import Chunk
from kvfold.engine.runner import Runner
from kvfold.server.deltas import Choice, DeltaWriter, in_batches
from kvfold.server.errors import ApiError, explain
from kvfold.server.inbox import Inbox, Lease
from kvfold.server.service import Accepted, Delta, Event, Infill, Job, Prefilled, Prompt
from kvfold.server.truncation import truncated

LONG_BYTES = 128 << 10  # a body of this size takes about a tenth of a second to tokenize
# With threads of its own, a refusal never waits for them, and a short request never waits for long ones.
_SHORT, _LONG = ThreadPoolExecutor(4, "kvfold-prepare"), ThreadPoolExecutor(2, "kvfold-prepare-long")


def preparing(job: Job) -> ThreadPoolExecutor:
    return _LONG if job.body_bytes > LONG_BYTES else _SHORT


class Worker:
    """`usual_context` is the length to which chats are truncated for a job that names none."""

    def __init__(self, llm: LLM, name: str, *, runner: Runner | None = None, usual_context: int | None = None) -> None:
        self.name, self.context = name, llm.engine.usable_context
        self._llm, self._usual_context = llm, usual_context
        llm.engine.start(runner)

    def stats(self) -> dict[str, int]:
        return asdict(self._llm.stats())

    async def limit_cache(self, size: int) -> None:
        await asyncio.wrap_future(self._llm.engine.lend_memory(size))

    def close(self) -> None:
        self._llm.close()

    async def generate(self, job: Job, lease: Lease | None = None) -> AsyncGenerator[list[Event]]:
        """No local name holds the engine, so that an unread reply does not keep an unloaded model in memory."""
        inbox = Inbox(lease or Lease(), eager=job.stream)
        threads = preparing(job)
        try:
            if job.encoding is not None:
                wanted = "an embedding model" if job.encoding.query is None else "a reranker"
                raise ApiError(f"{self.name} writes text: serve {wanted} beside it, and name that", param="model")
            if job.count_only:
                yield [Accepted(self.name, await asyncio.wrap_future(threads.submit(self._count, job)))]
                return
            choices, sequences = await asyncio.wrap_future(threads.submit(self._prepare, job, inbox))
            inbox.submit(self._llm.engine, sequences)
            del sequences
            yield [Accepted(self.name, sum(len(choice.prompt) for choice in choices if choice.sample == 0))]
            writers = [DeltaWriter(index, choice, self._llm.tokenizer) for index, choice in enumerate(choices)]
            unfinished, reported = len(choices), 0
            while unfinished:
                if not (chunks := await inbox.take()) and inbox.prefilled > reported:
                    yield [Prefilled(reported := inbox.prefilled)]
                for number, batch in enumerate(in_batches(_deltas(chunks, writers))):
                    if number:
                        await asyncio.sleep(0)  # sending does not wait for a quick client, so others would not be heard
                    yield batch
                unfinished -= sum(isinstance(chunk, Chunk) and chunk.completion is not None for _, chunk in chunks)
        except Exception as error:
            yield [explain(error)]
        finally:
            inbox.close()

    def _count(self, job: Job) -> int:
        return sum(len(self._llm.engine.chats.encode(chat)) for chat in job.prompts if isinstance(chat, Chat))

    def _prepare(self, job: Job, inbox: Inbox) -> tuple[list[Choice], list[Request]]:
        """The slow work before a request is queued: templates, tokens and grammars. It runs off the event loop."""
        choices: list[Choice] = []
        sequences = []
        for given in job.prompts:
            prompt, options = self._encode(given, job)
            for sample in range(job.n):
                listener = partial(inbox.put, len(choices))
                sequences.append(self._llm.engine.request(prompt, options, listener=listener, sample=sample))
                sequences[-1].progress = inbox.note_progress if job.progress else None
                ids = prompt.token_ids if isinstance(prompt, ChatPrompt) else prompt
                choices.append(Choice(ids, sample, self._text(given, ids) if job.echo else ""))
        return choices, sequences

    def _encode(self, prompt: Prompt, job: Job) -> tuple[ChatPrompt | list[int], Mapping[str, Any]]:
        """With its options."""
        engine = self._llm.engine
        unset = {name: value for name, value in job.defaults.items() if name not in engine.model.sampling_defaults}
        options = {**unset, **job.options}
        if isinstance(prompt, Infill):
            ids, ends = engine.encoder.infill(prompt.prefix, prompt.suffix)
            stops = Options.resolve(options, engine.model.sampling_defaults, engine.vocab).stop
            return ids, {**options, "stop": [*stops, *ends]}
        if not isinstance(prompt, Chat):
            return engine.encoder.text(prompt) if isinstance(prompt, str) else prompt, options
        if job.truncate:
            context = min(self.context, job.context or self._usual_context or self.context)
            max_tokens = Options.resolve(options, {}, engine.vocab).max_tokens
            prompt = truncated(prompt, engine.chats.encode, context, max_tokens)
        return engine.chats.prompt(prompt, ignore_eos=bool(options.get("ignore_eos"))), options

    def _text(self, prompt: Prompt, ids: list[int]) -> str:
        return prompt if isinstance(prompt, str) else self._llm.tokenizer.decode(ids) if self._llm.tokenizer else ""


def _deltas(chunks: Iterable[tuple[int, Chunk | Exception]], writers: Sequence[DeltaWriter]) -> Iterator[Delta]:
    for index, chunk in chunks:
        if isinstance(chunk, Exception):
            raise chunk
        yield from writers[index].write(chunk)
