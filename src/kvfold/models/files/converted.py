"""A converted model's folder: config.json, the tokenizer's files, and the weights as `container.py` stores them."""

import json
import os
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

from kvfold.errors import File, KvfoldError
from kvfold.kernels.backend import Backend
from kvfold.models.compute.matrix import Named
from kvfold.models.config import Config, read_json
from kvfold.models.files.container import VERSION, check_version, read_container, write_container
from kvfold.models.files.interface import ModelFiles
from kvfold.models.files.quantized import read_scheme
from kvfold.models.files.source import (
    CONFIG,
    CONVERTED,
    GENERATION_CONFIG,
    TOKENIZER_FILES,
    WEIGHT_FILES,
    ModelFolder,
    Source,
)
from kvfold.models.files.staging import remove_abandoned, staging_folder
from kvfold.models.multimodal import head_names
from kvfold.models.progress import Progress
from kvfold.models.storage.mapped import Watch

_SECTION = "quantization_config"
_METHOD = "kvfold"


def saved_format(config: Config) -> str | None:
    """The format that a converted model was saved in, or None. A quantization that kvfold cannot read is an error."""
    section = config.section(_SECTION)
    if section.fields.get("quant_method") != _METHOD:
        read_scheme(config)
        return None
    check_version(section.size("version"), "this model")
    if not isinstance(label := section.fields.get("weights"), str) or not label:
        raise section.lacks("weights", ", the name of their format")
    return label


def check_destination(folder: Source) -> Path:
    """Refuse a folder that saving would harm. One that holds an earlier converted model is fine."""
    path = Path(os.path.expanduser(folder))
    if path.exists() and not path.is_dir():
        raise KvfoldError(File(folder), " is a file: a converted model is a folder")
    config = Config(read_json(path / CONFIG, optional=True))
    foreign = [name for name in WEIGHT_FILES if (path / name).exists()]
    if (path / CONFIG).exists() and config.section(_SECTION).fields.get("quant_method") != _METHOD:
        foreign.append(CONFIG)
    if foreign:
        raise KvfoldError(File(folder), f" already has a {foreign[0]} that kvfold did not write: choose another folder")
    return path


def has_own_tokenizer(path: Path) -> bool:
    """Whether a folder holds a tokenizer that came with no converted model, and so is not ours to replace."""
    return not (path / CONFIG).exists() and any((path / name).exists() for name in TOKENIZER_FILES)


def save_converted(
    folder: Source,
    tensors: Mapping[str, Named],
    *,
    config: Mapping[str, Any],
    weights: str,
    backend: Backend,
    files: Mapping[str, bytes] | None = None,
    progress: Progress | None = None,
    watch: Watch | None = None,
) -> None:
    """Save any model's tensors, with other `files` by name. No file is in place until all are safely written.

    `watch` is on the files that some of the tensors are still in.
    """
    path = check_destination(folder).resolve()
    marked = {**config, _SECTION: {"quant_method": _METHOD, "version": VERSION, "weights": weights}}
    small = {**(files or {}), CONFIG: _json_file(marked)}
    existing = path.is_dir()
    try:
        for place in (path, path.parent):
            remove_abandoned(place)
        with staging_folder(path if existing else path.parent) as staging:
            new = staging / "new"
            new.mkdir()
            with nullcontext() if watch is None else watch.reading():
                write_container(new / CONVERTED, tensors, backend, progress)
            for name, content in small.items():
                (new / name).parent.mkdir(exist_ok=True)
                with open(new / name, "wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
            if existing:
                _move_in(staging, path, [name for name in small if name != CONFIG])
            else:
                new.rename(path)
    except OSError as error:
        raise KvfoldError("cannot write ", File(folder), f": {error.strerror or error}") from error


def open_converted(
    source: Source, *, backend: Backend, revision: str | None = None, progress: Progress | None = None
) -> tuple[dict[str, Any], str, dict[str, Named]]:
    """What `save_converted` was given: the config, the format's name and all but a draft head's tensors."""
    folder = ModelFolder(source, revision, progress)
    config = folder.config()
    weights = saved_format(Config(config))
    if weights is None:
        raise KvfoldError(File(source), " is not a converted model: make one with `kvfold convert` or save_low_bit")
    del config[_SECTION]
    tensors = read_container(folder.fetch_weights(converted=True), backend, progress)
    return config, weights, {name: tensors[name] for name in tensors if not head_names([name])}


def companion_files(files: ModelFiles) -> dict[str, bytes]:
    """The files that a converted model takes over from the original, by name."""
    generation = files.generation_config()
    return {**files.tokenizer_files(), **({GENERATION_CONFIG: _json_file(generation)} if generation else {})}


def _json_file(fields: Mapping[str, Any]) -> bytes:
    return json.dumps(fields, indent=2).encode() + b"\n"


def _move_in(staging: Path, path: Path, companions: list[str]) -> None:
    """A folder cannot be swapped in one step, so move files, and move them back if anything goes wrong.

    The old weights leave first and the new ones come last: even a crash never pairs either with the other's files.
    The config leaves last and comes first, so that what a crash leaves is known to be ours, and can be replaced.
    """
    old = [CONVERTED, *companions]
    if (path / CONFIG).exists() and not set(companions).isdisjoint(TOKENIZER_FILES):
        old += [GENERATION_CONFIG, *TOKENIZER_FILES]  # parts of the old tokenizer must not mix with the new one
    leaving = [name for name in dict.fromkeys([*old, CONFIG]) if (path / name).is_file()]
    moves = [(path / name, staging / "old" / name) for name in leaving]
    moves += [(staging / "new" / name, path / name) for name in (CONFIG, *companions, CONVERTED)]
    with ExitStack() as undo:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            source.rename(target)
            undo.callback(target.rename, source)
        undo.pop_all()
