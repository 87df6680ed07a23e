"""Runs requests on one `LLM`, and carries their tokens from its thread to the event loop."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial

from kvfold.chat.request import Chat
from kvfold.engine import LLM
from kvfold.engine.chats import ChatPrompt
from kvfold.engine.request import Request
from kvfold.engine.results import Chunk
from kvfold.server.deltas import Choice, DeltaWriter, in_batches
from kvfold.server.errors import explain
from kvfold.server.inbox import Inbox
from kvfold.server.service import Accepted, Delta, Event, Job, Prompt, Status
from kvfold.server.truncation import truncated

LONG_BYTES = 128 << 10  # a body of this size takes about a tenth of a second to tokenize


class Worker:
    def __init__(self, llm: LLM, model: str, *, replica: str = "0") -> None:
        self._llm, self._model, self._replica = llm, model, replica
        # With threads of its own, a refusal never waits for them, and a short request never waits for long ones.
        self._short, self._long = ThreadPoolExecutor(4, "kvfold-prepare"), ThreadPoolExecutor(2, "kvfold-prepare-long")
        llm.engine.start()

    async def status(self) -> list[Status]:
        return [Status(self._replica, self._model, self._llm.engine.usable_context, asdict(self._llm.stats()))]

    async def generate(self, job: Job) -> AsyncGenerator[list[Event]]:
        engine = self._llm.engine
        inbox = Inbox(engine, eager=job.stream)
        threads = self._long if job.body_bytes > LONG_BYTES else self._short
        try:
            if job.count_only:
                yield [Accepted(self._model, await asyncio.wrap_future(threads.submit(self._count, job)))]
                return
            choices, inbox.sequences = await asyncio.wrap_future(threads.submit(self._prepare, job, inbox))
            engine.submit(inbox.sequences)
            yield [Accepted(self._model, sum(len(choice.prompt) for choice in choices if choice.sample == 0))]
            writers = [DeltaWriter(index, choice, self._llm.tokenizer) for index, choice in enumerate(choices)]
            unfinished = len(choices)
            while unfinished:
                chunks = await inbox.take()
                for number, batch in enumerate(in_batches(_deltas(chunks, writers))):
                    if number:
                        await asyncio.sleep(0)  # sending does not wait for a quick client, so others would not be heard
                    yield batch
                unfinished -= sum(isinstance(chunk, Chunk) and chunk.completion is not None for _, chunk in chunks)
        except Exception as error:
            yield [explain(error)]
        finally:
            for sequence in inbox.sequences:
                engine.cancel(sequence)

    def _count(self, job: Job) -> int:
        return sum(len(self._llm.engine.chats.encode(chat)) for chat in job.prompts if isinstance(chat, Chat))

    def _prepare(self, job: Job, inbox: Inbox) -> tuple[list[Choice], list[Request]]:
        """The slow work before a request is queued: templates, tokens and grammars. It runs off the event loop."""
        choices: list[Choice] = []
        sequences = []
        for given in job.prompts:
            prompt = self._encode(given, job)
            for sample in range(job.n):
                listener = partial(inbox.put, len(choices))
                sequences.append(self._llm.engine.request(prompt, job.options, listener=listener, sample=sample))
                ids = prompt.token_ids if isinstance(prompt, ChatPrompt) else prompt
                choices.append(Choice(ids, sample, self._text(given, ids) if job.echo else ""))
        return choices, sequences

    def _encode(self, prompt: Prompt, job: Job) -> ChatPrompt | list[int]:
        engine = self._llm.engine
        if not isinstance(prompt, Chat):
            return engine.encoder.text(prompt) if isinstance(prompt, str) else prompt
        if job.truncate:
            prompt = truncated(prompt, engine.chats.encode, engine.usable_context, job.options["max_tokens"])
        return engine.chats.prompt(prompt, ignore_eos=job.options["ignore_eos"])

    def _text(self, prompt: Prompt, ids: list[int]) -> str:
        return prompt if isinstance(prompt, str) else self._llm.tokenizer.decode(ids) if self._llm.tokenizer else ""


def _deltas(chunks: Iterable[tuple[int, Chunk | Exception]], writers: Sequence[DeltaWriter]) -> Iterator[Delta]:
    for index, chunk in chunks:
        if isinstance(chunk, Exception):
            raise chunk
        yield from writers[index].write(chunk)
