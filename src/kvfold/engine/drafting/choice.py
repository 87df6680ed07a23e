"""Which drafters a model gets, in the order in which they are asked."""

import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from kvfold.cache.group import StateGroup
from kvfold.engine.drafting.assistant import AssistantDrafter
from kvfold.engine.drafting.drafter import MAX_DRAFT, Drafter
from kvfold.engine.drafting.mtp_head import MAX_REQUESTS, MtpDrafter
from kvfold.engine.drafting.ngram import NgramDrafter
from kvfold.engine.drafting.own_copy import CopyDrafter
from kvfold.engine.drafting.small_model import SmallModelDrafter
from kvfold.engine.drafting.through_text import ThroughText
from kvfold.engine.drafting.transcript import SameTokens, Translator
from kvfold.engine.sampling import sampled_vocab
from kvfold.errors import File, KvfoldError, Option
from kvfold.models import Model, ModelFiles, Progress, Tokenizer, load_model, load_tokenizer, open_files, read_spec
from kvfold.models.compute.head_scores import bytes_per_token
from kvfold.models.compute.matrix import naming
from kvfold.models.files.heads import FoundHead, assistant, assistants_on_disk, inner_head
from kvfold.models.files.hub import snapshots
from kvfold.models.files.source import Source

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SMALL_FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
_SMALL_WEIGHTS = "int5"
_LEAST_BYTES = 900e6  # that a model must read for each token, for `SMALL_MODEL` to pay
_FEW_REQUESTS = 4  # with more, a step's rows are no longer nearly free
_LONG_MATCH = 5  # a shorter match in the prompt is a worse guess than a model's


def choose_drafters(
    speculate: str | None,
    draft_model: Source | None,
    own_files: ModelFiles,
    model: Model,
    tokenizer: Tokenizer | None,
    progress: Progress | None,
) -> list[Drafter]:
    if speculate == "self":
        return [CopyDrafter(model)]
    if draft_model is not None:
        files = open_files(draft_model, None, progress)
        with naming(File(draft_model)):
            found = assistant(files, model)
        if found is not None:
            return [_named_assistant(found, model, progress)]
        named = SmallModelDrafter(read_spec(files), partial(_load, files, None, model, tokenizer, progress))
        named.preload()
        return [named]
    if speculate == "ngram":
        return [NgramDrafter()]
    if speculate is None or model.backend.name != "cpu":  # elsewhere, the shape of a step can change its last bits
        return []
    guesser = _own_drafter(own_files, model) or _small_drafter(model, tokenizer)
    return [NgramDrafter()] if guesser is None else [NgramDrafter(_LONG_MATCH), guesser]


def advice(drafters: Sequence[Drafter], model: Model, tokenizer: Tokenizer | None) -> str | None:
    """How to get `SMALL_MODEL`, if the drafters that `auto` chose lack only that."""
    if len(drafters) != 1 or not _could_use_small_model(model, tokenizer) or _small_model_folder() is not None:
        return None
    return f"replies are faster with a small model to draft them: `kvfold run -m {SMALL_MODEL} Hi` fetches it (270 MB)"


def drafts_fit(model: Model, kv_memory: int) -> bool:
    """Whether recurrent states can hold the inputs of guesses in next to no memory."""
    states = (group for group in model.spec.cache_groups if isinstance(group, StateGroup))
    return (
        20 * sum(group.layers * (group.layer_bytes(MAX_DRAFT) - group.layer_bytes()) for group in states) <= kv_memory
    )


def _named_assistant(found: FoundHead, model: Model, progress: Progress | None) -> Drafter:
    def fail(error: KvfoldError) -> None:
        raise KvfoldError(Option("draft_model"), ": ", *error.args) from error

    drafter = AssistantDrafter(found, model, fail)
    drafter.load(progress)
    return drafter


def _own_drafter(files: ModelFiles, model: Model) -> Drafter | None:
    """The head that was trained with the model. Nobody asked for it, so a fault in it is only a warning."""
    give_up = partial(_give_up, "the model's own head")
    try:
        if (found := inner_head(files, model)) is not None:
            return MtpDrafter(found, model, give_up, MAX_REQUESTS)
    except KvfoldError as error:
        give_up(error)
    for path in assistants_on_disk(files, model):
        give_up = partial(_give_up, str(path))
        try:
            if (found := assistant(open_files(path), model)) is not None:
                return AssistantDrafter(found, model, give_up, MAX_REQUESTS)
        except KvfoldError as error:
            give_up(error)
    return None


def _give_up(drafter: str, error: KvfoldError) -> None:
    warnings.warn(f"replies are slower, since {drafter} cannot draft for them: {error}", stacklevel=1)


def _could_use_small_model(model: Model, tokenizer: Tokenizer | None) -> bool:
    return tokenizer is not None and bytes_per_token(model) >= _LEAST_BYTES


def _small_model_folder() -> Path | None:
    folders = snapshots(SMALL_MODEL, None)
    return next((folder for folder in folders if all((folder / name).is_file() for name in _SMALL_FILES)), None)


def _small_drafter(model: Model, tokenizer: Tokenizer | None) -> Drafter | None:
    """Nobody asked for this model, so a fault in its files is only a warning."""
    if not _could_use_small_model(model, tokenizer) or (folder := _small_model_folder()) is None:
        return None

    give_up = partial(_give_up, SMALL_MODEL)

    def load() -> tuple[Model, Translator] | None:
        try:
            return _load(files, _SMALL_WEIGHTS, model, tokenizer, None)
        except KvfoldError as error:
            give_up(error)
        return None

    try:
        files = open_files(folder)
        return SmallModelDrafter(read_spec(files), load, _FEW_REQUESTS)
    except KvfoldError as error:
        give_up(error)
    return None


def _load(
    files: ModelFiles, weights: str | None, model: Model, tokenizer: Tokenizer | None, progress: Progress | None
) -> tuple[Model, Translator]:
    vocab, own, size = sampled_vocab(model, tokenizer), load_tokenizer(files), read_spec(files).vocab
    translator: Translator = SameTokens()
    if tokenizer is not None and own is not None:
        # Relatives may differ in the tokens added at the end, as Qwen's generations do. That only costs a few guesses.
        pairs = zip(tokenizer.token_bytes, own.token_bytes, strict=False)
        if size < vocab or sum(first == second for first, second in pairs) < 0.95 * vocab:
            translator = ThroughText(tokenizer, own)
    elif size < vocab:
        raise KvfoldError(
            Option("draft_model"),
            f" has a vocabulary of {size:,}, and the model's is {vocab:,}: to draft across them, both need a tokenizer",
        )
    return load_model(files, backend=model.backend, weights=weights, progress=progress), translator
