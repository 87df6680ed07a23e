"""The models on this machine, and whether kvfold runs them. No weights are read, and nothing is fetched."""

import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kvfold.errors import Detail, KvfoldError
from kvfold.models.compute.encoder_spec import EncoderSpec
from kvfold.models.config import read_json
from kvfold.models.files import hub, ollama
from kvfold.models.files.adapter import read_adapter_config
from kvfold.models.files.encoder import load_reader, match_encoder, plan_encoder
from kvfold.models.files.folder import FolderFiles
from kvfold.models.files.gguf.names import models_among, parts_of, tag_of, tagged
from kvfold.models.files.interface import ModelFiles
from kvfold.models.files.loader import check_model, open_files, read_spec
from kvfold.models.files.source import ADAPTER_CONFIG, CONFIG, ModelFolder
from kvfold.models.files.tokenizer import load_tokenizer
from kvfold.models.text.tokenizer import Tokenizer
from kvfold.paths import short_path

OLLAMA = "Ollama"


@dataclass(frozen=True)
class Installed:
    name: str  # for --model
    source: str
    bytes: int
    path: Path  # its folder, its GGUF or Ollama's manifest

    def open(self) -> ModelFiles:
        return open_files(self.name) if self.source == OLLAMA else _open(self.path)

    def problem(self) -> KvfoldError | None:
        """Why kvfold does not run it. This loads the tokenizer, which can take a second."""
        try:
            with warnings.catch_warnings(action="ignore"):  # they are for whoever runs the model
                check_runs(self.open())
        except KvfoldError as error:
            return KvfoldError(*error.args)  # its traceback would keep the model's files open
        except OSError as error:
            return KvfoldError(str(error))
        return None


def installed_models() -> list[Installed]:
    return [each for found in (_hub(), _ollama(), _lm_studio()) for each in sorted(found, key=lambda m: m.name.lower())]


def _hub() -> Iterator[Installed]:
    for repo in hub.cached_repos():
        try:
            yield from _repo(repo)
        except (KvfoldError, OSError) as damage:
            warnings.warn(f"part of the hub's cache is left out: {damage}", stacklevel=1)


def _repo(repo: str) -> Iterator[Installed]:
    """A hub name opens the first snapshot that has its files. With no `main`, models are named by their paths."""
    named = hub.snapshots(repo, None)
    earlier: list[str] = []  # the GGUFs of the snapshots so far
    checkpoint = None
    for folder in named or hub.all_snapshots(repo):
        files = hub.files_in(folder)
        ggufs = models_among(files)
        for file in ggufs:
            if not named:
                yield _gguf(short_path(folder / file), "hub", folder / file)
            elif file not in earlier:
                tag = tag_of(file) if tagged(tag_of(file), [*earlier, *ggufs]) == [file] else file
                yield _gguf(f"{repo}:{tag}", "hub", folder / file)
        earlier += ggufs
        others = [folder / file for file in files if not file.lower().endswith(".gguf")]
        if others and (not ggufs or any(file.suffix in (".safetensors", ".bin") for file in others)):
            if not named:
                yield Installed(short_path(folder), "hub", _size(others), folder)
            elif checkpoint is None or (_has_config(folder) and not _has_config(checkpoint[0])):
                checkpoint = folder, _size(others)
    if checkpoint is not None:
        yield Installed(repo, "hub", checkpoint[1], checkpoint[0])


def _has_config(folder: Path) -> bool:
    return (folder / CONFIG).is_file() or (folder / ADAPTER_CONFIG).is_file()


def _ollama() -> Iterator[Installed]:
    for name, manifest in ollama.manifests().items():
        size = 0
        with suppress(KvfoldError):  # opening it gives the cause
            size = ollama.stated_size(manifest)
        yield Installed(name, OLLAMA, size, manifest)


def _lm_studio() -> Iterator[Installed]:
    """Its models are in <publisher>/<model>/: GGUF files, or an MLX checkpoint."""
    for root in _lm_studio_folders():
        for folder in filter(os.path.isdir, root.glob("*/*")):
            files = [file for file in folder.rglob("*") if os.path.isfile(file)]
            for file in map(Path, models_among(str(file.relative_to(folder)) for file in files)):
                yield _gguf(short_path(folder / file), "LM Studio", folder / file)
            if folder / CONFIG in files and any(file.suffix == ".safetensors" for file in files):
                yield Installed(short_path(folder), "LM Studio", _size(files), folder)


def _lm_studio_folders() -> list[Path]:
    """Its home has moved between releases, and the user can move both that and the models."""
    user = Path(os.path.expanduser("~"))
    homes = [user / ".lmstudio", user / ".cache/lm-studio"]
    with suppress(OSError, ValueError):
        homes.append(Path((user / ".lmstudio-home-pointer").read_text("utf-8").strip()))
    folders = [home / "models" for home in homes]
    for home in homes:
        with suppress(KvfoldError, OSError):
            if isinstance(chosen := read_json(home / "settings.json").get("downloadsFolder"), str) and chosen:
                folders.append(Path(chosen))
    return list({folder.resolve(): folder for folder in folders if os.path.isdir(folder)}.values())


def _gguf(name: str, source: str, path: Path) -> Installed:
    return Installed(name, source, _size(map(path.with_name, parts_of(path.name))), path)


def _size(files: Iterable[Path]) -> int:
    return sum(os.path.getsize(file) for file in files if os.path.isfile(file))


def check_runs(files: ModelFiles) -> Tokenizer | None:
    """Raise what running the model would, short of reading its weights. An encoder has no `Tokenizer`."""
    plan = plan_encoder(files)
    files.own_weights()  # refuses a scheme of quantization that kvfold does not read
    try:
        files.paths()
    except KvfoldError as error:
        raise KvfoldError("its weights are not all downloaded", Detail(f": {error}")) from error
    if plan is not None:
        match_encoder(files, plan.spec) if isinstance(plan.spec, EncoderSpec) else check_model(files, needs_head=False)
        load_reader(files, plan)
        return None
    check_model(files)
    vocab = read_spec(files).vocab
    if (tokenizer := load_tokenizer(files)) is None:
        raise KvfoldError("it has no tokenizer on disk")
    chat = [{"role": "user", "content": "Hi"}]
    ids = tokenizer.encode_chat(chat) if tokenizer.chat_template else tokenizer.encode("Hi")
    if max(ids, default=0) >= vocab:
        raise KvfoldError(f"its tokenizer gives token {max(ids):,}, and the model has only {vocab:,}")
    return tokenizer


def _open(path: Path) -> ModelFiles:
    """Models are opened by their paths, since a hub name would fetch whatever is missing."""
    if not path.is_dir() or not (folder := ModelFolder(path)).only_adapts:
        return open_files(path)
    config = read_adapter_config(path)
    name, revision = str(config.fields.get("base_model_name_or_path")), config.fields.get("revision")
    places = [Path(name)] if os.path.isdir(name) else hub.snapshots(name, revision and str(revision))
    if (base := next((place for place in places if (place / CONFIG).is_file()), None)) is None:
        raise KvfoldError(f"it is an adapter of {name}, which is not downloaded")
    if (base / ADAPTER_CONFIG).exists():
        raise KvfoldError(f"it is an adapter of {name}, which has an adapter too")
    return FolderFiles(folder, base=ModelFolder(base))
