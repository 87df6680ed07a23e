"""Checkpoints that other programs quantized. Each scheme's file says where it puts a matrix's codes and scales."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

from kvfold.errors import Detail, KvfoldError
from kvfold.models.compute.spec import ModelSpec
from kvfold.models.config import Config
from kvfold.models.files.quantized import awq, compressed_tensors, fp4, fp8, gptq, mlx, mlx_layout
from kvfold.models.files.quantized.unread import Importer, Unread
from kvfold.models.multimodal import text_names
from kvfold.models.storage.stored import StoredMatrix

_METHODS: Mapping[str, Callable[[Config], Importer]] = {
    "awq": awq.importer,
    "compressed-tensors": compressed_tensors.importer,
    "fp8": fp8.importer,
    "gptq": gptq.importer,
    "mxfp4": fp4.importer,
}
# These say how another program would round activations, keys and values. kvfold measures its own scales as it runs.
_RUN_TIME = (
    "activation_scale",
    ".input_global_scale",
    *(f".{what}_{kind}" for what in ("input", "output", "q", "k", "v", "kv") for kind in ("scale", "zero_point")),
)


@dataclass(frozen=True)
class Scheme:
    name: str
    importer: Importer


def read_scheme(config: Config) -> Scheme | None:
    """How config.json says that the weights are quantized, or None if they are floats. Other schemes are errors."""
    method = config.section("quantization_config").fields.get("quant_method")
    known = isinstance(method, str) and method in _METHODS
    if config.has("quantization") and (known or method is None):  # MLX may leave the original's section behind
        return Scheme("mlx", mlx.importer(config.section("quantization")))
    if known:
        return Scheme(str(method), _METHODS[str(method)](config.section("quantization_config")))
    if config.has("bigdl_transformers_low_bit"):
        method = "ipex-llm"
    elif not config.has("quantization_config"):
        return None
    raise KvfoldError(
        f"this checkpoint is quantized with {method or 'bitsandbytes or an unnamed scheme'}, "
        "which kvfold does not read",
        Detail(f" (it reads only {', '.join(_METHODS)} and MLX)"),
        ": use the float or bfloat16 model that it was made from",
    )


def import_tensors(
    scheme: Scheme | None, tensors: Mapping[str, Tensor], spec: ModelSpec
) -> dict[str, StoredMatrix | Tensor]:
    """The text model's tensors as a float checkpoint would name and shape them, each matrix in place of its pieces."""
    named = {mlx_layout.plain_name(short): tensors[name] for name, short in text_names(tensors).items()}
    if scheme is None:
        if packed := next((name for name in named if name.endswith((".qweight", ".weight_packed"))), None):
            raise KvfoldError(f"the checkpoint has {packed}, but config.json has no quantization_config to read it by")
        return mlx_layout.restore(named, spec)
    unread = Unread({name: tensor for name, tensor in named.items() if not name.endswith(_RUN_TIME)}, spec)
    matrices = dict(scheme.importer(unread))
    for name in unread.tensors:
        module, _, piece = name.rpartition(".")
        if not piece.endswith("bias") and (name in matrices or f"{module}.weight" in matrices):
            raise KvfoldError(f"{name} is no part of {scheme.name} as kvfold implements it, and may change {module}")
    return mlx_layout.restore({**unread.tensors, **matrices}, spec)
