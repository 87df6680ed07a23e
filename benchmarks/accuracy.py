"""KL of each format from transformers in float32, over the second half of a text's first 2,048 tokens.

python -m benchmarks.accuracy TEXT_FILE [--chart docs/images/accuracy.svg]
"""

import argparse
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

import kvfold
from kvfold.cli.options import DEFAULT_MODEL
from kvfold.cli.text import read_text
from kvfold.formats.catalog import KV_FORMATS, WEIGHT_FORMATS
from kvfold.measure.charts import chart
from kvfold.models import load_tokenizer

TOKENS = 2048


def fetch_model() -> Path:
    return Path(snapshot_download(DEFAULT_MODEL, allow_patterns=["model.safetensors", "*.json", "merges.txt"]))


def write_outlier_model(source: Path, target: Path) -> Path:
    """SmolLM2 with the few huge key channels that Qwen2 has, on which other 4-bit caches collapse.

    One RoPE pair of every head's keys is 16 times larger, and its queries as much smaller. The slowest pair gets a bias
    of +200 and -120, which hardly turns over the context, so the model stays sound.
    """
    config = AutoConfig.from_pretrained(source, attention_bias=True, trust_remote_code=False)
    tensors = load_file(source / "model.safetensors")
    for layer in range(config.num_hidden_layers):
        name = f"model.layers.{layer}.self_attn.{{}}_proj.{{}}".format
        for part in "qkvo":
            tensors[name(part, "bias")] = torch.zeros(len(tensors[name(part, "weight")]))
        tensors[name("k", "weight")].view(-1, config.head_dim, config.hidden_size)[:, [27, 59]] *= 16
        tensors[name("q", "weight")].view(-1, config.head_dim, config.hidden_size)[:, [27, 59]] /= 16
        tensors[name("k", "bias")].view(-1, config.head_dim)[:, [31, 63]] = torch.tensor([200.0, -120.0])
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
    with kvfold.LLM(folder, weights=weights, kv=kv) as llm:
        logits, size = llm.logits(ids, last=len(exact)), llm.stats().weight_bytes
    blocks = zip(exact.split(16), logits.split(16), strict=True)
    kl = sum(float((p.exp() * (p - q.double().log_softmax(-1))).sum()) for p, q in blocks) / len(exact)
    return kl, float((exact.argmax(-1) == logits.argmax(-1)).double().mean()), size


def draw(panels: dict[str, dict[str, dict[str, float]]], path: Path) -> None:
    """For each panel's title, series of KL by format. A dot plot, since bars have no zero on a log scale."""
    with chart(path, len(panels), f"{DEFAULT_MODEL}, positions 1,024 to 2,047") as all_axes:
        for axes, (title, series) in zip(all_axes, panels.items(), strict=True):
            for (label, values), look in zip(series.items(), ("o", "x"), strict=False):
                axes.plot(list(values.values()), list(values), look, label=label, markersize=9, markeredgewidth=2)
            axes.set(title=title, xscale="log", xlabel="KL from float32 (lower is better)", ymargin=0.12)
            axes.invert_yaxis()
            axes.legend()


def print_row(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path, help="UTF-8 text of at least 2,048 tokens")
    parser.add_argument("--calibrated", type=Path, help="also score this folder from `kvfold convert --calibrate`")
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    plain = fetch_model()
    ids = load_tokenizer(plain).encode(read_text(args.text)[: 100 * TOKENS])[:TOKENS]
    if len(ids) < TOKENS:
        parser.error(f"{args.text} has only {len(ids)} tokens")

    exact = exact_logprobs(plain, ids)
    by_weights: dict[str, float] = {}
    print_row(["weights, with the int8 cache", "MB", "KL", "same top-1"])
    print_row(["---", *["---:"] * 3])
    calibrated = [("int4, calibrated", args.calibrated, None)] if args.calibrated else []
    for label, folder, weights in [*((name, plain, name) for name in WEIGHT_FORMATS), *calibrated]:
        by_weights[label], top1, size = divergence(folder, ids, exact, weights, "int8")
        print_row([label, f"{size / 1e6:.1f}", f"{by_weights[label]:.2g}", f"{top1:.1%}"])

    by_cache: dict[str, dict[str, float]] = {"SmolLM2": {}, "with outlier keys": {}}
    print()
    print_row(["cache, with f32 weights", "KL", "same top-1", "KL with outliers", "same top-1"])
    print_row(["---", *["---:"] * 4])
    with tempfile.TemporaryDirectory() as scratch:
        outliers = write_outlier_model(plain, Path(scratch))
        models = (plain, exact), (outliers, exact_logprobs(outliers, ids))
        for kv in KV_FORMATS:
            cells = [kv]
            for values, (folder, logprobs) in zip(by_cache.values(), models, strict=True):
                values[kv], top1, _ = divergence(folder, ids, logprobs, "f32", kv)
                cells += [f"{values[kv]:.2g}", f"{top1:.1%}"]
            print_row(cells)
    if args.chart:
        draw({"cache, with f32 weights": by_cache, "weights, with the int8 cache": {"SmolLM2": by_weights}}, args.chart)


if __name__ == "__main__":
    main()
