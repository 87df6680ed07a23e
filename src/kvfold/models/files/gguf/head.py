"""Qwen3.5's draft head, which a GGUF holds as one more block after the model's layers."""

from collections.abc import Mapping
from dataclasses import replace

from kvfold.models.compute.head_spec import HeadSpec
from kvfold.models.compute.matrix import Named
from kvfold.models.compute.spec import LAYER
from kvfold.models.files.gguf.architectures import Architecture
from kvfold.models.files.gguf.header import FileTensor
from kvfold.models.files.gguf.keys import Fields
from kvfold.models.files.gguf.tensors import checkpoint_tensors

_NEXTN = {
    "mtp.fc": "eh_proj",
    "mtp.pre_fc_norm_embedding": "enorm",
    "mtp.pre_fc_norm_hidden": "hnorm",
    "mtp.norm": "shared_head_norm",
}
_COPIES = ("nextn.embed_tokens.", "nextn.shared_head_head.")  # of matrices that the head shares with the model


def model_tensors(tensors: Mapping[str, FileTensor], config: Fields) -> dict[str, FileTensor]:
    """All but a head's and an assistant's clusters, which may then be faulty or of any type."""
    spare = "masked_embd_", *([f"blk.{config['num_hidden_layers']}."] if config.get("mtp_num_hidden_layers") else [])
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(spare)}


def head_tensors(
    tensors: Mapping[str, FileTensor], architecture: Architecture, config: Fields, spec: HeadSpec
) -> dict[str, Named]:
    """As `checkpoint_tensors`. It is empty if the file has no such block."""
    layer = config["num_hidden_layers"]
    block, prefix = f"blk.{layer}.", LAYER.format(layer)
    own = {name: tensor for name, tensor in tensors.items() if name.startswith(block)}
    if not own:
        return {}
    own = {name: own[name] for name in own if not name.startswith(tuple(block + copy for copy in _COPIES))}
    names = {**architecture.names, **{ours: f"{block}nextn.{theirs}" for ours, theirs in _NEXTN.items()}}
    found = checkpoint_tensors(own, replace(architecture, names=names), config, replace(spec, layer_prefix=prefix))
    return {name.replace(prefix, spec.layer_prefix.format(0)): tensor for name, tensor in found.items()}
