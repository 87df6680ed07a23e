"""The GPU benchmarks that gpu_check.py runs, on random numbers of Qwen2.5-7B's shape. Prints a JSON line for each.

python benchmarks/gpu_speed.py SCRATCH_FOLDER [--toy]
"""

import argparse
import json
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModelForCausalLM, Qwen2Config, StoppingCriteria, StoppingCriteriaList

import kvfold
from kvfold.formats import pages as codec
from kvfold.formats.catalog import KV_FORMATS, PAGE
from kvfold.formats.layout import PageLayout
from kvfold.kernels import get_backend
from kvfold.kernels.batch import Batch, Pages
from kvfold.kernels.instructions import Attend
from kvfold.models import build_model, save_converted

Row = dict[str, str]
# The speed-up over SDPA, and the share of the copy rate, that each cache format should reach on an H100.
ATTENTION_TARGETS = {"int8": (1.5, 0.7), "int4": (2.2, 0.0)}
ATTENTION_ERRORS = {"int8": 0.03, "int4": 0.25}  # twice what rounding Gaussian keys and values costs
DECODE_TARGET = 3.0


@dataclass(frozen=True)
class Setup:
    device: str = "cuda"
    depth: int = 32768
    batch: int = 16
    heads: int = 28
    kv_heads: int = 4
    head_dim: int = 128
    layers: int = 28
    mlp: int = 18944
    vocab: int = 152064
    timed_layers: int = 8  # attention is planned once a step and run in every layer, so it is timed that way
    repeats: int = 5
    new_tokens: int = 64


TOY = Setup("cpu", 130, 1, 2, 1, 16, 1, 32, 64, timed_layers=1, repeats=1, new_tokens=3)


def seconds(run: Callable[[], object], setup: Setup) -> float:
    """The median over rounds of calls made back to back, after two calls that compile and capture."""
    times = []
    for calls in (2, *[setup.repeats] * setup.repeats):
        start = time.perf_counter()
        for _ in range(calls):
            run()
        torch.get_device_module(setup.device).synchronize()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times[1:])


def fastest_sdpa(queries: Tensor, keys: Tensor, values: Tensor, setup: Setup) -> tuple[float, str, Tensor]:
    """Seconds, name and result of the best fused kernel, given GQA either as such or with each group as query rows."""
    forms = {"GQA": queries[:, :, None], "groups as rows": queries.unflatten(1, (setup.kv_heads, -1))}
    results = []
    for kernel in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION):
        for form, q in forms.items():
            call = partial(scaled_dot_product_attention, q, keys, values, enable_gqa=form == "GQA")
            with sdpa_kernel(kernel), warnings.catch_warnings(action="ignore"):
                try:
                    out = call().reshape(queries.shape)
                except RuntimeError:  # this kernel doesn't take this form
                    continue
                taken = seconds(lambda call=call: [call() for _ in range(setup.timed_layers)], setup)
            results.append((taken / setup.timed_layers, f"{kernel.name.lower()}, {form}", out))
    return min(results, key=lambda result: result[0])


def paged(kv: str, keys: Tensor, values: Tensor, setup: Setup) -> tuple[Batch, int]:
    """A decode step over [batch, kv_heads, depth, dim] in shuffled slots, and the bytes that one layer of it reads."""
    layout, width = PageLayout(KV_FORMATS[kv], setup.head_dim, setup.head_dim), -(-setup.depth // PAGE)
    kept = [0, width - 1] if layout.format.keeps_first_page else [width - 1]
    slots = partial(torch.zeros, dtype=torch.uint8, device=setup.device)
    opened = slots(setup.batch * len(kept), setup.timed_layers, setup.kv_heads, layout.open_bytes)
    packed = slots(setup.batch * width, setup.timed_layers, setup.kv_heads, layout.packed_bytes)
    packed_table = np.random.default_rng(0).permutation(len(packed)).reshape(-1, width).astype(np.int32)
    open_table = np.full_like(packed_table, -1)
    open_table[:, kept] = np.arange(len(opened)).reshape(-1, len(kept))
    for sequence in range(setup.batch):
        pages = slots(width, setup.kv_heads, layout.open_bytes)
        stored = codec.to_stored(layout, keys[sequence], values[sequence])
        for view, numbers in zip(codec.open_views(layout, pages), stored, strict=True):
            padded = torch.nn.functional.pad(numbers, (0, 0, 0, -setup.depth % PAGE))
            view[:] = padded.unflatten(1, (width, PAGE)).transpose(0, 1)
        opened[open_table[sequence, kept].tolist()] = pages[kept, None]
        packed[packed_table[sequence].tolist()] = codec.seal(layout, pages)[:, None]
    packed_table[:, kept] = -1
    starts, lengths = np.arange(setup.batch + 1, dtype=np.int32), np.full(setup.batch, setup.depth, np.int32)
    no_slots, no_seals = np.empty(0, np.int32), np.empty((0, 2), np.int32)
    read = len(kept) * layout.open_bytes + (width - len(kept)) * layout.packed_bytes
    batch = Batch(Pages(layout, opened, packed), starts, lengths, open_table, packed_table, no_slots, no_seals)
    return batch, read * setup.batch * setup.kv_heads


def attention(setup: Setup) -> Iterator[Row]:
    random = partial(torch.randn, dtype=torch.bfloat16, device=setup.device)
    queries = random(setup.batch, setup.heads, setup.head_dim)
    keys, values = random(2, setup.batch, setup.kv_heads, setup.depth, setup.head_dim)
    copy_rate = 2 * keys.nbytes / seconds(partial(torch.empty_like(keys).copy_, keys), setup)  # read and written
    theirs, kernel, expected = fastest_sdpa(queries, keys, values, setup)
    for kv, (speed_up, share) in ATTENTION_TARGETS.items():
        (batch, read), out = paged(kv, keys, values, setup), torch.empty_like(queries, dtype=torch.float32)
        buffers = {"queries": queries.float(), "out": out, "scale": setup.head_dim**-0.5}
        program = get_backend(setup.device).compile([Attend(**buffers, layer=n) for n in range(setup.timed_layers)])
        ours = seconds(partial(program, setup.batch, [batch]), setup) / setup.timed_layers
        error, rate = float((out - expected).norm() / expected.float().norm()), read / ours
        if not error < ATTENTION_ERRORS[kv]:
            raise AssertionError(f"attention over the {kv} cache is {error:.3f} from SDPA's")
        yield {
            "benchmark": f"decode attention, {kv} cache, batch {setup.batch}, depth {setup.depth:,}",
            "kvfold": f"{ours * 1e6:,.0f} us, {rate / 1e9:,.0f} GB/s ({rate / copy_rate:.0%} of a copy's rate)",
            "baseline": f"{theirs * 1e6:,.0f} us (bf16 SDPA: {kernel})",
            "speed-up": f"{theirs / ours:.2f}x",
            "H100 target": f"{speed_up}x{f' and {share:.0%}' if share else ''}: "
            + ("met" if theirs / ours >= speed_up and rate / copy_rate >= share else "missed"),
        }


class Clock(StoppingCriteria):
    """Notes when each of transformers' tokens is ready."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def __call__(self, input_ids: Tensor, scores: Any, **unused: Any) -> Tensor:
        input_ids[0, -1].item()
        self.times.append(time.perf_counter())
        return input_ids.new_zeros(1, dtype=torch.bool)


def decode(setup: Setup, folder: str) -> Row:
    """Greedy, from the first new token to the last. Each side's first run is a warm-up."""
    config = Qwen2Config(
        vocab_size=setup.vocab,
        hidden_size=setup.heads * setup.head_dim,
        intermediate_size=setup.mlp,
        num_hidden_layers=setup.layers,
        num_attention_heads=setup.heads,
        num_key_value_heads=setup.kv_heads,
        max_position_embeddings=2 * setup.depth,
    )
    with torch.device(setup.device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa").eval()
    prompts, steps = torch.randint(setup.vocab, (2, 1, setup.depth), device=setup.device), setup.new_tokens - 1
    for prompt in prompts:
        clock = Clock()
        stopping = StoppingCriteriaList([clock])
        model.generate(prompt, max_new_tokens=setup.new_tokens, do_sample=False, stopping_criteria=stopping)
    theirs = (clock.times[steps] - clock.times[0]) / steps

    backend, fields = get_backend(setup.device), config.to_dict()
    packed = build_model(fields, model.state_dict(), backend=backend, weights="int4")
    save_converted(folder, packed.tensors, config=fields, weights="int4", backend=backend)
    del model, packed
    with kvfold.LLM(folder, device=setup.device, kv_memory="4GB", prefix_cache=False) as llm:
        for prompt in prompts:
            reply = llm.generate(prompt[0].tolist(), max_tokens=setup.new_tokens, temperature=0, ignore_eos=True)
    ours = reply.timings.decode / steps
    return {
        "benchmark": f"end-to-end decode, int4 weights, int8 cache, batch 1, depth {setup.depth:,}",
        "kvfold": f"{1 / ours:,.1f} tokens/s, after a prefill at {setup.depth / reply.timings.prefill:,.0f}",
        "baseline": f"{1 / theirs:,.1f} tokens/s (transformers' generate, bf16, SDPA, not compiled)",
        "speed-up": f"{theirs / ours:.2f}x",
        "H100 target": f"{DECODE_TARGET}x: {'met' if theirs / ours >= DECODE_TARGET else 'missed'}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="an empty folder, for a converted model of 5 GB")
    parser.add_argument("--toy", action="store_true", help="tiny sizes on the CPU, for Triton's interpreter")
    options = parser.parse_args()
    setup = TOY if options.toy else Setup()
    torch.manual_seed(0)
    for row in attention(setup):
        print(json.dumps(row), flush=True)
    print(json.dumps(decode(setup, options.folder)), flush=True)


if __name__ == "__main__":
    main()
