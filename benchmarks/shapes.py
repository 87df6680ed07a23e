"""Write a model of a published shape with random weights, for `kvfold bench --model FOLDER`.

python -m benchmarks.shapes NAME FOLDER
"""

import argparse
import json
from pathlib import Path

import torch

from kvfold.models import parse_spec
from kvfold.models.compute.entries import FloatEntry
from kvfold.models.families import qwen3_5

SHAPES = {
    "baichuan2-7b": {
        "model_type": "baichuan",
        "vocab_size": 125_696,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 4096,
    },
    # A slice has four of a model's layers, and as much of its vocabulary, so that the head keeps its share of the work.
    "qwen2.5-7b-slice": {
        "model_type": "qwen2",
        "vocab_size": 21_760,
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 4,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
    },
    "qwen3-30b-a3b-slice": {
        "model_type": "qwen3_moe",
        "vocab_size": 12_672,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 4,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "gemma-4-e2b": {
        "model_type": "gemma4_text",
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_hidden_layers": 35,
        "num_key_value_heads": 1,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0,
    },
}


def write_shape(name: str, folder: Path) -> None:
    """The matrices are overlapping views of one random block, so the file is small. Each is packed on its own."""
    block = (torch.randn(2**23, generator=torch.Generator().manual_seed(0)) * 0.02).bfloat16()
    spec = parse_spec(SHAPES[name])
    head = qwen3_5.head_of(spec)
    entries = (*spec.outline.entries, *(() if head is None else head.outline.entries))
    tensors = {
        entry.name: torch.full(entry.shape, 0.5)
        if isinstance(entry, FloatEntry)
        else block.as_strided(entry.shape, (4099, 17, 1)[-len(entry.shape) :], index * 64)
        for index, entry in enumerate(entries)
    }
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(tensors, folder / "pytorch_model.bin")
    (folder / "config.json").write_text(json.dumps(SHAPES[name]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    write_shape(options.name, options.folder)


if __name__ == "__main__":
    main()
