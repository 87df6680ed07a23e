"""The instructions that a back end runs. A model is a list of them, recorded once over preallocated buffers.

Buffers are float32 unless a comment says otherwise, and lie on the back end's device. Their first axis T is a
capacity: a run touches only its first `rows` rows. The last axis is contiguous; others may have any stride, so a slice
of a wider buffer is a buffer. `group` picks one of the run's batches, and `layer` a layer of its pages or states.
"""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from kvfold.kernels.weight import Weight

# "gelu" is the approximation by tanh, and "gelu_erf" the exact function.
Function = Literal["identity", "sigmoid", "silu", "gelu", "tanh", "gelu_erf"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Embed:
    """out = the rows of `table` that `ids` name."""

    table: Weight
    ids: Tensor  # int32 [T]
    out: Tensor  # [T, columns]


@dataclass(frozen=True, eq=False, kw_only=True)
class Norm:
    """RMSNorm over the last axis, or with a `bias` LayerNorm, which takes the mean away first. `out` may be `x`."""

    x: Tensor  # [T, heads, dim]
    gain: Tensor  # [dim]
    eps: float
    out: Tensor  # [T, heads, dim]
    bias: Tensor | None = None  # [dim]


@dataclass(frozen=True, eq=False, kw_only=True)
class Elementwise:
    """out = (function(x * x_scale) * factor + term) * scale, with optional `factor` and `term`. Any may be `out`."""

    x: Tensor  # [T, heads, dim], or [T, heads, 1] for one value a head
    out: Tensor  # [T, heads, dim], as are `factor` and `term`
    function: Function = "identity"
    x_scale: float = 1.0
    factor: Tensor | None = None
    term: Tensor | None = None
    scale: float = 1.0
    bounds: tuple[float, float] | None = None  # the result is held between these


@dataclass(frozen=True, eq=False, kw_only=True)
class Linear:
    """y = (RMSNorm(x) * input_scale)[:, input_order] @ concat(weights).T + bias, with optional steps left out.

    `mode` says what becomes of y: "store" sets `out` to it, "add" adds it to `out`, and "gated" takes the weights as
    (gate, up), of one shape and format, and sets `out` to activation(gate's half) * up's half. Last, `function` is
    applied to `out`, which does not overlap `x`.
    """

    x: Tensor  # [T, columns]
    weights: tuple[Weight, ...]  # each in its own format
    out: Tensor  # [T, all the weights' rows], or half of that when gated
    mode: Literal["store", "add", "gated"] = "store"
    activation: Literal["silu", "gelu"] = "silu"
    function: Function = "identity"
    bias: Tensor | None = None  # [all the weights' rows]
    norm_gain: Tensor | None = None  # [columns]
    norm_eps: float = 0.0
    input_scale: Tensor | None = None  # [columns], undoes the scaling of calibrated weights
    input_order: Tensor | None = None  # int32 [columns], the channel that each column of the weights multiplies


@dataclass(frozen=True, eq=False, kw_only=True)
class HeadLinear:
    """out[:, h] = x[:, h] @ weight[h].T, which is how latent attention absorbs `kv_b_proj`."""

    x: Tensor  # [T, stack, columns]
    weight: Weight
    out: Tensor  # [T, stack, rows]


@dataclass(frozen=True, eq=False, kw_only=True)
class Angles:
    """cos, sin = gain * cos, sin(position * frequency), with the product taken in float32 as transformers does.

    The gain is multiplied by 1 + growth * log(1 + position // period), which sharpens the queries of a long context.
    """

    positions: Tensor  # int32 [T]
    frequencies: Tensor  # [pairs]
    gain: float
    cos: Tensor  # [T, pairs]
    sin: Tensor  # [T, pairs]
    growth: float = 0.0
    period: int = 1


@dataclass(frozen=True, eq=False, kw_only=True)
class ApplyRope:
    """Rotate `x` in place. Pair i is channels (i, i + pairs), or (2i, 2i + 1) when `interleaved`."""

    x: Tensor  # [T, heads, 2 * pairs]
    cos: Tensor  # [T, pairs]
    sin: Tensor  # [T, pairs]
    interleaved: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Append:
    """Write each row to the open page that the batch's `slots` names, as `formats.pages.to_stored` says."""

    keys: Tensor  # [T, kv_heads, key_dim]
    values: Tensor  # [T, kv_heads, value_dim]
    layer: int = 0
    group: int = 0


@dataclass(frozen=True, eq=False, kw_only=True)
class Seal:
    """Pack the pages in the batch's `seals`, as `formats.pages.seal` says. Their f16 forms stay as they are."""

    layer: int = 0
    group: int = 0


@dataclass(frozen=True, eq=False, kw_only=True)
class Attend:
    """Attention over a batch's pages. Query head h reads KV head h // (heads / kv_heads).

    score = softcap(scale * (queries . key + latent_queries . value)) + slope * (key position - query position) + mask.
    A row that sees no key gives zeros, and a log-sum-exp of its sink, or of -inf without one.
    """

    queries: Tensor  # [T, heads, key_dim]
    out: Tensor  # [T, heads, value_dim]
    scale: float
    layer: int = 0
    group: int = 0
    latent_queries: Tensor | None = None  # [T, heads, value_dim], given exactly when the pages are latent
    causal: bool = True
    ahead: Tensor | None = None  # int32 [T]: how many later keys a causal query sees too, as within an image
    window: int | None = None  # a key is visible if it is fewer than this many positions from the query
    slopes: Tensor | None = None  # [heads], ALiBi
    softcap: float | None = None  # s -> softcap * tanh(s / softcap)
    sinks: Tensor | None = None  # [heads], a score that joins the softmax and has no value
    mask: Tensor | None = None  # [T, heads, >= longest length], strides may be 0; bool (True is visible) or additive
    lse: Tensor | None = None  # [T, heads], receives the natural log-sum-exp of the scores, sink included


@dataclass(frozen=True, eq=False, kw_only=True)
class SpanAttend:
    """An encoder's attention, with no cache: each row sees a span of the run's own rows, such as those of its text."""

    queries: Tensor  # [T, heads, dim], as are the next three
    keys: Tensor
    values: Tensor
    out: Tensor  # overlaps no input
    spans: Tensor  # int32 [T, 2]: the first row that it sees, and the one after the last
    scale: float
    exact: bool = True  # if not, a back end may round what it multiplies to 16 bits


@dataclass(frozen=True, eq=False, kw_only=True)
class Route:
    """Choose each row's experts from its router logits. Every tie goes to the lowest index.

    Experts are ranked by score + bias. They form `groups` equal runs, each ranked by the sum of its best
    `group_experts` members, and only the best `top_groups` runs are eligible. A chosen expert's weight is its score
    without the bias, over the sum of the chosen scores (plus 1e-20) if `normalize`, times `scale` and its
    own entry of `expert_scales`.
    """

    logits: Tensor  # [T, experts]
    chosen: Tensor  # int32 [T, k], receives expert indices in ascending order
    shares: Tensor  # [T, k], receives their weights
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    bias: Tensor | None = None  # [experts]
    groups: int = 1
    top_groups: int = 1
    group_experts: int = 1
    normalize: bool = False
    scale: float = 1.0
    expert_scales: Tensor | None = None  # [experts]


@dataclass(frozen=True, eq=False, kw_only=True)
class Experts:
    """out += share * down[e](activation(gate[e](x)) * up[e](x)) for each chosen expert e, in ascending order.

    With "clamped", that product is g * sigmoid(1.702 * g) * (u + 1), where g is at most `limit` and u is within it.
    """

    x: Tensor  # [T, hidden]
    gate: Weight  # stacked by expert, as are `up` and `down`, each in its own format
    up: Weight
    down: Weight
    chosen: Tensor  # int32 [T, k]
    shares: Tensor  # [T, k]
    out: Tensor  # [T, hidden], does not overlap `x`
    activation: Literal["silu", "gelu", "clamped"] = "silu"
    limit: float = 0.0
    gate_up_bias: Tensor | None = None  # [experts, 2 * width]: the gate's, and then up's
    down_bias: Tensor | None = None  # [experts, hidden]


@dataclass(frozen=True, eq=False, kw_only=True)
class Convolve:
    """A scan (see `StateBatch`): out[t] = bias + the sum over j of taps[j] * x[t - (size - 1) + j], and then SiLU.

    Its state is the last size - 1 rows of `x`, oldest first, and a token's input is its row.
    """

    x: Tensor  # [T, channels]
    taps: Tensor  # [size, channels]
    out: Tensor  # [T, channels], does not overlap `x`
    bias: Tensor | None = None  # [channels]
    silu: bool = False
    layer: int = 0
    group: int = 0


@dataclass(frozen=True, eq=False, kw_only=True)
class DeltaRule:
    """A scan (see `StateBatch`): the gated delta rule. Value head h reads key head h // (heads / key_heads).

    Queries and keys are divided by sqrt(their squared length + 1e-6). Then, with a head's state S [key_dim, value_dim]:

        S *= exp(-exp(log_rate) * softplus(decay + decay_bias))
        S += outer(key, sigmoid(strength) * (value - key @ S))
        out = query @ S / sqrt(key_dim)

    Its state is each head's S, in an order of the back end's choosing. A token's input is its keys, values, decays and
    strengths: key_heads * key_dim + heads * (value_dim + 2) floats.
    """

    queries: Tensor  # [T, key_heads, key_dim]
    keys: Tensor  # [T, key_heads, key_dim]
    values: Tensor  # [T, heads, value_dim]
    decays: Tensor  # [T, heads]
    strengths: Tensor  # [T, heads]
    log_rate: Tensor  # [heads]
    decay_bias: Tensor  # [heads]
    out: Tensor  # [T, heads, value_dim], overlaps no input
    layer: int = 0
    group: int = 0


Instruction = (
    (Embed | Norm | Elementwise | Linear | HeadLinear)
    | (Angles | ApplyRope | Append | Seal | Attend | SpanAttend)
    | (Route | Experts | Convolve | DeltaRule)
)
