"""The engine, in token ids: what `LLM`, the server and the measuring commands are built on."""

from bisect import bisect_left
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import asdict
from functools import cached_property, partial
from itertools import accumulate, chain, pairwise, starmap
from typing import Any, TypeVar

from torch import Tensor

from kvfold.cache.arena import host_copy
from kvfold.cache.disk import DiskStore
from kvfold.cache.names import Names
from kvfold.cache.pool import CachePool
from kvfold.cache.prefix import CachedSequence
from kvfold.cache.table import PageTable
from kvfold.engine.chats import ChatPrompt, Chats
from kvfold.engine.device_sampling import DeviceSampler
from kvfold.engine.drafting.choice import advice, drafts_fit
from kvfold.engine.drafting.drafter import Drafter, Workspace
from kvfold.engine.drafting.speculator import Speculator
from kvfold.engine.image_spans import ImageSpan
from kvfold.engine.loop import Loop
from kvfold.engine.options import Options, token_list
from kvfold.engine.prompts import PromptEncoder
from kvfold.engine.reply import Reply
from kvfold.engine.request import Counts, Listener, Request, Scoring
from kvfold.engine.results import Chunk, Stats
from kvfold.engine.rules import Constraint, TokenRules
from kvfold.engine.runner import Runner
from kvfold.engine.sampling import HostSampler, Sampler, Sampling, sampled_vocab
from kvfold.engine.scheduler import Scheduler, max_running
from kvfold.engine.settings import Settings, default_kv_memory, default_step_tokens
from kvfold.engine.step import Stepper
from kvfold.engine.text import Detokenizer
from kvfold.engine.thoughts import ThoughtCloser
from kvfold.engine.vision import Vision
from kvfold.errors import ContextLengthError, KvfoldError, Option
from kvfold.formats.catalog import PAGE
from kvfold.models import Decoder, Model, Progress, Tokenizer
from kvfold.models.compute.decoder import Floats
from kvfold.models.families.towers import LONGEST_SPANS

_Item = TypeVar("_Item")


class Engine:
    """Safe to use from many threads."""

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer | None,
        settings: Settings,
        *,
        drafters: Sequence[Drafter] = (),
        vision: Vision | None = None,
        progress: Progress | None = None,
    ) -> None:
        spec, device = model.spec, model.backend.device
        self.model, self.tokenizer, self.settings, self.vision = model, tokenizer, settings, vision
        self.max_context = settings.max_context or spec.max_context
        self.vocab = sampled_vocab(model, tokenizer)
        own_eos = () if tokenizer is None or tokenizer.eos_id is None else (tokenizer.eos_id,)
        self.eos_ids = model.eos_ids.union(own_eos)
        self._own = {buffer.data_ptr() for buffer in model.buffers()}

        budget = settings.step_tokens or default_step_tokens(model)
        spare = LONGEST_SPANS.get(spec.family, 0) if vision else 0
        decoder = Decoder(model, budget, spare)
        self.kv_memory = settings.kv_memory or default_kv_memory(device)
        self.drafters = () if settings.speculate == "auto" and not drafts_fit(model, self.kv_memory) else drafters
        caches = [spec.cache_groups, *(drafter.groups for drafter in self.drafters)]
        self._groups, *draft_groups = starmap(range, pairwise(accumulate(map(len, caches), initial=0)))
        open_slots = max_running(budget) * settings.kv.open_pages + (budget + spare) // PAGE + 1
        held = max((drafter.held_inputs for drafter in self.drafters), default=0)
        groups = [*chain(*caches)]
        self.pool = CachePool(
            groups, settings.kv, device, limit=self.kv_memory, open_slots=open_slots, held_inputs=held
        )
        self._capacity = self._longest_sequence()

        sampler: Sampler = HostSampler(self.vocab) if device.type == "cpu" else DeviceSampler(self.vocab)
        for drafter, own_groups in zip(self.drafters, draft_groups, strict=True):
            drafter.start(Workspace(self.pool, own_groups, sampler, decoder))

        self._store = self._open_store()
        self._counts = counts = Counts()
        self.scheduler = Scheduler(self.pool, budget, counts)
        speculator = Speculator(self.drafters, counts) if self.drafters else None
        stepper = Stepper(decoder, sampler, counts, partial(_image_rows, vision, self._store))
        self._loop = Loop(self.scheduler, stepper, speculator, counts, progress)

    @property
    def usable_context(self) -> int:
        """The most tokens in a prompt and its reply together, under both `max_context` and `kv_memory`."""
        return min(self.max_context, self._capacity + 1)  # a reply's last token is never computed

    @property
    def longest_prompt(self) -> int:
        """For a request that makes no reply."""
        return min(self.max_context, self._capacity)

    @property
    def encoder(self) -> PromptEncoder:
        if self.tokenizer is None:
            raise KvfoldError("this model has no tokenizer, so it takes only token ids")
        return PromptEncoder(self.tokenizer, self.max_context)

    @property
    def advice(self) -> str | None:
        """A line for a command to show, if its user could make replies faster."""
        return advice(self.drafters, self.model, self.tokenizer) if self.settings.speculate == "auto" else None

    @cached_property
    def chats(self) -> Chats:
        return Chats(self.encoder, self.eos_ids, self.vocab, self.model.opening, self.vision)

    def keep_share_of_memory(self, share: float) -> None:
        """Lower `kv_memory`, for an engine on the CPU that has not yet run and is one of several on its machine."""
        self.kv_memory = self.pool.limit = int(self.kv_memory * share)
        self._capacity = self._longest_sequence()

    def request(
        self,
        prompt: Sequence[int] | ChatPrompt,
        options: Mapping[str, Any],
        *,
        listener: Listener,
        sample: int = 0,
        constraint: Constraint | None = None,
    ) -> Request:
        """Check a prompt and its `GenerateOptions`, and make a request for `submit`.

        `sample` tells apart draws under one seed.
        """
        checked = Options.resolve(options, self.model.sampling_defaults, self.vocab)
        ids = prompt.token_ids if isinstance(prompt, ChatPrompt) else prompt
        max_length = self._max_length(len(ids), checked.max_tokens)
        tokens = token_list(ids, self.model.spec.vocab)
        detokenizer: Detokenizer | None = None
        eos_ids = prompt.eos_ids if isinstance(prompt, ChatPrompt) else self.eos_ids
        eos_ids, closer = self._special_ids(checked.stop).union(() if checked.ignore_eos else eos_ids), None
        if isinstance(prompt, ChatPrompt):
            detokenizer = prompt.detokenizer(checked.stop)
            closer = ThoughtCloser(prompt.thoughts, detokenizer, eos_ids, max_length - len(tokens))
            constraint = prompt.constraint and prompt.constraint.copy()
        elif self.tokenizer is not None:
            detokenizer = Detokenizer(self.tokenizer, checked.stop)
        elif checked.stop:
            raise KvfoldError(Option("stop"), " strings need a tokenizer, and this model has none")
        salt = checked.cache_salt if self.settings.prefix_cache else None
        images = prompt.images if isinstance(prompt, ChatPrompt) else None
        digests = [(span.start, span.digest) for span in images.spans] if images else ()
        return Request(
            tokens=tokens,
            prompt_tokens=len(tokens),
            max_length=max_length,
            messages=prompt.messages if isinstance(prompt, ChatPrompt) else (),
            images=images,
            listener=listener,
            cache=CachedSequence(PageTable(self.pool, self._groups), tokens, salt, self._store, digests),
            sampling=Sampling(checked, sample, tokens, self.vocab),
            scoring=Scoring(range(0 if checked.prompt_logprobs is None else len(tokens) - 1)),
            rules=TokenRules(eos_ids, constraint, closer),
            reply=Reply(len(tokens), checked, detokenizer),
        )

    def submit(self, requests: Sequence[Request]) -> None:
        """Queue requests. They run once `start` has been called, or while any thread `follow`s one."""
        self._loop.submit(requests)

    def pause(self, request: Request) -> None:
        """For a request's own listener: set it aside until it is submitted again."""
        self._loop.pause(request)

    def cancel(self, request: Request) -> None:
        self._loop.cancel(request)

    def start(self, runner: Runner | None = None) -> None:
        """Step on a background thread from now on, in turns with the runner's other engines."""
        self._loop.start(runner or Runner())

    def lend_memory(self, keep: int) -> Future[None]:
        """Hold at most `keep` bytes of `kv_memory` from now on, for an engine on the CPU that has been started.

        No request may come or go on that needs more than that alone.
        """
        return self._loop.between_steps(partial(self.scheduler.limit_memory, min(keep, self.kv_memory)))

    def follow(self, requests: Sequence[Request], events: deque[_Item | Exception]) -> Generator[_Item, None, None]:
        """Run requests, and yield what their listeners put in `events`. Leaving early, for any cause, cancels them."""
        unfinished = len(requests)
        try:
            self.submit(requests)
            while unfinished:
                if not events:
                    self._loop.run_until(events.__len__)
                event = events.popleft()
                if isinstance(event, Exception):
                    raise event
                unfinished -= isinstance(event, Chunk) and event.completion is not None
                yield event
        finally:
            for request in requests:
                self.cancel(request)

    def stream(self, prompt: Sequence[int] | ChatPrompt, options: Mapping[str, Any]) -> Generator[Chunk, None, None]:
        events: deque[Chunk | Exception] = deque()
        return self.follow([self.request(prompt, options, listener=events.append)], events)

    def has_stored(self, token_ids: Sequence[int]) -> bool:
        """Whether the last full page of these tokens is on disk, with no salt."""
        names, page = Names(token_ids, ""), len(token_ids) // PAGE - 1
        store = self._store
        return store is not None and page >= 0 and any(names.page(page, group) in store for group in self._groups)

    def stream_logits(self, prompt: Sequence[int] | ChatPrompt, start: int = 0) -> Generator[Tensor, None, None]:
        """float32 [at most 64, vocab] on the host, in order, for the positions from `start` on."""
        events: deque[Tensor | Chunk | Exception] = deque()
        request = self.request(prompt, {"max_tokens": 0}, listener=events.append)
        request.scoring = Scoring(range(start, request.prompt_tokens), lambda logits: events.append(host_copy(logits)))
        return (event for event in self.follow([request], events) if isinstance(event, Tensor))

    def stats(self) -> Stats:
        # A 4-bit copy shares some of the model's buffers, and those count once.
        drafting = (buffer for each in self.drafters for buffer in each.buffers() if buffer.data_ptr() not in self._own)
        return Stats(
            weight_bytes=self.model.weight_bytes
            + sum(buffer.nbytes for buffer in drafting)
            + (self.vision.weight_bytes if self.vision else 0),
            kv_bytes=self.pool.used_bytes,
            kv_active_bytes=self.pool.held_bytes,
            kv_memory=self.kv_memory,
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting),
            **asdict(self._counts),
        )

    def close(self) -> None:
        """Fail unfinished requests, and wait for pages to reach the disk."""
        self._loop.close()
        if self._store is not None:
            self._store.close()

    def _special_ids(self, stops: Sequence[str]) -> frozenset[int]:
        """A special token has no text in a reply, so a stop string that names one is matched by its id."""
        tokenizer = self.tokenizer
        return frozenset() if tokenizer is None else tokenizer.special_ids.intersection(map(tokenizer.find, stops))

    def _longest_sequence(self) -> int:
        """The most tokens that one request can hold in the pool."""
        table = PageTable(self.pool, self._groups)
        lengths = range(1, self.max_context + 1)
        longest = bisect_left(lengths, True, key=lambda n: not self.pool.has_room(table.peak(n), when_empty=True))
        if not longest:
            raise KvfoldError(
                Option("kv_memory"),
                f" of {self.kv_memory:,} bytes cannot hold one page of this model's cache, "
                f"which takes {self._bytes_for(1):,}",
            )
        return longest

    def _bytes_for(self, tokens: int) -> int:
        slots = PageTable(self.pool, self._groups).peak(tokens)
        return sum(count * arena.slot_bytes for arena, count in slots.items())

    def _max_length(self, prompt: int, max_tokens: int | None) -> int:
        """The length at which a reply is cut. `max_tokens` is a ceiling, which need not fit."""
        lengths = prompt, min(self.max_context - 1, self._capacity)
        if prompt + (max_tokens != 0) > self.max_context:
            room = "" if prompt > self.max_context else ", which leaves no room for a reply"
            message = f"the prompt has {prompt} tokens, and the context is {self.max_context}{room}"
            raise ContextLengthError(message, lengths=lengths)
        if prompt > self._capacity:
            raise ContextLengthError(
                f"the prompt has {prompt} tokens, but ",
                Option("kv_memory"),
                f" of {self.kv_memory:,} bytes holds "
                f"{self._capacity}: the request needs at least {self._bytes_for(prompt):,} bytes",
                lengths=lengths,
            )
        return self.usable_context if max_tokens is None else min(prompt + max_tokens, self.usable_context)

    def _open_store(self) -> DiskStore | None:
        settings, model = self.settings, self.model
        if settings.kv_dir is None:
            return None
        identity = {
            "fingerprint": model.fingerprint,
            "weights": model.weights,
            "kv": settings.kv.name,
            "path": model.backend.path,
            "arithmetic": model.backend.arithmetic,
        }
        store = DiskStore(settings.kv_dir, identity, settings.label, settings.kv_dir_size)
        self.pool.on_evict = store.rescue
        return store


def _image_rows(vision: Vision | None, store: DiskStore | None, request: Request, span: ImageSpan) -> Floats:
    assert vision is not None
    return vision.rows(span, request.cache.names.image(span.digest), store)
