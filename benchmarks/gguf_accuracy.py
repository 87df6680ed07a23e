"""For each GGUF of a Llama: the KL from transformers on that file's own numbers, and its size in memory.

python -m benchmarks.gguf_accuracy TEXT_FILE MODEL.gguf ... [--original NAME]
"""

import argparse
from pathlib import Path

import gguf
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.accuracy import divergence, first_ids
from kvfold.cli.options import DEFAULT_MODEL
from kvfold.conversation.text import read_text

TOKENS = 512


def exact_logprobs(path: Path, original: str, ids: list[int]) -> Tensor:
    """float64 [half of the tokens, vocab]. The library reads the file, and the config is the original's."""
    config = AutoConfig.from_pretrained(original, trust_remote_code=False)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers), {}
    head_dim = model.model.layers[0].self_attn.head_dim
    for name, _ in model.named_parameters():
        theirs = stored[names.get_name(name, (".weight", ".bias"))]
        tensors[name] = torch.tensor(gguf.dequantize(theirs.data, theirs.tensor_type))
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            tensors[name] = tensors[name].unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
    model = type(model).from_pretrained(None, config=config, state_dict=tensors, dtype=torch.float32)
    with torch.inference_mode():
        logits = model(torch.tensor([ids]), logits_to_keep=len(ids) // 2, use_cache=False).logits[0]
    return logits.double().log_softmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--original", default=DEFAULT_MODEL, help="the model that the files were converted from")
    args = parser.parse_args()
    ids = first_ids(args.original, read_text(args.text), TOKENS)
    print("| file | MB | in memory | KL | same top-1 |\n| --- | ---: | ---: | ---: | ---: |")
    for path in args.files:
        kl, top1, held = divergence(path, ids, exact_logprobs(path, args.original, ids), None, "f16")
        size = path.stat().st_size
        print(f"| {path.stem} | {size / 1e6:,.1f} | {held / size:.3f}x | {kl:.5f} | {top1:.1%} |", flush=True)


if __name__ == "__main__":
    main()
