"""An encoder's GGUF, in a checkpoint's terms."""

import re
from collections.abc import Mapping

from kvfold.errors import KvfoldError
from kvfold.models.compute.encoder_spec import POSITIONS, TYPES, WORDS
from kvfold.models.compute.matrix import Unpacked, naming
from kvfold.models.files.gguf.blocks import stored_matrix
from kvfold.models.files.gguf.header import Contents, FileTensor
from kvfold.models.files.gguf.keys import Fields, Keys

_TABLES = {"token_embd": WORDS, "token_types": TYPES, "position_embd": POSITIONS}
# For each architecture: the checkpoint's name for a layer, and for each of the file's modules.
ENCODER_NAMES = {
    "bert": (
        "encoder.layer",
        _TABLES
        | {
            "token_embd_norm": "embeddings.LayerNorm",
            "attn_q": "attention.self.query",
            "attn_k": "attention.self.key",
            "attn_v": "attention.self.value",
            "attn_output": "attention.output.dense",
            "attn_output_norm": "attention.output.LayerNorm",
            "ffn_up": "intermediate.dense",
            "ffn_down": "output.dense",
            "layer_output_norm": "output.LayerNorm",
            "cls": "pooler.dense",
            "cls.output": "classifier",
        },
    ),
    "nomic-bert": (
        "encoder.layers",
        _TABLES
        | {
            "token_embd_norm": "emb_ln",
            "attn_qkv": "attn.Wqkv",
            "attn_output": "attn.out_proj",
            "attn_output_norm": "norm1",
            "ffn_up": "mlp.fc11",
            "ffn_gate": "mlp.fc12",
            "ffn_down": "mlp.fc2",
            "layer_output_norm": "norm2",
        },
    ),
}
_NAME = re.compile(r"(?:blk\.(\d{1,9})\.)?(.+)(\.weight|\.bias)", re.DOTALL)


def encoder_config(contents: Contents, architecture: str) -> Fields:
    """An XLM-R is a BERT here, since the converter has cut its table of positions to start at 0."""
    keys, tensors = Keys(contents, architecture), contents.tensors
    if lacking := {"token_embd.weight", "token_types.weight"} - tensors.keys():
        raise KvfoldError(f"it lacks {min(lacking)}, so it is not a whole model")
    keys.choice("attention.causal", False)
    config: Fields = {
        "model_type": architecture.replace("-", "_"),
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "type_vocab_size": len(tensors["token_types.weight"].rows),
        "hidden_size": keys.size("embedding_length"),
        "num_hidden_layers": keys.layers,
        "intermediate_size": keys.size("feed_forward_length"),
        "num_attention_heads": keys.size("attention.head_count"),
        "max_position_embeddings": keys.size("context_length"),
        "layer_norm_eps": keys.number("attention.layer_norm_epsilon"),
        "rope_theta": keys.number("rope.freq_base", 1000),
    }
    if not (head := {"cls.weight", "cls.output.weight"} & tensors.keys()):
        return config
    if len(head) < 2:
        raise KvfoldError("its converter left out the pooler, without which its scores are wrong: use the safetensors")
    return config | {
        "architectures": ["BertForSequenceClassification"],
        "num_labels": len(tensors["cls.output.weight"].rows),
    }


def encoder_tensors(tensors: Mapping[str, FileTensor], architecture: str) -> dict[str, Unpacked]:
    (layers, names), found = ENCODER_NAMES[architecture], dict[str, Unpacked]()
    for name, tensor in tensors.items():
        if not (parsed := _NAME.fullmatch(name)) or parsed[2] not in names:
            raise KvfoldError(f"it has a tensor {name!r:.100}, which kvfold's {architecture} has no place for")
        with naming(name):
            matrix = stored_matrix(tensor)
        if parsed[3] == ".weight" and parsed[2] in ("token_types", "cls.output"):  # a lone row has lost its axis
            matrix = matrix.take_rows(matrix.row_numbers().view(-1))
        found[(f"{layers}.{parsed[1]}." if parsed[1] else "") + names[parsed[2]] + parsed[3]] = matrix
    return found
