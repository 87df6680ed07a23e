"""What each operation means, dense and in float64. It shares no code with any back end."""

import torch

from kvfold.formats.weights import quantize


def stored(matrix, element):
    """The numbers that a matrix, or a stack of them, stands for in a weight format."""
    return quantize(matrix.flatten(0, -2), element).dequantize().double().view(matrix.shape)


def rms_norm(x, gain, eps):
    x = x.double()
    return x / ((x * x).mean(dim=-1, keepdim=True) + eps).sqrt() * gain


def silu(x):
    return x / (1 + (-x).exp())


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
    causal=True,
    window=None,
    slopes=None,
    softcap=None,
    sinks=None,
    mask=None,
):
    """One sequence whose last tokens are `queries` [n, heads, dim], over `keys` and `values` [length, kv_heads, dim].

    `own` is other keys and values, which a causal query reads inside its own page. Returns the output and log-sum-exp.
    """
    (count, heads, _), length = queries.shape, len(keys)
    query_at, key_at = torch.arange(length - count, length)[:, None], torch.arange(length)
    forms = [(keys, values, torch.ones(count, length))]
    if own is not None and causal:
        inside = query_at // 64 == key_at // 64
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
        scores[:, key_at > query_at] = -torch.inf
    if window is not None:
        scores[:, (key_at - query_at).abs() >= window] = -torch.inf
    sink = torch.full((heads,), -torch.inf) if sinks is None else sinks
    lse = torch.cat((scores, sink.double()[:, None, None].expand(heads, count, 1)), dim=-1).logsumexp(dim=-1)
    weights = (scores - lse[..., None]).exp().nan_to_num(nan=0.0)
    out = sum(torch.einsum("hqk,khd->qhd", weights * where, v.double()[:, kv_head]) for _, v, where in forms)
    return out, lse.T


def route(
    logits, k, *, scoring="softmax", bias=None, groups=1, top_groups=1, group_experts=1, normalize=False, scale=1.0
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
    return chosen, [scores[expert] / total * scale for expert in chosen]
