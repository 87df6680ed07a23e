"""KL of each format from transformers in float32, over the second half of a text's first 2,048 tokens.

python -m benchmarks.accuracy TEXT_FILE [--chart docs/images/accuracy.svg]
"""

import argparse
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

import kvfold
from kvfold.cli.options import DEFAULT_MODEL
from kvfold.conversation.text import read_text
from kvfold.formats.catalog import KV_FORMATS
from kvfold.formats.weight_format import WEIGHT_FORMATS
from kvfold.measure.charts import chart
from kvfold.models import load_tokenizer

TOKENS = 2048
OUTLIER_HEADS = {"outliers in one KV head": 1, "outliers in all three": 3}


def fetch_model() -> Path:
    return Path(snapshot_download(DEFAULT_MODEL, allow_patterns=["model.safetensors", "*.json", "merges.txt"]))


def first_ids(model: str | Path, text: str, count: int = TOKENS) -> list[int]:
    return load_tokenizer(model).encode(text[: 100 * count])[:count]


def write_outlier_model(source: Path, target: Path, kv_heads: int = 1) -> Path:
    """SmolLM2 with the few huge key channels that Qwen2 has, on which other 4-bit caches collapse.

    In the first `kv_heads` heads of every layer, one RoPE pair of keys is 16 times larger, and its queries as much
    smaller. The slowest pair gets a bias of +200 and -120, which hardly turns over the context.
    """
    config = AutoConfig.from_pretrained(source, attention_bias=True, trust_remote_code=False)
    tensors = load_file(source / "model.safetensors")
    query_heads = kv_heads * config.num_attention_heads // config.num_key_value_heads
    for layer in range(config.num_hidden_layers):
        name = f"model.layers.{layer}.self_attn.{{}}_proj.{{}}".format
        for part in "qkvo":
            tensors[name(part, "bias")] = torch.zeros(len(tensors[name(part, "weight")]))
        tensors[name("k", "weight")].view(-1, config.head_dim, config.hidden_size)[:kv_heads, [27, 59]] *= 16
        tensors[name("q", "weight")].view(-1, config.head_dim, config.hidden_size)[:query_heads, [27, 59]] /= 16
        tensors[name("k", "bias")].view(-1, config.head_dim)[:kv_heads, [31, 63]] = torch.tensor([200.0, -120.0])
    config.save_pretrained(target)
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    shutil.copyfile(source / "generation_config.json", target / "generation_config.json")
    return target


def exact_logprobs(folder: Path, ids: list[int]) -> Tensor:
    """float64 [half of the tokens, vocab]."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, trust_remote_code=False)
    with torch.inference_mode():
        logits = model(torch.tensor([ids]), logits_to_keep=len(ids) // 2, use_cache=False).logits[0]
    return logits.double().log_softmax(-1)


def divergence(folder: Path, ids: list[int], exact: Tensor, weights: str | None, kv: str) -> tuple[float, float, int]:
    """The mean KL, the share of positions with the same likeliest token, and the weights' bytes."""
    with kvfold.LLM(folder, weights=weights, kv=kv, threads=torch.get_num_threads()) as llm:
        logits, size = llm.logits(ids, last=len(exact)), llm.stats().weight_bytes
    blocks = zip(exact.split(16), logits.split(16), strict=True)
    kl = sum(float((p.exp() * (p - q.double().log_softmax(-1))).sum()) for p, q in blocks) / len(exact)
    return kl, float((exact.argmax(-1) == logits.argmax(-1)).double().mean()), size


def draw(panels: dict[str, dict[str, dict[str, float]]], path: Path) -> None:
    """For each panel's title, series of KL by format. A dot plot, since bars have no zero on a log scale."""
    with chart(path, len(panels), f"{DEFAULT_MODEL}, positions 1,024 to 2,047") as all_axes:
        for axes, (title, series) in zip(all_axes, panels.items(), strict=True):
            for (label, values), look in zip(series.items(), ("o", "x", "+"), strict=False):
                axes.plot(list(values.values()), list(values), look, label=label, markersize=9, markeredgewidth=2)
            axes.set(title=title, xscale="log", xlabel="KL from float32 (lower is better)", ymargin=0.12)
            axes.xaxis.set_major_formatter(lambda value, _: f"{value:f}".rstrip("0"))
            axes.invert_yaxis()
            if len(series) > 1:
                axes.legend(loc="lower left")


def figure(kl: float) -> str:
    return np.format_float_positional(kl, precision=2, fractional=False)


def print_row(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path, help="UTF-8 text of at least 2,048 tokens")
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    plain = fetch_model()
    ids = first_ids(plain, read_text(args.text))
    if len(ids) < TOKENS:
        parser.error(f"{args.text} has only {len(ids)} tokens")

    exact = exact_logprobs(plain, ids)
    by_weights: dict[str, float] = {}
    print_row(["weights, with the int8 cache", "MB", "KL", "same top-1"])
    print_row(["---", *["---:"] * 3])
    for weights in WEIGHT_FORMATS:
        by_weights[weights], top1, size = divergence(plain, ids, exact, weights, "int8")
        print_row([weights, f"{size / 1e6:.1f}", figure(by_weights[weights]), f"{top1:.1%}"])

    by_cache: dict[str, dict[str, float]] = {label: {} for label in ("SmolLM2", *OUTLIER_HEADS)}
    print()
    print_row(["cache, with f32 weights", "same top-1", "KL", *(f"KL, {label}" for label in OUTLIER_HEADS)])
    print_row(["---", *["---:"] * 4])
    with tempfile.TemporaryDirectory() as scratch:
        variants = [write_outlier_model(plain, Path(scratch, str(heads)), heads) for heads in OUTLIER_HEADS.values()]
        models = [(plain, exact), *((folder, exact_logprobs(folder, ids)) for folder in variants)]
        for kv in KV_FORMATS:
            scores = [divergence(folder, ids, logprobs, "f32", kv) for folder, logprobs in models]
            for values, (kl, _, _) in zip(by_cache.values(), scores, strict=True):
                values[kv] = kl
            print_row([kv, f"{scores[0][1]:.1%}", *(figure(kl) for kl, _, _ in scores)])
    if args.chart:
        draw({"cache, with f32 weights": by_cache, "weights, with the int8 cache": {"SmolLM2": by_weights}}, args.chart)


if __name__ == "__main__":
    main()
