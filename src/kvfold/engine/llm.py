"""`kvfold.LLM`."""

import os
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Never, Self, Unpack, overload

import numpy as np
import torch
from torch import Tensor

from kvfold.cache.folder import model_label
from kvfold.chat.request import Chat, Tool
from kvfold.chat.thinking import EFFORTS
from kvfold.engine.chats import ChatPrompt
from kvfold.engine.core import Engine
from kvfold.engine.drafting.choice import choose_drafters
from kvfold.engine.loop import CLOSED
from kvfold.engine.options import ChatOptions, GenerateOptions, whole_number
from kvfold.engine.request import Event, Listener
from kvfold.engine.results import Chunk, Completion, Stats
from kvfold.engine.settings import Settings
from kvfold.engine.vision import Vision
from kvfold.errors import KvfoldError, Option
from kvfold.formats.weight_format import weight_format
from kvfold.kernels import get_backend
from kvfold.models import Progress, load_model, load_tokenizer, open_files, read_spec
from kvfold.models.files.loader import read_chat_defaults

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]
Source = str | os.PathLike[str]

MAX_SAMPLES = 4096


class LLM:
    """A model with its cache. Calls from any number of threads are batched together, and share cached prefixes.

    `model` is a name on the Hugging Face hub or a folder. docs/reference/python.md describes every option.
    """

    def __init__(
        self,
        model: Source,
        *,
        weights: str | None = None,
        kv: str = "int8",
        device: str | torch.device = "auto",
        threads: int | None = None,
        revision: str | None = None,
        max_context: int | None = None,
        kv_memory: int | str | None = None,
        kv_dir: str | os.PathLike[str] | None = None,
        kv_dir_size: int | str | None = None,
        prefix_cache: bool = True,
        speculate: Literal["auto", "ngram", "self", "draft"] | None = "auto",
        draft_model: Source | None = None,
        step_tokens: int | None = None,
        progress: Progress | None = None,
        **unknown: Never,
    ) -> None:
        if unknown:
            raise KvfoldError(f"LLM has no option {next(iter(unknown))!r}")
        if progress is not None and not callable(progress):
            raise KvfoldError(f"progress must be a function of (stage, done, total), not {progress!r}")
        if weights is not None:
            weight_format(weights)
        settings = Settings.check(
            label=model_label(model),
            kv=kv,
            max_context=max_context,
            kv_memory=kv_memory,
            kv_dir=kv_dir,
            kv_dir_size=kv_dir_size,
            prefix_cache=prefix_cache,
            speculate=speculate,
            draft_model=draft_model,
            step_tokens=step_tokens,
        )
        backend = get_backend(device, threads)
        files = open_files(model, revision, progress)
        limit = read_spec(files).max_context
        if max_context is not None and max_context > limit:
            raise KvfoldError(Option("max_context"), f" is {max_context}, but the model's own limit is {limit}")
        self.tokenizer = load_tokenizer(files)  # first, so that a fault in it does not wait for the weights
        if max_context is None and (preferred := read_chat_defaults(files).context) is not None:
            max_context = min(preferred, limit)
            settings = replace(settings, max_context=max_context)
        loaded = load_model(files, backend=backend, weights=weights, progress=progress, max_context=max_context)
        drafters = choose_drafters(speculate, draft_model, files, loaded, self.tokenizer, progress)
        vision = Vision(partial(open_files, settings.label, revision, progress), loaded, weights)
        self._engine: Engine | None = Engine(
            loaded, self.tokenizer, settings, drafters=drafters, vision=vision, progress=progress
        )
        self.max_context, self.weights, self.kv = self._engine.max_context, loaded.weights, kv

    @property
    def engine(self) -> Engine:
        """The request-level interface. It is internal, and may change in any release."""
        if self._engine is None:
            raise KvfoldError(CLOSED)
        return self._engine

    @overload
    def generate(self, prompt: Prompt, *, n: None = None, **options: Unpack[GenerateOptions]) -> Completion: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Prompt, *, n: int, **options: Unpack[GenerateOptions]) -> list[Completion]: ...  # type: ignore[overload-overlap]
    @overload
    def generate(
        self, prompt: Sequence[Prompt], *, n: None = None, **options: Unpack[GenerateOptions]
    ) -> list[Completion]: ...
    @overload
    def generate(
        self, prompt: Sequence[Prompt], *, n: int, **options: Unpack[GenerateOptions]
    ) -> list[list[Completion]]: ...
    def generate(self, prompt: Any, *, n: int | None = None, **options: Unpack[GenerateOptions]) -> Any:
        """Continue a text or a list of token ids. A list of prompts runs as one batch, and gives a list of results.

        With `n`, each prompt's result is a list of that many samples.
        """
        prompt = _plain(prompt)
        batch = isinstance(prompt, list) and bool(prompt) and isinstance(_plain(prompt[0]), str | list)
        results = self._complete([self._encode(each) for each in (prompt if batch else [prompt])], n, options)
        return results if batch else results[0]

    def stream(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Generator[Chunk, None, None]:
        """As `generate` for one prompt, with a chunk for each step. Closing or dropping the iterator cancels it."""
        return self.engine.stream(self._encode(prompt), options)

    @overload
    def chat(
        self, messages: Messages, *, stream: Literal[False] = False, n: None = None, **options: Unpack[ChatOptions]
    ) -> Completion: ...
    @overload
    def chat(self, messages: Messages, *, n: int, **options: Unpack[ChatOptions]) -> list[Completion]: ...
    @overload
    def chat(
        self, messages: Messages, *, stream: Literal[True], **options: Unpack[ChatOptions]
    ) -> Generator[Chunk, None, None]: ...
    def chat(
        self, messages: Messages, *, stream: bool = False, n: int | None = None, **options: Unpack[ChatOptions]
    ) -> Any:
        """Reply to messages such as {"role": "user", "content": "Hello"}, through the model's chat template."""
        if stream and n is not None:
            raise KvfoldError("a stream is one sample, so it takes no n")
        tools, variables = options.pop("tools", None), options.pop("chat_template_kwargs", None) or {}
        if not isinstance(variables, Mapping) or any(
            not isinstance(name, str) or name in ("self", "messages", "tools") for name in variables
        ):
            raise KvfoldError("chat_template_kwargs must map names other than messages and tools to values")
        continued = options.pop("continue_final_message", None) or False
        if not isinstance(tools, list | tuple | None) or not isinstance(continued, bool):
            raise KvfoldError("tools must be a list, and continue_final_message a bool")
        think, budget = options.pop("think", None), options.pop("thinking_budget", None)
        if not isinstance(think, bool | None) and think not in EFFORTS:
            raise KvfoldError(Option("think"), f" must be a bool or one of {', '.join(EFFORTS)}, not {think!r:.80}")
        chat = Chat(
            messages=messages,
            tools=[*map(Tool.read, tools or ())],
            variables=variables,
            continued=continued,
            think=think,
            thinking_budget=None if budget is None else whole_number("thinking_budget", budget, 0),
        )
        prompt = self.engine.chats.prompt(chat, ignore_eos=bool(options.get("ignore_eos")))
        return self.engine.stream(prompt, options) if stream else self._complete([prompt], n, options)[0]

    def logits(self, token_ids: Sequence[int], *, last: int | None = None) -> Tensor:
        """float32 [last or all, vocab] on the CPU: what follows each of the last tokens, as `generate` computes it."""
        ids = _plain(token_ids)
        if not isinstance(ids, list):
            raise KvfoldError(f"token_ids must be a list of token ids, not a {type(ids).__name__}")
        rows = len(ids) if last is None else whole_number("last", last, 1, max(1, len(ids)))
        blocks = self.engine.stream_logits(ids, len(ids) - rows)
        logits, row = np.empty((rows, self.engine.model.spec.vocab), np.float32), 0
        for block in blocks:
            logits[row : row + len(block)] = block.numpy()
            row += len(block)
        return torch.from_numpy(logits)

    def stats(self) -> Stats:
        return self.engine.stats()

    def close(self) -> None:
        """Finish writing to `kv_dir` and free the model and the cache. Requests that are still running fail."""
        if (engine := self._engine) is not None:
            engine.close()
            self._engine = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _complete(
        self, prompts: Sequence[list[int] | ChatPrompt], n: int | None, options: Mapping[str, Any]
    ) -> list[Any]:
        """For each prompt: its completion, or a list of `n`."""
        engine, samples = self.engine, 1 if n is None else whole_number("n", n, 1, MAX_SAMPLES)
        endings: deque[Event] = deque()
        results: list[list[Any]] = [[None] * samples for _ in prompts]

        def collect(result: list[Any], sample: int) -> Listener:
            def listen(event: Event) -> None:
                if isinstance(event, Exception):
                    endings.append(event)
                elif event.completion is not None:
                    result[sample] = event.completion
                    endings.append(event)

            return listen

        requests = [
            engine.request(prompt, options, listener=collect(result, sample), sample=sample)
            for prompt, result in zip(prompts, results, strict=True)
            for sample in range(samples)
        ]
        deque(engine.follow(requests, endings), maxlen=0)
        return [result[0] for result in results] if n is None else results

    def _encode(self, prompt: object) -> list[int]:
        prompt = _plain(prompt)
        if isinstance(prompt, list):
            return prompt
        if not isinstance(prompt, str):
            raise KvfoldError(f"a prompt must be a str or a list of token ids, not a {type(prompt).__name__}")
        return self.engine.encoder.text(prompt)


def _plain(prompt: object) -> Any:
    """A list in place of any other kind of sequence of ids or prompts."""
    if isinstance(prompt, np.ndarray | Tensor):
        return prompt.tolist()
    return list(prompt) if isinstance(prompt, tuple | range) else prompt
