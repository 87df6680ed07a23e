"""Compiles the launches of real models' shapes for GPUs that aren't there. Tensors are on the meta device."""

import re
import subprocess
import tempfile
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from kvfold.formats.catalog import KV_FORMATS, PAGE
from kvfold.formats.layout import PageLayout
from kvfold.formats.weight_format import WEIGHT_FORMATS
from kvfold.kernels import instructions as ins
from kvfold.kernels.batch import Batch, Pages, StateBatch, States
from kvfold.kernels.reference import ReferenceBackend
from kvfold.kernels.triton.buffers import capacity
from kvfold.kernels.triton.launch import Chip
from kvfold.kernels.triton.lowering import fuse, launches
from kvfold.kernels.triton.staging import Staging
from tests.kernels.schemes import SCHEMES

CHIPS = {80: Chip(108, 163 * 1024), 90: Chip(132, 227 * 1024)}  # A100 and H100, by compute capability
META = torch.device("meta")


@dataclass(frozen=True)
class Work:
    instructions: list
    rows: int
    batches: tuple = ()


@dataclass(frozen=True)
class Compiled:
    name: str
    shared_memory: int
    registers: int
    stack: int  # bytes a thread, which is where registers spill to
    ptx: str

    def faults(self, chip):
        """Why the kernel would not launch on a chip, or would run slowly there."""
        excess = self.shared_memory - chip.shared_memory
        sizes = {"of registers spilled": self.stack, "too much shared memory": excess}
        return [f"{self.name}: {size} bytes {fault}" for fault, size in sizes.items() if size > 0]


@dataclass(frozen=True)
class _Driver:
    """All that Triton asks of a driver before it launches."""

    capability: int

    def get_current_device(self):
        return f"sm_{self.capability}"

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def plan(work, chip):
    assert capacity(work.instructions, META) >= work.rows
    staging = Staging(work.rows, work.batches)
    return launches(fuse(work.instructions), staging.step(empty(staging.size, dtype=torch.int32)), chip)


def compile_for(capability, work):
    """Through the JIT's own path, so each kernel is specialized as a real launch would have it."""
    with mock.patch.object(triton.runtime.driver, "_active", _Driver(capability)):
        kernels = [each.kernel.warmup(grid=each.grid, **each.arguments) for each in plan(work, CHIPS[capability])]
    return [Compiled(each.name, each.metadata.shared, *_usage(each.asm["cubin"]), each.asm["ptx"]) for each in kernels]


def _usage(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=META)


def weight(name, rows, columns, stack=1):
    return ReferenceBackend(META).new_weight((WEIGHT_FORMATS | SCHEMES)[name], rows, columns, stack)


def _batch(layout, kv_heads, sequences, count):
    """`sequences` at depth 32,768, each with `count` new tokens."""
    forms = (empty(4, 2, kv_heads, size, dtype=torch.uint8) for size in (layout.open_bytes, layout.packed_bytes))
    table, starts = np.zeros((sequences, 512), np.int32), np.arange(sequences + 1, dtype=np.int32) * count
    lengths, slots = np.full(sequences, 512 * PAGE, np.int32), np.zeros(sequences * count, np.int32)
    return Batch(Pages(layout, *forms), starts, lengths, table, table, slots, table[: int(layout.format.packs), :2])


def attention(kv, count, heads=28, kv_heads=4, key_dim=128, value_dim=128, *, latent=False, every_option=False):
    """The defaults are Qwen2.5-7B's."""
    sequences = 16 if count < PAGE else 1
    rows, layout = sequences * count, PageLayout(KV_FORMATS[kv], key_dim, value_dim, latent)
    options = {"latent_queries": empty(rows, heads, value_dim)} if latent else {}
    if every_option:
        options |= {"window": 4096, "softcap": 50.0, "slopes": empty(heads), "sinks": empty(heads)}
        options |= {"mask": empty(rows, heads, 512 * PAGE, dtype=torch.bool), "lse": empty(rows, heads)}
    op = ins.Attend(queries=empty(rows, heads, key_dim), out=empty(rows, heads, value_dim), scale=0.1, **options)
    return Work([op], rows, (_batch(layout, kv_heads, sequences, count),))


def cache_write(kv, key_dim=128, value_dim=128, *, latent=False, rope=True):
    layout, kv_heads = PageLayout(KV_FORMATS[kv], key_dim, value_dim, latent), 1 if latent else 4
    x, values = empty(16, 2 * 8 * max(key_dim, value_dim)).tensor_split([8 * key_dim], dim=1)
    x, values = x.unflatten(1, (8, -1)), values[:, : kv_heads * value_dim].unflatten(1, (kv_heads, -1))
    angles = empty(16, key_dim // 2)
    ops = [ins.ApplyRope(x=x, cos=angles, sin=angles, interleaved=latent)] if rope else []
    ops += [ins.Append(keys=x[:, -kv_heads:], values=values), ins.Seal()]
    return Work(ops, 16, (_batch(layout, kv_heads, 16, 1),))


def linear(weights, rows, mode, heights=(3584,), columns=3584, *, ordered=False):
    heights = heights * 2 if mode == "gated" else heights
    vectors = {"norm_gain": empty(columns), "input_scale": empty(columns), "bias": empty(sum(heights))}
    op = ins.Linear(
        x=empty(rows, columns),
        weights=tuple(weight(weights, height, columns) for height in heights),
        out=empty(rows, heights[0] if mode == "gated" else sum(heights)),
        mode=mode,
        input_order=empty(columns, dtype=torch.int32) if ordered else None,
        **({} if mode == "add" else vectors),
    )
    return Work([op], rows)


def head_linear(weights, rows):
    op = ins.HeadLinear(x=empty(rows, 16, 128), weight=weight(weights, 512, 128, 16), out=empty(rows, 16, 512))
    return Work([op], rows)


def experts(weights, rows, *, every_option=False, up=None):
    """DeepSeek V3's routing, over narrower experts."""
    choice = {"chosen": empty(rows, 8, dtype=torch.int32), "shares": empty(rows, 8)}
    groups = {"groups": 8, "top_groups": 4, "group_experts": 2}
    route = ins.Route(logits=empty(rows, 256), scoring="sigmoid", bias=empty(256), normalize=True, **groups, **choice)
    gate, down, x = weight(weights, 1408, 2048, 256), weight(weights, 2048, 1408, 256), empty(rows, 2048)
    op = ins.Experts(
        x=x, gate=gate, up=weight(up or weights, 1408, 2048, 256), down=down, out=empty(rows, 2048), **choice
    )
    if every_option:
        route = replace(route, expert_scales=empty(256))
        op = replace(op, activation="clamped", limit=7.0, gate_up_bias=empty(256, 2816), down_bias=empty(256, 2048))
    return Work([route, op], rows)


def scans(count, heads=32):
    """Qwen3.5's, for sequences that each have `count` new tokens and leave the last uncommitted."""
    sequences, channels = 16 if count < PAGE else 1, (32 + heads) * 128
    rows, each = sequences * count, np.arange(sequences, dtype=np.int32)
    x, gates, vector = empty(rows, channels), empty(rows, heads), empty(heads)
    queries, keys, values = x.view(rows, -1, 128).split([16, 16, heads], dim=1)
    inputs = {"queries": queries, "keys": keys, "values": values, "decays": gates, "strengths": gates}
    ops = [
        ins.Convolve(x=empty(rows, channels), taps=empty(4, channels), bias=empty(channels), silu=True, out=x),
        ins.DeltaRule(**inputs, log_rate=vector, decay_bias=vector, out=empty(rows, heads, 128), group=1),
    ]
    starts, saves = np.arange(sequences + 1, dtype=np.int32) * count, np.zeros((0, 3), np.int32)
    arrays = (starts, each, 0 * each, np.full_like(each, count - 1), saves)
    states = (States(empty(16, 2, size + channels), empty(0, 2, size)) for size in (3 * channels, heads * 128 * 128))
    return Work(ops, rows, tuple(StateBatch(slots, *arrays) for slots in states))


def encoder(dim):
    x, out, vector = empty(512, 12, dim), empty(512, 12, dim), empty(dim)
    ops = [
        ins.Norm(x=x, gain=vector, bias=vector, eps=1e-12, out=x),
        ins.SpanAttend(queries=x, keys=x, values=x, out=out, spans=empty(512, 2, dtype=torch.int32), scale=0.125),
        ins.Elementwise(x=out, function="gelu_erf", out=out, bounds=(-1.0, 1.0)),
    ]
    return Work(ops, 512)


def rowwise(weights):
    ids, x, angles = empty(4, dtype=torch.int32), empty(4, 3584), empty(4, 64)
    heads, logits = x.view(4, 28, 128), empty(4, 1, 262144)
    ops = [
        ins.Embed(table=weight(weights, 152064, 3584), ids=ids, out=x),
        ins.Norm(x=x[:, None], gain=empty(3584), eps=1e-6, out=x[:, None]),
        ins.Angles(positions=ids, frequencies=empty(64), gain=1.0, cos=angles, sin=angles),
        ins.ApplyRope(x=heads, cos=angles, sin=angles),
        ins.Elementwise(x=heads[..., :1], function="gelu", factor=heads, term=heads, out=heads),
        ins.Elementwise(x=logits, function="tanh", out=logits),
    ]
    return Work(ops, 4)
