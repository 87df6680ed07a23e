"""Grouped-query attention."""

from dataclasses import dataclass

from torch import Tensor

from kvfold.cache.group import PageGroup
from kvfold.cache.grouping import Place
from kvfold.kernels import instructions as ins
from kvfold.kernels.masks import alibi_slopes
from kvfold.models.compute.entries import Role
from kvfold.models.compute.recorder import Gain, Mode, Recorder, RmsNorm
from kvfold.models.compute.rope import Rope


@dataclass(frozen=True, kw_only=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    query_rope: Rope | None = None  # if it is not the keys'
    alibi: bool = False
    window: int | None = None  # None sees the whole context
    scale: float | None = None  # of the scores, if it is not 1 / sqrt(head_dim)
    qkv_bias: bool = False
    out_bias: bool = False
    query_norm: RmsNorm | None = None  # on each head, before RoPE
    key_norm: RmsNorm | None = None
    value_norm: RmsNorm | None = None
    keys_as_values: bool = False  # the two come from one projection, and differ by their norms and RoPE
    gated: bool = False  # each head's query is followed by a gate for its result
    cache_of: int | None = None  # an earlier layer, whose keys and values this one reads for want of its own
    sinks: str | None = None  # the tensor of scores that join each head's softmax, and have no value
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one that holds all three
    out: str = "self_attn.o_proj"

    def record(self, r: Recorder, x: Tensor, norm: Gain | None, out: Tensor, mode: Mode) -> None:
        hidden, dim, stride = x.shape[1], self.head_dim, 1 + self.gated
        kv_heads = self.kv_heads if self.cache_of is None else 0
        counts = [stride * self.heads, kv_heads, kv_heads]
        qkv, attended = r.buffer("qkv", sum(counts), dim), r.buffer("attended", self.heads, dim)
        queries_and_gates, keys, values = qkv.split(counts, dim=1)
        queries = queries_and_gates[:, ::stride]

        kv_roles = [Role.SENSITIVE] if self.keys_as_values else [Role.KEY, Role.SENSITIVE]
        parts = [(counts[0] * dim, Role.BULK), *((kv_heads * dim, role) for role in kv_roles if kv_heads)]
        projections = r.projections(self.qkv[: len(parts)], hidden, parts, bias=self.qkv_bias)
        r.linear(x, projections, qkv[:, : sum(counts[: len(parts)])], norm=norm)
        if self.query_norm is not None:
            r.norm(queries, r.gain(self.query_norm, dim))
        if kv_heads and self.value_norm is not None:
            r.norm(keys if self.keys_as_values else values, r.gain(self.value_norm, dim), values)
        if kv_heads and self.key_norm is not None:
            r.norm(keys, r.gain(self.key_norm, dim))
        if self.rope is not None and (self.gated or self.query_rope):
            r.rotate(queries, self.query_rope or self.rope)
            r.rotate(keys, self.rope)
        elif self.rope is not None:  # in one pass, as they lie side by side
            r.rotate(qkv[:, : self.heads + kv_heads], self.rope)

        group, layer = self._store(r, keys, values) if self.cache_of is None else r.places[self.cache_of]
        r.add(
            ins.Attend(
                queries=queries,
                out=attended,
                scale=self.scale or dim**-0.5,
                layer=layer,
                group=group,
                window=self.window,
                ahead=r.ahead(self.window),
                slopes=alibi_slopes(self.heads).to(x.device) if self.alibi else None,
                sinks=None if self.sinks is None else r.floats(self.sinks, self.heads),
            )
        )
        if self.gated:
            r.elementwise(queries_and_gates[:, 1::2], attended, function="sigmoid", factor=attended)
        output = r.projection(self.out, self.heads * dim, (hidden, Role.BULK), bias=self.out_bias)
        r.linear(attended, [output], out, mode)

    def _store(self, r: Recorder, keys: Tensor, values: Tensor) -> Place:
        dim = self.head_dim
        place = r.keep(PageGroup(layers=1, kv_heads=self.kv_heads, key_dim=dim, value_dim=dim, window=self.window))
        r.add(ins.Append(keys=keys, values=values, **place._asdict()), ins.Seal(**place._asdict()))
        return place
