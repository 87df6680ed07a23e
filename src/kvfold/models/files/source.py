"""From a hub name or a path to a folder on disk that holds the files needed."""

import fnmatch
import os
import re
import warnings
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from kvfold.errors import File, KvfoldError, Option
from kvfold.models.config import read_json
from kvfold.models.files.gguf.names import models_among, tag_of
from kvfold.models.files.hub import (
    download,
    hub_errors,
    known_files,
    list_files,
    reporting_bar,
    snapshots,
    without_host,
)
from kvfold.models.multimodal import head_names, text_names
from kvfold.models.progress import Progress

Source = str | os.PathLike[str]

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
CONVERTED = "kvfold.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# In order of preference. Any other weights in a folder are ignored.
WEIGHT_FILES = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_TOKENIZER_CONFIG = "tokenizer_config.json"
# Downloaded in this order, so that a vocabulary on disk means that the rest came before it.
TOKENIZER_FILES = (
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "merges.txt",
    _TOKENIZER_CONFIG,
    *VOCABULARY_FILES,
)
_SHARD = re.compile(r"(.+)-\d{5}-of-(\d{5})(\.safetensors|\.bin)")
_TEKKEN = "tekken.json"  # Mistral's own format


def shard_map(index: Path, *, head: bool = False) -> dict[str, str]:
    """For each tensor of the text model, or else of its draft head, the file beside `index` that holds it."""
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(f, str) and Path(f).name == f for f in shards.values()):
        raise KvfoldError(File(index), " is damaged: its weight_map must name files in the same folder")
    drafting = head_names(shards)
    return {name: shards[name] for name in (drafting if head else text_names(shards)) if head or name not in drafting}


def other_shards(index: Path) -> list[str]:
    """The files that hold the tensors of neither the text model nor its draft head."""
    known = shard_map(index) | shard_map(index, head=True)
    return sorted({file for name, file in read_json(index)["weight_map"].items() if name not in known})


def shard_set(name: str) -> list[str]:
    """The names of all the shards that are numbered as this one is. Any other file is a set by itself."""
    if not (shard := _SHARD.fullmatch(name)):
        return [name]
    return [f"{shard[1]}-{number:05}-of-{shard[2]}{shard[3]}" for number in range(1, max(int(shard[2]), 1) + 1)]


class ModelFolder:
    """A model's folder. For a hub name it is in the hub's cache, and the network is used only for what that lacks.

    Other tools leave parts of a model in that cache, so only the commit's list of files can say what is lacking.
    """

    def __init__(self, source: Source, revision: str | None = None, progress: Progress | None = None) -> None:
        if not isinstance(source, str | os.PathLike) or not os.fspath(source):
            raise KvfoldError(Option("model"), f" must be a hub name or a folder, or a GGUF file, not {source!r}")
        if not isinstance(revision, str | None):
            raise KvfoldError(Option("revision"), f" must be a string, not {revision!r}")
        self._progress = progress
        self._repo: str | None = None
        name = os.fspath(source)
        self.path = Path(os.path.expanduser(name))
        if os.path.isfile(self.path):
            raise KvfoldError(
                File(name), f" is a file, and not a GGUF: give the folder that holds the model's {CONFIG}"
            )
        if os.path.isdir(self.path):
            if revision is not None:
                raise KvfoldError(
                    Option("revision"), f" {revision!r} applies to hub names, but ", File(name), " is a folder"
                )
            if not self.has(CONFIG, ADAPTER_CONFIG):
                raise _lacks(name, CONFIG, os.listdir(self.path))
        elif not isinstance(source, str) or name.startswith(("/", ".", "~")) or without_host(name).count("/") > 1:
            raise KvfoldError("there is no folder ", File(name))
        else:
            self._repo = without_host(name)
            self.path = _snapshot(self._repo, revision)

    @property
    def on_hub(self) -> bool:
        return self._repo is not None

    @property
    def only_adapts(self) -> bool:
        """Whether it holds an adapter, and not the model that it adapts."""
        has_weights = self.on_hub or self.has(CONVERTED, *WEIGHT_FILES)
        return self.has(ADAPTER_CONFIG) and not (self.has(CONFIG) and has_weights)

    def has(self, *names: str) -> bool:
        """Whether any of these files is on disk."""
        return any((self.path / name).is_file() for name in names)

    def config(self) -> dict[str, Any]:
        return read_json(self.path / CONFIG)

    def fetch_weights(self, *, converted: bool) -> Path:
        """Make sure of the weights and the generation config. Returns the weights' index, or else their first file."""
        names = (CONVERTED,) if converted else WEIGHT_FILES
        wanted = CONVERTED if converted else "model.safetensors or pytorch_model.bin"
        entry = self._entry(names, [file.name for file in self.path.iterdir() if file.is_file()])
        if self._repo is None:
            if entry is None:
                raise _lacks(str(self.path), wanted, os.listdir(self.path))
            return entry
        if entry is not None and all((self.path / name).exists() for name in _shards(entry)):
            self._download(self._repo, [GENERATION_CONFIG, ADAPTER_CONFIG], self._known or {})
            if self._known is None and not self.has(GENERATION_CONFIG):
                self._warn_of_unknown(f"a {GENERATION_CONFIG}")
            return entry
        sizes = self._offered(self._repo)
        if (first := next((name for name in names if name in sizes), None)) is None:
            raise _lacks(self._repo, wanted, sizes)
        self._download(self._repo, [GENERATION_CONFIG, ADAPTER_CONFIG, first], sizes)
        entry = self._entry(names, sizes)
        assert entry is not None
        head = sorted(set(shard_map(entry, head=True).values())) if entry.suffix == ".json" else []
        self._download(self._repo, list(dict.fromkeys([entry.name, *_shards(entry), *head])), sizes)
        return entry

    def _entry(self, names: Sequence[str], files: Collection[str]) -> Path | None:
        """The first of `names` among `files`. Tools that save weights again often leave the old index beside them."""
        if (name := next((name for name in names if name in files), None)) is None:
            return None
        whole = Path(name.removesuffix(".index.json"))
        present = [shard in files for shard in _shards(self.path / name)] if (self.path / name).exists() else []
        if all(present):
            return self.path / name
        if whole.name in files:
            return self.path / whole
        firsts = fnmatch.filter(files, f"{whole.stem}-00001-of-{'[0-9]' * 5}{whole.suffix}")
        sets = [first for first in firsts if all(shard in files for shard in shard_set(first))]
        return self.path / (sets[0] if len(sets) == 1 and not any(present) else name)

    def fetch_first(self, *names: str) -> Path | None:
        """Make sure of the first of these files that the model has."""
        for name in names:
            if self._repo is not None and not self.has(name):
                self._download(self._repo, [name], self._known or {})
            if self.has(name):
                return self.path / name
        return None

    def need_listing(self) -> None:
        """Raise an error unless it is known which files the model has."""
        if self._repo is not None and not self.has("modules.json"):
            self._offered(self._repo)

    def fetch_adapter(self) -> Path | None:
        """Make sure of a PEFT adapter, with any tokenizer that it brings. Returns the file of its tensors."""
        if not self.has(ADAPTER_CONFIG):
            return None
        if self._repo is not None:
            sizes = (self._known or {}) if self.has(*ADAPTER_FILES) else self._offered(self._repo)
            offered = [] if self.has(*ADAPTER_FILES) else [name for name in ADAPTER_FILES if name in sizes]
            self._download(self._repo, [*TOKENIZER_FILES, *offered[:1]], sizes)
        if not self.has(*ADAPTER_FILES):
            raise KvfoldError(
                File(self._repo or self.path), f" has {ADAPTER_CONFIG}, but no {' or '.join(ADAPTER_FILES)}"
            )
        return next(self.path / name for name in ADAPTER_FILES if self.has(name))

    def fetch_tokenizer(self) -> bool:
        """Make sure of the tokenizer's files. Returns whether there is a tokenizer."""
        tekken = (self.path / _TEKKEN).exists()
        if self._repo is not None:
            usable = self.has(*VOCABULARY_FILES) and self.has(_TOKENIZER_CONFIG)
            if usable and self._known is None and not self._has_template():
                self._warn_of_unknown("a chat template")
            sizes = (self._known or {}) if usable else self._offered(self._repo)
            repeated = ["vocab.json", "vocab.txt", "merges.txt"] if "tokenizer.json" in sizes else []
            if usable and self.has("tokenizer.json"):
                repeated.append("tokenizer.model")
            self._download(self._repo, [name for name in TOKENIZER_FILES if name not in repeated], sizes)
            tekken = _TEKKEN in sizes
        if tekken and not self.has(*VOCABULARY_FILES):
            raise KvfoldError(
                "the only tokenizer of ",
                File(self._repo or self.path),
                f" is {_TEKKEN}, which kvfold does not read: "
                "use a copy of the model that has a tokenizer.json and a chat template",
            )
        return self.has(*VOCABULARY_FILES)

    def _has_template(self) -> bool:
        in_file = self.has("chat_template.jinja", "chat_template.json")
        return in_file or "chat_template" in read_json(self.path / _TOKENIZER_CONFIG)

    @cached_property
    def _known(self) -> dict[str, int] | None:
        assert self._repo is not None
        return known_files(self._repo, self.path.name, CONFIG if self.has(CONFIG) else ADAPTER_CONFIG)

    def _offered(self, repo: str) -> dict[str, int]:
        """The commit's files and their sizes, or the error that says why the hub is out of reach."""
        return self._known or list_files(repo, self.path.name)

    def _warn_of_unknown(self, what: str) -> None:
        message = f"the hub is out of reach, so {self._repo} runs without {what}, which it may have there"
        warnings.warn(message, stacklevel=1)

    def _download(self, repo: str, names: Sequence[str], sizes: dict[str, int]) -> None:
        missing = {name: sizes[name] for name in names if name in sizes and not (self.path / name).exists()}
        download(repo, self.path.name, missing, self._progress)


def _shards(entry: Path) -> list[str]:
    return sorted(set(shard_map(entry).values())) if entry.suffix == ".json" else shard_set(entry.name)


def _lacks(where: str, what: str, files: Collection[str]) -> KvfoldError:
    if ADAPTER_CONFIG in files:
        return KvfoldError(File(where), f" has no {what}, and holds a PEFT adapter: download it, and give its folder")
    if not (ggufs := models_among(files)):
        return KvfoldError(File(where), f" has no {what}")
    if os.path.isdir(where):
        return KvfoldError(
            File(where), f" has no {what}, but has GGUF files: give the path of one, of {', '.join(ggufs)}"
        )
    tags = ", ".join(dict.fromkeys(map(tag_of, ggufs)))
    return KvfoldError(
        File(where), f" has no {what}, but has GGUF files: name one as ", File(where), f":TAG, where TAG is {tags}"
    )


def _snapshot(repo: str, revision: str | None) -> Path:
    """The cache's folder for one commit, which is its name. Later files come from that commit even if `main` moves."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    for snapshot in snapshots(repo, revision):
        if any((snapshot / name).is_file() for name in (CONFIG, ADAPTER_CONFIG)):
            return snapshot
    with hub_errors(repo):
        try:
            return Path(hf_hub_download(repo, CONFIG, revision=revision, tqdm_class=reporting_bar(None, 0, 0))).parent
        except RemoteEntryNotFoundError:
            if ADAPTER_CONFIG not in (sizes := list_files(repo, revision)):
                raise _lacks(repo, CONFIG, sizes) from None
            return download(repo, revision, {ADAPTER_CONFIG: sizes[ADAPTER_CONFIG]}, None)[0].parent
