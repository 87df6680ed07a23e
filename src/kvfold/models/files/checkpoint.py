"""A published checkpoint's tensors, as views of its mapped files."""

import mmap
import zipfile
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvfold.errors import File, KvfoldError
from kvfold.models.files.source import shard_map, shard_set
from kvfold.models.multimodal import head_names
from kvfold.models.storage.mappings import MAPPINGS


def checkpoint_files(entry: Path) -> list[Path]:
    """The files that hold the weights, given the first or their index."""
    if entry.suffix != ".json":
        return [entry.with_name(name) for name in shard_set(entry.name)]
    files = [entry.with_name(name) for name in sorted(set(shard_map(entry).values()))]
    for file in files:
        if not file.is_file():
            raise KvfoldError(File(file), f" is missing, though {entry.name} lists it")
    return files


def read_checkpoint(entry: Path) -> dict[str, Tensor]:
    """Every tensor but a draft head's, by name. Where there is an index, it alone says which file one comes from."""
    shards = {file.name: _read_file(file) for file in checkpoint_files(entry)}
    tensors: dict[str, Tensor] = {}
    if entry.suffix != ".json":
        for file, own in shards.items():
            if repeated := tensors.keys() & own.keys():
                raise KvfoldError(File(entry.with_name(file)), f" repeats {min(repeated)} from another shard")
            tensors |= own
        return {name: tensors[name] for name in tensors if not head_names([name])}
    for name, file in shard_map(entry).items():
        if name not in shards[file]:
            raise KvfoldError(File(entry.with_name(file)), f" lacks {name}, though {entry.name} places it there")
        tensors[name] = shards[file][name]
    return tensors


def head_files(entry: Path) -> list[Path]:
    """The files that may hold a draft head. A shard that holds nothing else need not be on disk."""
    names = set(shard_map(entry, head=True).values()) if entry.suffix == ".json" else shard_set(entry.name)
    return [file for file in map(entry.with_name, sorted(names)) if file.is_file()]


def read_head(entry: Path) -> dict[str, Tensor]:
    shards = map(_read_file, head_files(entry))
    return {short: shard[name] for shard in shards for name, short in head_names(shard).items()}


def read_files(files: Iterable[Path]) -> dict[str, Tensor]:
    return {name: tensor for file in files for name, tensor in _read_file(file).items()}


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A file's tensors and its metadata."""
    try:
        with safe_open(path, "pt") as file, open(path, "rb") as raw:
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
            return _remapped(tensors, MAPPINGS.map(raw, mmap.ACCESS_COPY)), file.metadata() or {}
    except (SafetensorError, OSError, RuntimeError, ValueError) as error:
        raise _damaged(path, error) from error


def _remapped(tensors: dict[str, Tensor], mapping: mmap.mmap) -> dict[str, Tensor]:
    """The same, in a mapping that we can let go of. The library has checked that they fill the file, in order."""
    start = len(mapping) - sum(tensor.nbytes for tensor in tensors.values())
    remapped = {}
    for name, tensor in tensors.items():
        size = tensor.nbytes
        data = torch.frombuffer(mapping, dtype=torch.uint8, count=size, offset=start) if size else None
        remapped[name] = tensor.clone() if data is None else data.view(tensor.dtype).view(tensor.shape)
        start += size
    return remapped


def _read_file(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        return read_safetensors(path)[0]
    try:
        # Files from before PyTorch 1.6 are not archives, and cannot be mapped.
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # unpickling a damaged file can raise anything
        raise _damaged(path, "it does not unpickle to plain tensors") from error
    if not isinstance(tensors, dict):
        raise _damaged(path, "it is not a state dict")
    return {name: value for name, value in tensors.items() if isinstance(name, str) and isinstance(value, Tensor)}


def _damaged(path: Path, reason: object) -> KvfoldError:
    return KvfoldError("cannot read ", File(path), f", which may be damaged or cut off: {reason}")
