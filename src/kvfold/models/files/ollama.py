"""The models that Ollama has pulled, which are named as `ollama:llama3.2:1b`.

manifests/<host>/<namespace>/<model>/<tag>    JSON that lists the model's layers
blobs/sha256-<digest>                         a layer; the weights are one GGUF
"""

import os
import re
from pathlib import Path
from typing import Any

from kvfold.errors import File, KvfoldError
from kvfold.models.config import read_json

PREFIX = "ollama:"
STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")  # a user's own, and the Linux service's
_LAYER = "application/vnd.ollama.image."


def manifests() -> dict[str, Path]:
    """Each model's manifest, by the name that `ollama list` gives it, after the prefix."""
    found: dict[str, Path] = {}
    for store in filter(None, (os.environ.get("OLLAMA_MODELS"), *STORES)):
        if os.path.isdir(root := Path(os.path.expanduser(store), "manifests")):
            for path in sorted(filter(os.path.isfile, root.glob("*/*/*/[!.]*"))):
                model = path.parent.relative_to(root).as_posix()
                model = re.sub(r"^registry\.ollama\.ai/(library/)?", "", model)
                found.setdefault(f"{PREFIX}{model}:{path.name}", path)
    return found


def find(name: str) -> Path:
    """The GGUF of a model. As in Ollama, case does not matter, and the tag is `latest` if it is left out."""
    known = {each.lower(): path for each, path in manifests().items()}
    if (manifest := known.get(name.lower(), known.get(f"{name.lower()}:latest"))) is None:
        raise KvfoldError(f"Ollama has not pulled {name.removeprefix(PREFIX)}: `kvfold models` lists what it has")
    return weights(manifest)


def weights(manifest: Path) -> Path:
    layers = {str(layer.get("mediaType")).removeprefix(_LAYER): layer for layer in _layers(manifest)}
    if "adapter" in layers:
        raise KvfoldError("this Ollama model has an adapter, which kvfold does not merge into a GGUF")
    if "model" not in layers:
        raise KvfoldError("this Ollama model has no GGUF: it runs in the cloud, or on Ollama's MLX engine")
    if not re.fullmatch(r"sha256[:-][0-9a-f]{64}", digest := str(layers["model"].get("digest"))):
        raise KvfoldError(File(manifest), f" is damaged: {digest!r:.80} is not a digest")
    blob = manifest.parents[4] / "blobs" / digest.replace(":", "-")
    if not os.path.isfile(blob):
        raise KvfoldError("the weights of this Ollama model are missing: pull it again")
    return blob


def stated_size(manifest: Path) -> int:
    return sum(size for layer in _layers(manifest) if isinstance(size := layer.get("size"), int))


def _layers(manifest: Path) -> list[dict[str, Any]]:
    layers = read_json(manifest).get("layers") or []
    if not isinstance(layers, list) or not all(isinstance(layer, dict) for layer in layers):
        raise KvfoldError(File(manifest), " is damaged: its layers must be a list of objects")
    return layers
