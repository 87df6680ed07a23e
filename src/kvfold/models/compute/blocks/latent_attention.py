"""Multi-head latent attention, with `kv_b_proj` absorbed: queries go to the latent space, and only results return."""

from dataclasses import dataclass

from torch import Tensor

from kvfold.cache.group import PageGroup
from kvfold.kernels import instructions as ins
from kvfold.models.compute.entries import AbsorbedEntry, Role
from kvfold.models.compute.recorder import Gain, Mode, Recorder, RmsNorm
from kvfold.models.compute.rope import Rope

_EPS = 1e-6  # the norms in here do not follow rms_norm_eps


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """The cache holds, for each token, one latent of `kv_rank` and one key of the rope's size."""

    heads: int
    q_rank: int | None  # None projects queries in one step
    kv_rank: int
    nope_dim: int
    value_dim: int
    rope: Rope
    bias: bool = False

    def record(self, r: Recorder, x: Tensor, norm: Gain | None, out: Tensor, mode: Mode) -> None:
        hidden, heads, rank, rope_dim = x.shape[1], self.heads, self.kv_rank, self.rope.dim
        query_dim = self.nope_dim + rope_dim
        if self.q_rank is None:
            to_queries = r.projection("self_attn.q_proj", hidden, (heads * query_dim, Role.BULK))
        else:
            to_queries = r.projection("self_attn.q_a_proj", hidden, (self.q_rank, Role.BULK), bias=self.bias)
            query_gain = r.gain(RmsNorm("self_attn.q_a_layernorm.weight", _EPS), self.q_rank)
            widen_queries = r.projection("self_attn.q_b_proj", self.q_rank, (heads * query_dim, Role.BULK))
        latent_rows = (rank + rope_dim, Role.SENSITIVE)  # the values come from them
        to_latent = r.projection("self_attn.kv_a_proj_with_mqa", hidden, latent_rows, bias=self.bias)
        latent_gain = r.gain(RmsNorm("self_attn.kv_a_layernorm.weight", _EPS), rank)
        absorbed = AbsorbedEntry(r.name("self_attn.kv_b_proj.weight"), heads, self.nope_dim, self.value_dim, rank)
        into_latent, from_latent = r.store.stacks(absorbed)
        output = r.projection("self_attn.o_proj", heads * self.value_dim, (hidden, Role.BULK), bias=self.bias)
        group, layer = r.keep(PageGroup(layers=1, kv_heads=1, key_dim=rope_dim, value_dim=rank, latent=True))

        widths = [to_queries.matrix.rows, rank, rope_dim]
        down = r.buffer("down", sum(widths))
        queries, latent, rope_keys = down.split(widths, dim=1)
        r.linear(x, [to_queries, to_latent], down, norm=norm)
        if self.q_rank is not None:
            narrow, queries = queries, r.buffer("queries", heads * query_dim)
            r.linear(narrow, [widen_queries], queries, norm=query_gain)
        nope_queries, rope_queries = queries.unflatten(1, (heads, query_dim)).split([self.nope_dim, rope_dim], dim=2)
        latent_queries, mixed = r.buffer("latent queries", heads, rank), r.buffer("mixed latents", heads, rank)
        attended = r.buffer("attended", heads, self.value_dim)
        r.norm(latent, latent_gain)
        r.rotate(rope_queries, self.rope)
        r.add(ins.HeadLinear(x=nope_queries, weight=into_latent, out=latent_queries))
        r.rotate(rope_keys[:, None], self.rope)  # just before the append, which a GPU fuses it with
        scale = query_dim**-0.5 * self.rope.score_gain
        r.add(
            ins.Append(keys=rope_keys[:, None], values=latent[:, None], layer=layer, group=group),
            ins.Seal(layer=layer, group=group),
            ins.Attend(
                queries=rope_queries, latent_queries=latent_queries, out=mixed, scale=scale, layer=layer, group=group
            ),
            ins.HeadLinear(x=mixed, weight=from_latent, out=attended),
        )
        r.linear(attended, [output], out, mode)
