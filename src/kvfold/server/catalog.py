"""The models that a server offers: which one a name means, and what is known of each without loading it."""

import asyncio
import hashlib
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from pathlib import Path
from typing import Any, TypeVar

from kvfold.chat.template import Template
from kvfold.chat.thinking import asks_to_think
from kvfold.engine.footprint import Footprint
from kvfold.engine.infill import markers_of
from kvfold.errors import KvfoldError
from kvfold.models import ModelFiles, ModelSpec, Tokenizer, load_tokenizer, open_files, read_spec
from kvfold.models.compute.encoder_spec import EncoderSpec
from kvfold.models.files import ollama
from kvfold.models.files.encoder import load_reader, plan_encoder
from kvfold.models.files.generation import MODELFILE
from kvfold.models.files.gguf.names import tag_of
from kvfold.models.files.hub import offline, without_host
from kvfold.models.files.installed import OLLAMA, check_runs, installed_models
from kvfold.models.files.loader import DEFAULT_WEIGHTS
from kvfold.server import names
from kvfold.server.errors import ApiError
from kvfold.server.options import RegistryOptions
from kvfold.server.service import ModelCard

_Result = TypeVar("_Result")
_MOST_NAMES = 50  # in the message for an unknown one


@dataclass(frozen=True)
class Offer:
    """A model that can be asked for. One that was found by `--all` is another offer once its files have changed."""

    name: str
    source: str  # for `LLM`
    path: Path | None = None  # only for those that were found
    version: tuple[int, int] | None = None
    bytes: int = field(default=0, compare=False)


class Catalog:
    """Files are read on a thread of its own, and never downloaded."""

    def __init__(self, options: RegistryOptions) -> None:
        self._options = options
        self.named = {names.key(name): Offer(name, source) for name, source in options.models.items()}
        self._offers = self.named
        self._thread = ThreadPoolExecutor(1, "kvfold-catalog")
        # Each also takes the version of the model's files, so that what is remembered is never out of date.
        self._footprint, self._card = lru_cache(1024)(self._read_footprint), lru_cache(1024)(self._read_card)

    async def find(self, name: str) -> Offer:
        if self._options.single:
            return next(iter(self.named.values()))
        known = self._offers.get(names.key(name))
        if known is not None and (known.path is None or _version(known.path) == known.version):
            return known
        offers = await self._off_loop(self._scan)
        found = (
            offers.get(names.key(each)) or offers.get(names.closest(each, offers) or "") for each in _spellings(name)
        )
        if (offer := next(filter(None, found), None)) is None:
            listed = [offer.name for offer in offers.values()]
            choices = ", ".join(listed[:_MOST_NAMES]) + ", and more" * (len(listed) > _MOST_NAMES) or "none"
            message = f"model {name[:200]!a} not found; this server has {choices}"
            raise ApiError(message, status=404, param="model", code="model_not_found")
        return offer

    async def cards(self) -> dict[Offer, ModelCard]:
        """Those that were named, and of those that were found, the ones that run."""
        cards = {offer: await self.card(offer) for offer in (await self._off_loop(self._scan)).values()}
        return {offer: card for offer, card in cards.items() if card.problem is None or offer.path is None}

    async def card(self, offer: Offer) -> ModelCard:
        card = await self._off_loop(lambda: self._card(offer, self._version_of(offer)))
        if card.problem is not None and offer.path is None:  # a model of the hub's has no version, and may be pulled
            card = await self._off_loop(lambda: self._read_card(offer, None))
        return card

    async def footprint(self, offer: Offer) -> Footprint:
        return await self._off_loop(lambda: self.footprint_now(offer))

    def footprint_now(self, offer: Offer) -> Footprint:
        return self._footprint(offer, self._version_of(offer))

    def open(self, offer: Offer) -> ModelFiles:
        return open_files(offer.source, self._options.arguments.get("revision"))

    async def _off_loop(self, work: Callable[[], _Result]) -> _Result:
        return await asyncio.wrap_future(self._thread.submit(offline()(work)))

    def _scan(self) -> dict[str, Offer]:
        offers, taken = dict(self.named), {names.key(offer.source) for offer in self.named.values()}
        found = installed_models() if self._options.all else []
        for model in sorted(found, key=lambda model: model.source != OLLAMA):  # whose clients know its models' names
            if (name := names.short_name(model.name)) and not {names.key(name), names.key(model.name)} & taken:
                if names.key(name) in offers:
                    name += "-" + hashlib.sha256(os.fsencode(model.name)).hexdigest()[:6]
                offers[names.key(name)] = Offer(name, model.name, model.path, _version(model.path), model.bytes)
        self._offers = offers
        return offers

    def _version_of(self, offer: Offer) -> object:
        with suppress(KvfoldError):
            return _version(
                offer.path or ollama.find(offer.source) or Path(os.path.expanduser(offer.source))
            ), offer.bytes
        return None

    def _read_footprint(self, offer: Offer, version: object) -> Footprint:
        given, files = self._options.arguments.get, self.open(offer)
        return Footprint.of(
            files,
            weights=given("weights") if self._options.single or plan_encoder(files) is None else None,
            kv=given("kv", "int8"),
            speculate=given("speculate"),
            draft_model=given("draft_model"),
        )

    def _read_card(self, offer: Offer, version: object) -> ModelCard:
        try:
            files = self.open(offer)
            encoder, given = plan_encoder(files), self._options.arguments
            tokenizer = check_runs(files) if offer.path is not None or encoder else load_tokenizer(files)
            if encoder is None:
                spec: ModelSpec | EncoderSpec = read_spec(files)
                context, abilities = min(spec.max_context, given.get("max_context") or 2**31), _abilities(tokenizer)
                with suppress(KvfoldError):
                    abilities += ("vision",) * (files.tower() is not None)
            else:
                spec, given = encoder.spec, given if self._options.single else {}
                context = load_reader(files, encoder, given.get("max_context")).max_length
                abilities = ("reranking" if encoder.reranks else "embedding",)
            states = [path.stat() for path in files.paths()]
            return ModelCard(
                name=offer.name,
                bytes=sum(state.st_size for state in states),
                modified=max(state.st_mtime for state in states),
                format="safetensors" if files.paths()[0].suffix in (".safetensors", ".json", ".bin") else "gguf",
                family=spec.family,
                parameters=sum(prod(entry.shape) for entry in spec.entries),
                hidden=spec.hidden,
                weights=given.get("weights") or files.own_weights() or DEFAULT_WEIGHTS,
                max_context=context,
                capabilities=abilities,
                thinks="thinking" in abilities and tokenizer is not None and asks_to_think(None, Template(tokenizer)),
                modelfile=dict(files.generation_config().get(MODELFILE) or {}),
                chat_options=_chat_options(offer, given),
            )
        except (KvfoldError, OSError) as error:
            return ModelCard(name=offer.name, problem=without_paths(error))


def _chat_options(offer: Offer, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Clients are never told a path, so these name no model that has only a path."""
    options = {name: arguments.get(name) for name in ("revision", "weights", "kv", "max_context")}
    options |= {
        "model": None if names.is_path(offer.source) else offer.source,
        "no_kv_dir": not arguments.get("kv_dir"),
    }
    return {name: value for name, value in options.items() if value}


def _spellings(name: str) -> list[str]:
    """The name, and those under which a GGUF is listed once it has been pulled by that name."""
    repo, _, tag = without_host(name).partition(":")
    return [name, without_host(name), f"{repo}:UD-{tag}", f"{repo}:{tag_of(tag)}"]


def _abilities(tokenizer: Tokenizer | None) -> tuple[str, ...]:
    chats = tokenizer is not None and tokenizer.chat_template is not None
    abilities = {
        "completion": True,
        "tools": chats,
        "thinking": tokenizer is not None and chats and Template(tokenizer).thinks,
        "insert": tokenizer is not None and markers_of(tokenizer) is not None,
    }
    return tuple(name for name, has in abilities.items() if has)


def without_paths(error: Exception) -> str:
    """Clients are told which file is at fault, and not where the server keeps it."""
    if isinstance(error, OSError):
        return f"{os.path.basename(error.filename or '')}: {error.strerror}"
    if not isinstance(error, KvfoldError):
        return "the server's log has the cause"
    return error.spell(lambda part: os.path.basename(part) if part.startswith(("/", "~/")) else part)


def _version(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        return (status := path.stat()).st_size, status.st_mtime_ns
    return None
