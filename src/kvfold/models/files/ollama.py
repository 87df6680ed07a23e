"""The models that Ollama has pulled, which are named as `ollama:llama3.2:1b`. Nothing is ever written there.

manifests/<host>/<namespace>/<model>/<tag>    JSON that lists the model's layers
blobs/sha256-<digest>                         a layer: the weights as one GGUF, or a part of the Modelfile
"""

import json
import os
import re
from pathlib import Path
from typing import Any

from kvfold.errors import File, KvfoldError
from kvfold.models.config import read_json
from kvfold.models.files import hub
from kvfold.models.files.modelfile import Modelfile

PREFIX = "ollama:"
STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")  # a user's own, and the Linux service's
_LAYER = "application/vnd.ollama.image."


def manifests() -> dict[str, Path]:
    """Each model's manifest, by the name that `ollama list` gives it, after the prefix."""
    found: dict[str, Path] = {}
    for store in filter(None, (os.environ.get("OLLAMA_MODELS"), *STORES)):
        if os.path.isdir(root := Path(os.path.expanduser(store), "manifests")):
            for path in sorted(filter(os.path.isfile, root.glob("*/*/*/[!.]*"))):
                found.setdefault(PREFIX + _name(path), path)
    return found


def find(source: object) -> Path | None:
    """The manifest of the model that `source` names, or None if it means a path or a model on the hub.

    As in Ollama, case does not matter, and the tag is `latest` if it is left out. The prefix may be left out too,
    unless the hub's cache has a model of that name.
    """
    if not isinstance(source, str) or os.path.exists(os.path.expanduser(source)):
        return None
    name = source.removeprefix(PREFIX)
    known = {each.removeprefix(PREFIX).lower(): path for each, path in manifests().items()}
    manifest = known.get(name.lower(), known.get(f"{name.lower()}:latest"))
    if source.startswith(PREFIX) or re.fullmatch(r"[\w.-]+:[\w.-]+", name):
        if manifest is None:
            raise KvfoldError(f"Ollama has not pulled {name}: `kvfold models` lists what it has")
        return manifest
    return None if manifest is None or hub.all_snapshots(hub.without_host(name).partition(":")[0]) else manifest


def weights(manifest: Path) -> Path:
    layers = _layers(manifest)
    if "adapter" in layers:
        raise KvfoldError("this Ollama model has an adapter, which kvfold does not merge into a GGUF")
    if "model" not in layers:
        raise KvfoldError("this Ollama model has no GGUF: it runs in the cloud, or on Ollama's MLX engine")
    if not os.path.isfile(blob := _blob(manifest, layers["model"])):
        raise KvfoldError("the weights of this Ollama model are missing: pull it again")
    return blob


def modelfile(manifest: Path) -> Modelfile:
    layers = _layers(manifest) | {"config": read_json(manifest).get("config")}

    def read(kind: str, parse: Any = str) -> Any:
        if not isinstance(layers.get(kind), dict):
            return None
        try:
            return parse(_blob(manifest, layers[kind]).read_bytes().decode("utf-8-sig"))
        except (OSError, ValueError, RecursionError) as error:
            raise KvfoldError(f"the {kind} of this Ollama model cannot be read: pull or create it again") from error

    defaults = {
        "system": read("system"),
        "messages": read("messages", json.loads),
        "parameters": read("params", json.loads),
    }
    config = read("config", json.loads)
    renderer = str(config.get("renderer") or "") if isinstance(config, dict) else ""
    projector = _blob(manifest, layers["projector"]) if "projector" in layers else None
    return Modelfile(
        name=_name(manifest), template=read("template") or "", renderer=renderer, projector=projector, defaults=defaults
    )


def stated_size(manifest: Path) -> int:
    return sum(size for layer in _listed(manifest) if isinstance(size := layer.get("size"), int))


def _name(manifest: Path) -> str:
    model = re.sub(r"^registry\.ollama\.ai/(library/)?", "", "/".join(manifest.parts[-4:-1]))
    return f"{model}:{manifest.name}"


def _blob(manifest: Path, layer: Any) -> Path:
    if not re.fullmatch(r"sha256[:-][0-9a-f]{64}", digest := str(layer.get("digest"))):
        raise KvfoldError(File(manifest), f" is damaged: {digest!r:.80} is not a digest")
    return manifest.parents[4] / "blobs" / digest.replace(":", "-")


def _layers(manifest: Path) -> dict[str, Any]:
    return {str(layer.get("mediaType")).removeprefix(_LAYER): layer for layer in _listed(manifest)}


def _listed(manifest: Path) -> list[dict[str, Any]]:
    layers = read_json(manifest).get("layers") or []
    if not isinstance(layers, list) or not all(isinstance(layer, dict) for layer in layers):
        raise KvfoldError(File(manifest), " is damaged: its layers must be a list of objects")
    return layers
