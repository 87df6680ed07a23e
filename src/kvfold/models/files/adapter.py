"""A PEFT LoRA adapter, merged into its base's matrices a block of rows at a time, as they are read."""

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from kvfold.errors import File, KvfoldError
from kvfold.formats.weight_format import F32
from kvfold.formats.weights import Quantized
from kvfold.models.compute.entries import TableEntry
from kvfold.models.compute.matrix import Unpacked
from kvfold.models.compute.spec import EMBEDDING, HEAD, ModelSpec
from kvfold.models.config import Config, read_json
from kvfold.models.files.checkpoint import read_checkpoint
from kvfold.models.files.source import ADAPTER_CONFIG
from kvfold.models.multimodal import text_names
from kvfold.models.storage.mapped import rows_of
from kvfold.models.storage.stored import StoredMatrix

_ENDS = (f"{EMBEDDING}.weight", f"{HEAD}.weight")
_PIECE = re.compile(r"(.+)\.(lora_[AB]\.weight|lora_embedding_[AB]|base_layer\.weight)")
# PEFT adds a field for each new variant of LoRA, so any that is set and is not one of these is refused.
_READ = {"peft_type", "bias", "init_lora_weights", "lora_alpha", "alpha_pattern", "use_rslora"}
_SHOWN_BY_TENSORS = {"r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
_ABOUT_THE_FILE = {"base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version", "inference_mode"}
_ABOUT_TRAINING = {"lora_dropout", "eva_config", "runtime_config", "megatron_core", "qalora_group_size"}


def read_adapter_config(folder: Path) -> Config:
    """Anything but plain LoRA is an error."""
    config = Config(read_json(folder / ADAPTER_CONFIG), ADAPTER_CONFIG)
    config.choice("peft_type", "LORA")
    config.choice("bias", "none")
    config.choice("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")  # others change the base too
    known = _READ | _SHOWN_BY_TENSORS | _ABOUT_THE_FILE | _ABOUT_TRAINING
    for field, value in config.fields.items():
        if value and field not in known:
            raise config.error(field, "kvfold merges only plain LoRA, so merge this adapter with PEFT")
    return config


def merge_adapter(file: Path, base: Mapping[str, Unpacked], spec: ModelSpec) -> dict[str, Unpacked]:
    """`base` has the text model's names, and `file` holds the adapter's tensors."""
    config, modules = read_adapter_config(file.parent), _modules(file)
    names = text_names(f"{module}.weight" for module in modules)
    tensors = dict(base)
    tables = {entry.name for entry in spec.outline.entries if isinstance(entry, TableEntry)}
    # A tied head and embedding are adapted apart, so each needs its own name.
    tied = [tensors[name] for name in _ENDS if name in tensors] if spec.tied else []
    if len(tied) == 1:
        tensors |= dict.fromkeys(_ENDS, tied[0])
    for original, name in names.items():
        if name not in tensors:
            raise KvfoldError(f"the adapter changes {name}, which its base model lacks")
        # PEFT saves an embedding or a head whole if it adapts it, since the vocabulary may have grown.
        if (whole := modules[original.removesuffix(".weight")].pop("base_layer.weight", None)) is not None:
            tensors |= dict.fromkeys(_ENDS if len(tied) == 1 and name in _ENDS else [name], whole)
    for original, name in names.items():
        module = original.removesuffix(".weight")
        left, right = _factors(module, modules[module], tuple(tensors[name].shape))
        if name in tables:  # whose rows are merged for as long as the model runs
            left, right = left.clone(), right.clone()
        tensors[name] = _merged(name, tensors[name], left, right, _scale(config, module, rank=len(right)))
    return tensors


def _modules(file: Path) -> dict[str, dict[str, Tensor]]:
    """The adapter's tensors, by module and then by piece."""
    modules: dict[str, dict[str, Tensor]] = {}
    for name, tensor in read_checkpoint(file).items():
        found = _PIECE.fullmatch(name.removeprefix("base_model.model."))
        if found is None or not tensor.is_floating_point():
            raise KvfoldError(File(file), f" has {name}, which is no part of plain LoRA: merge this adapter with PEFT")
        modules.setdefault(found[1], {})[found[2]] = tensor
    if not modules:
        raise KvfoldError(File(file), " holds no tensors")
    return modules


def _factors(module: str, pieces: Mapping[str, Tensor], shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """[rows, rank] and [rank, columns]."""
    left = right = torch.empty(0)
    if pieces.keys() == {"lora_A.weight", "lora_B.weight"}:
        left, right = pieces["lora_B.weight"], pieces["lora_A.weight"]
    elif pieces.keys() == {"lora_embedding_A", "lora_embedding_B"}:
        left, right = (torch.atleast_2d(pieces[f"lora_embedding_{side}"]).mT for side in "AB")
    if left.dim() == right.dim() == 2 and left.shape[1] == len(right) > 0 and (len(left), right.shape[1]) == shape:
        return left, right
    shapes = {piece: list(tensor.shape) for piece, tensor in pieces.items()}
    raise KvfoldError(f"the adapter has {shapes} for {module}, which is not an A and a B for a matrix of {list(shape)}")


def _scale(config: Config, module: str, rank: int) -> float:
    alphas, alpha = config.section("alpha_pattern"), config.number("lora_alpha", 8, may_be_zero=True)
    for pattern in alphas.fields:
        try:
            if re.match(rf"(.*\.)?({pattern})$", module):
                alpha = alphas.number(pattern, may_be_zero=True)
                break
        except re.error as error:
            raise alphas.error(pattern, f"it is not a regular expression: {error}") from error
    return float(alpha / rank ** (0.5 if config.flag("use_rslora") else 1))


def _merged(name: str, base: Unpacked, left: Tensor, right: Tensor, scale: float) -> StoredMatrix:
    if isinstance(base, Tensor) and (not base.is_floating_point() or base.itemsize == 1):
        raise KvfoldError(f"{name} is {base.dtype}, but config.json names no quantization to read it by")

    def read(rows: Tensor) -> Quantized:
        floats = rows_of(base, rows).float() if isinstance(base, Tensor) else base.floats(rows)
        return Quantized(F32, base.shape[1], torch.addmm(floats, left[rows].float(), right.float(), alpha=scale))

    return StoredMatrix(F32, tuple(base.shape), read)
