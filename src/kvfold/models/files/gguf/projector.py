"""A vision tower in a GGUF: an `mmproj` file beside the model's, or Ollama's, which is in the model's own."""

import re
from collections.abc import Iterable, Mapping
from math import isqrt
from pathlib import Path
from typing import Any

from kvfold.errors import File, KvfoldError
from kvfold.models.compute.matrix import Unpacked, naming
from kvfold.models.config import Config
from kvfold.models.files import hub
from kvfold.models.files.gguf.blocks import stored_matrix
from kvfold.models.files.gguf.header import Contents, read_set
from kvfold.models.files.tower_names import TowerFiles, renamed
from kvfold.models.progress import Progress
from kvfold.models.storage.mapped import Watch

# For each of the text model's architectures: its projector's type, and the checkpoint's model_type.
_KINDS = {
    "llama": ("idefics3", "idefics3"),
    "gemma3": ("gemma3", "gemma3"),
    "gemma4": ("gemma4v", "gemma4"),
    "qwen35": ("qwen3vl_merger", "qwen3_5"),
    "qwen35moe": ("qwen3vl_merger", "qwen3_5_moe"),
}
_SNAPSHOT = re.compile(r"(.*/models--([^/]+)/snapshots/([^/]+))/")


def find_tower(
    path: Path, metadata: Mapping[str, Any], projector: Path | None, progress: Progress | None = None
) -> TowerFiles | None:
    """For the model at `path`. `projector` is the file that Ollama's manifest names."""
    if (architecture := str(metadata.get("general.architecture"))) not in _KINDS:
        return None
    if architecture == "llama" and "<fake_token_around_image>" not in metadata.get("tokenizer.ggml.tokens", ()):
        return None  # it is not SmolVLM
    kind, family = _KINDS[architecture]
    watch, own = Watch([path]), read_set(path)
    if any(name.startswith("v.") for name in own.tensors):
        return _tower(File(path), own, f"{architecture}.", family, watch)

    def fits(clip: Contents) -> bool:
        if any(".deepstack." in name for name in clip.tensors):  # Qwen3-VL's, which has the same type
            return False
        stated = clip.metadata.get("clip.vision.projector_type", clip.metadata.get("clip.projector_type"))
        return (stated, clip.metadata.get("clip.vision.projection_dim")) == (
            kind,
            metadata.get(f"{architecture}.embedding_length"),
        )

    opened = [(each, Watch([each]), read_set(each)) for each in ([projector] if projector else _beside(path, progress))]
    fitting = [each for each in opened if fits(each[2])]
    if len({each[2].metadata.get("general.name") for each in fitting}) > 1:  # of different models
        names = ", ".join(each[0].name for each in fitting)
        if not (
            fitting := [
                each for each in fitting if each[2].metadata.get("general.name") == metadata.get("general.name")
            ]
        ):
            raise KvfoldError(f"any of {names} could be this model's: put it in a folder with only its own")
    return next((_tower(File(file), clip, "clip.", family, watch) for file, watch, clip in fitting), None)


def _beside(path: Path, progress: Progress | None) -> list[Path]:
    """The best first. For a model from the hub, one is downloaded if there is none."""
    in_cache = _SNAPSHOT.match(path.absolute().as_posix())
    folder = Path(in_cache[1]) if in_cache else path.parent
    if (found := _projectors(each.name for each in folder.iterdir() if each.is_file())) or not in_cache:
        return [folder / name for name in found]
    repo = in_cache[2].replace("--", "/")
    sizes = hub.known_files(repo, in_cache[3], path.absolute().relative_to(folder).as_posix()) or {}
    return hub.download(repo, in_cache[3], {name: sizes[name] for name in _projectors(sizes)[:1]}, progress)


def _projectors(names: Iterable[str]) -> list[str]:
    found = (name for name in names if re.fullmatch(r"[^/]*mmproj[^/]*\.gguf", name, re.IGNORECASE))
    return sorted(found, key=lambda name: ("f16" not in name.lower(), name))


def _tower(name: File, contents: Contents, prefix: str, family: str, watch: Watch) -> TowerFiles:
    with naming(name):
        tensors = renamed(
            {
                name: stored_matrix(each)
                for name, each in contents.tensors.items()
                if name.startswith(("v.", "mm.", "model.vision_tower."))
            }
        )
        prefix += "vision."
        keys = Config(
            {key.removeprefix(prefix): x for key, x in contents.metadata.items() if key.startswith(prefix)},
            None,
            "its metadata",
        )
        if lacking := {"v.position_embd.weight", "v.blk.0.ffn_up.weight"} - tensors.keys():
            raise KvfoldError(f"it lacks {min(lacking)}")
        config, processor = _configs(keys, tensors)
    if family == "gemma4":  # whose tower scales the pixels itself
        processor = {}
    return TowerFiles(
        config=config | {"model_type": family}, processor=processor, tensors=tensors, is_gguf=True, watch=watch
    )


def _configs(keys: Config, tensors: Mapping[str, Unpacked]) -> tuple[dict[str, Any], dict[str, Any]]:
    """With the fields of every family, each of which reads its own."""
    hidden, heads, layers = (keys.size(key) for key in ("embedding_length", "attention.head_count", "block_count"))
    patch, positions = keys.size("patch_size"), tensors["v.position_embd.weight"].shape[-2:][0]
    eps, side = keys.number("attention.layer_norm_epsilon", 1e-6), isqrt(positions)
    vision = {
        "hidden_size": hidden,
        "intermediate_size": max(tensors["v.blk.0.ffn_up.weight"].shape),
        "head_dim": hidden // heads,
        "patch_size": patch,
        "image_size": keys.size("image_size", side * patch),
        "spatial_merge_size": keys.size("spatial_merge_size", 2),
        "use_clipped_linears": "v.blk.0.attn_q.input_min" in tensors,
        "standardize": "v.std_bias" in tensors,
        **dict.fromkeys(("num_attention_heads", "num_heads"), heads),
        **dict.fromkeys(("num_hidden_layers", "depth"), layers),
        **dict.fromkeys(("layer_norm_eps", "rms_norm_eps"), eps),
        **dict.fromkeys(("num_position_embeddings", "position_embedding_size"), positions),
    }
    merge = keys.size("projector.scale_factor", 4)
    processor = {name: keys.fields[name] for name in ("image_mean", "image_std") if keys.has(name)}
    if keys.has("preproc_image_size"):
        processor["size"] = {"longest_edge": keys.size("preproc_image_size")}
    return {"vision_config": vision, "scale_factor": merge, "mm_tokens_per_image": (side // merge) ** 2}, processor
