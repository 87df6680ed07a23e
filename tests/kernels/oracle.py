"""What each operation means, dense and in float64. It imports nothing from the product."""

from types import SimpleNamespace

import torch

_FLOATS = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
_FP8 = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
_ABSENT = ("offsets", "zeros", "scale_factors", "offset_factors")  # only other programs' formats have these


def quantized(matrix, format):
    """The fields of a `Quantized`, for rows in one of kvfold's own formats. Choices are made in float32."""
    fields = SimpleNamespace(format=format, columns=matrix.shape[1], scales=None, **dict.fromkeys(_ABSENT))
    if format.name in _FLOATS:
        fields.codes = matrix.to(_FLOATS[format.name])
        return fields
    groups = torch.nn.functional.pad(matrix.float(), (0, -fields.columns % 32)).unflatten(1, (-1, 32))
    high, low, half = groups.amax(-1), groups.amin(-1), 2 ** (format.bits - 1)
    if format.bits == 8:
        top = 448 if format.name in _FP8 else 127
        scales, bounds = groups.abs().amax(-1) / top, (-top, top)
    else:
        scales, bounds = torch.where(high > -low, high, low) / -half, (-half, half - 1)
    fields.scales = scales.half()
    levels = (groups * (1 / fields.scales.float()).nan_to_num(posinf=0, neginf=0)[..., None]).clamp(*bounds).flatten(1)
    fields.codes = levels.to(_FP8[format.name]) if format.name in _FP8 else (levels.round() + half).byte()
    return fields


def stored(matrix, format):
    """What a matrix, or a stack of them, becomes in one of kvfold's own formats."""
    return numbers(quantized(matrix.flatten(0, -2), format)).view(matrix.shape)


def numbers(rows):
    """What the fields of a `Quantized` stand for."""
    format, column = rows.format, torch.arange(rows.columns)
    codes = rows.codes.cpu().double()[:, column]
    if format.group is None:
        return codes

    def spread(field, span, absent):
        return absent if field is None else field.cpu().double()[:, column // span]

    if format.table is not None:
        levels = torch.tensor(format.table).double()[codes.long()]
    elif format.floats is not None or format.offset == "float":
        levels = codes
    else:
        levels = codes - spread(rows.zeros, format.group, 2 ** (format.bits - 1))
    span = format.block or format.group
    scales = spread(rows.scales, span, 1) * spread(rows.scale_factors, format.group, 1)
    return levels * scales + spread(rows.offsets, span, 0) * spread(rows.offset_factors, format.group, 1)


def rms_norm(x, gain, eps):
    x = x.double()
    return x / ((x * x).mean(dim=-1, keepdim=True) + eps).sqrt() * gain


def silu(x):
    return x / (1 + (-x).exp())


def gelu(x):
    return 0.5 * x * (1 + ((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)).tanh())


FUNCTIONS = {"identity": torch.clone, "sigmoid": torch.sigmoid, "silu": silu, "gelu": gelu, "tanh": torch.tanh}
FUNCTIONS["gelu_erf"] = lambda x: x * torch.special.ndtr(x)


def gated(activation, gate, up, limit=None):
    if activation != "clamped":
        return FUNCTIONS[activation](gate) * up
    return silu(1.702 * gate.clamp(max=limit)) / 1.702 * (up.clamp(-limit, limit) + 1)


def rope(x, cos, sin, interleaved):
    """x is [tokens, heads, 2 * pairs]: each pair is a complex number, multiplied by cos + i sin."""
    axis = -1 if interleaved else -2
    pairs = x.double().unflatten(-1, (-1, 2) if interleaved else (2, -1))
    turned = torch.complex(*pairs.unbind(axis)) * torch.complex(cos.double(), sin.double())[:, None]
    return torch.stack((turned.real, turned.imag), dim=axis).flatten(-2)


def attention(
    queries,
    keys,
    values,
    scale,
    *,
    own=None,
    span=64,
    causal=True,
    ahead=0,
    window=None,
    slopes=None,
    softcap=None,
    sinks=None,
    mask=None,
):
    """One sequence whose last tokens are `queries` [n, heads, dim], over `keys` and `values` [length, kv_heads, dim].

    `own` is other keys and values, which a causal query reads in its own `span` of tokens. Returns the output and lse.
    """
    (count, heads, _), length = queries.shape, len(keys)
    query_at, key_at = torch.arange(length - count, length)[:, None], torch.arange(length)
    forms = [(keys, values, torch.ones(count, length))]
    if own is not None and causal:
        inside = query_at // span <= key_at // span
        forms = [(keys, values, ~inside), (*own, inside)]
    kv_head = torch.arange(heads) // (heads // keys.shape[1])
    scores = scale * sum(
        where * torch.einsum("qhd,khd->hqk", queries.double(), k.double()[:, kv_head]) for k, _, where in forms
    )
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()
    if slopes is not None:
        scores += slopes.double()[:, None, None] * (key_at - query_at)
    if mask is not None:
        mask = mask[..., :length].transpose(0, 1)
        scores += mask.double().log() if mask.dtype == torch.bool else mask
    if causal:
        scores[:, key_at > query_at + torch.as_tensor(ahead).reshape(-1, 1)] = -torch.inf
    if window is not None:
        scores[:, (key_at - query_at).abs() >= window] = -torch.inf
    sink = torch.full((heads,), -torch.inf) if sinks is None else sinks
    lse = torch.cat((scores, sink.double()[:, None, None].expand(heads, count, 1)), dim=-1).logsumexp(dim=-1)
    weights = (scores - lse[..., None]).exp().nan_to_num(nan=0.0)
    out = sum(torch.einsum("hqk,khd->qhd", weights * where, v.double()[:, kv_head]) for _, v, where in forms)
    return out, lse.T


def route(
    logits,
    k,
    *,
    scoring="softmax",
    bias=None,
    groups=1,
    top_groups=1,
    group_experts=1,
    normalize=False,
    scale=1.0,
    expert_scales=None,
):
    """One row's chosen experts and their shares, as lists. Python's sort is stable, so ties go to the lowest index."""
    scores = (logits.double().softmax(dim=0) if scoring == "softmax" else logits.double().sigmoid()).tolist()
    ranks = scores if bias is None else [score + extra for score, extra in zip(scores, bias.tolist(), strict=True)]
    size = len(scores) // groups
    runs = [range(start, start + size) for start in range(0, len(scores), size)]
    runs.sort(key=lambda run: -sum(sorted(ranks[expert] for expert in run)[-group_experts:]))
    eligible = sorted(expert for run in runs[:top_groups] for expert in run)
    chosen = sorted(sorted(eligible, key=lambda expert: -ranks[expert])[:k])
    total = sum(scores[expert] for expert in chosen) + 1e-20 if normalize else 1
    scales = [scale] * len(scores) if expert_scales is None else (scale * expert_scales.double()).tolist()
    return chosen, [scores[expert] / total * scales[expert] for expert in chosen]


def convolve(x, taps, bias=None, with_silu=False):
    """A whole sequence [tokens, channels], with zeros before it."""
    padded = torch.cat((torch.zeros(len(taps) - 1, x.shape[1]), x)).double()
    y = sum(tap.double() * padded[j : j + len(x)] for j, tap in enumerate(taps)) + (0 if bias is None else bias)
    return silu(y) if with_silu else y


def delta_rule(queries, keys, values, decays, strengths, log_rate, decay_bias):
    """A whole sequence. Each token's update is the affine map S -> kept * (I - beta k k') S + beta k v'."""
    (tokens, key_heads, key_dim), (_, heads, value_dim) = keys.shape, values.shape
    key_head = torch.arange(heads) // (heads // key_heads)
    q, k = (x / ((x * x).sum(dim=-1, keepdim=True) + 1e-6).sqrt() for x in (queries.double(), keys.double()))
    kept = (1 + (decays.double() + decay_bias).exp()) ** -log_rate.double().exp()
    beta = 1 / (1 + (-strengths.double()).exp())
    state, out = torch.zeros(heads, key_dim, value_dim).double(), torch.empty(values.shape).double()
    for t in range(tokens):
        key, strength = k[t, key_head, :, None], beta[t, :, None, None]
        erase = torch.eye(key_dim) - strength * key @ key.mT
        state = kept[t, :, None, None] * erase @ state + strength * key @ values[t, :, None].double()
        out[t] = (q[t, key_head, None] @ state)[:, 0] / key_dim**0.5
    return out
