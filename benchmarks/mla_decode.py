"""One decode step of one DeepSeek-V2-Lite attention layer: `kvfold.ops` against transformers' module and its cache.

Both get the same random weights, cached latents and input, and do all of the layer: the projections in, the latent's
norm, RoPE, the cache write, attention and the projection out. They take turns, a step each, so every step starts with
the processor's caches full of another's data, as it would in a whole model.
"""

import argparse
import copy
import statistics
import time

import torch
import transformers
from transformers import DeepseekV2Config, DynamicCache
from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2Attention, DeepseekV2RotaryEmbedding

from kvfold import ops
from kvfold.kernels import get_backend

HIDDEN, HEADS, NOPE, ROPE, RANK = 2048, 16, 128, 64, 512
SETTINGS = [("f32", "f16"), ("bf16", "f16"), ("bf16", "int8"), ("int8", "int8"), ("int8", "int4"), ("int8", "fp8_e4m3")]


def transformers_step(layer, rotary, ckv, k_pe, dtype):
    layer, cache = copy.deepcopy(layer).to(dtype), DynamicCache()
    cache.update(ckv[None, None].to(dtype), k_pe[None, None].to(dtype), 0)

    def step(x, position):
        x = x[None].to(dtype)
        return layer(x, None, cache, rotary(x, torch.tensor([[position]])))[0][0]

    return step


def kvfold_step(layer, rotary, ckv, k_pe, pages, weights, kv):
    inward = ops.LowBitWeight(torch.cat((layer.q_proj.weight, layer.kv_a_proj_with_mqa.weight)), weights=weights)
    outward = ops.LowBitWeight(layer.o_proj.weight, weights=weights)
    projection = ops.LatentProjection(layer.kv_b_proj.weight, HEADS, NOPE, weights=weights)
    pool, block_table = ops.LatentPool(pages, RANK, ROPE, kv=kv), torch.arange(pages)[None]
    prefix = ops.PaddedTable(block_table, [len(ckv)])
    pool.append(ckv, k_pe, prefix.slots(len(ckv)))
    pool.seal(prefix)
    norm = layer.kv_a_layernorm

    def step(x, position):
        table, positions = ops.PaddedTable(block_table, [position + 1]), torch.tensor([position])
        q, ckv, k_pe = ops.linear(x, inward).split([HEADS * (NOPE + ROPE), RANK, ROPE], dim=1)
        q_nope, q_pe = q.view(1, HEADS, -1).split([NOPE, ROPE], dim=2)
        turned = ops.rope(torch.cat((q_pe, k_pe[:, None]), dim=1), positions, rotary.inv_freq, interleaved=True)
        pool.append(ops.rms_norm(ckv, norm.weight, eps=norm.variance_epsilon), turned[:, HEADS], table.slots(1))
        out = ops.mla_attention(q_nope, turned[:, :HEADS], pool, table, projection, scale=layer.scaling)
        pool.seal(table)
        return ops.linear(out.flatten(1), outward)

    return step


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, default=8192)
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()

    torch.manual_seed(0)
    sizes = {"kv_lora_rank": RANK, "qk_nope_head_dim": NOPE, "qk_rope_head_dim": ROPE, "v_head_dim": 128}
    config = DeepseekV2Config(
        hidden_size=HIDDEN, num_attention_heads=HEADS, q_lora_rank=None, attn_implementation="sdpa", **sizes
    )
    layer, rotary = DeepseekV2Attention(config, 0).eval(), DeepseekV2RotaryEmbedding(config)
    shared = layer, rotary, torch.randn(args.depth, RANK), torch.randn(args.depth, ROPE)
    pages = (args.depth + args.steps) // ops.PAGE_SIZE + 1
    theirs = {f"transformers, {dtype}": transformers_step(*shared, dtype) for dtype in (torch.float32, torch.bfloat16)}
    ours = {
        f"kvfold, {weights} weights, {kv} cache": kvfold_step(*shared, pages, weights, kv) for weights, kv in SETTINGS
    }

    seconds, outputs = ({name: [] for name in theirs | ours} for _ in range(2))
    for position in range(args.depth, args.depth + args.steps + 1):
        x = 3 * torch.randn(1, HIDDEN)  # large enough that attention is far from uniform
        for name, step in (theirs | ours).items():
            time.sleep(0.02)  # lets the last one's threads stop spinning
            start = time.perf_counter()
            outputs[name].append(step(x, position).float())
            seconds[name].append(time.perf_counter() - start)

    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    best, exact = min(medians[name] for name in theirs), torch.cat(outputs[f"transformers, {torch.float32}"])
    backend = get_backend()
    print(f"depth {args.depth:,}, {backend.path}, {backend.threads} threads, transformers {transformers.__version__}")
    print(f"{'':40}{'ms':>8}{'speed-up':>10}{'error':>8}")
    for name, median in medians.items():
        error = (torch.cat(outputs[name]) - exact).norm() / exact.norm()
        print(f"{name:40}{median * 1e3:8.2f}{best / median:9.1f}x{error:8.2%}")


if __name__ == "__main__":
    main()
