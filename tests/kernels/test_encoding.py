"""What encoders add: LayerNorm, a function after a linear, and attention within spans."""

import pytest
import torch

from kvfold import KvfoldError
from kvfold.formats.weight_format import F32, INT8
from kvfold.kernels.instructions import Linear, Norm, SpanAttend
from tests.kernels import oracle
from tests.kernels.rig import assert_close, assert_same_bits, dense_and_strided, heavy, linear_error


def spans_of(lengths):
    ends = torch.tensor(lengths).cumsum(0)
    return torch.stack([ends - torch.tensor(lengths), ends], 1).repeat_interleave(torch.tensor(lengths), 0).int()


def attend(rig, qkv, spans, rows=None, exact=True):
    out, inputs = rig.output(*qkv.shape[1:]), dict(zip(("queries", "keys", "values"), map(rig.input, qkv), strict=True))
    op = SpanAttend(**inputs, out=out, spans=rig.input(spans), scale=0.4, exact=exact)
    rig.run([op], len(spans) if rows is None else rows)
    return out


def dense(qkv, spans):
    queries, keys, values = qkv.double()
    seen = (spans[:, :1] <= torch.arange(len(spans))) & (torch.arange(len(spans)) < spans[:, 1:])
    scores = (0.4 * torch.einsum("qhd,khd->hqk", queries, keys)).masked_fill(~seen, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)


@dense_and_strided
@pytest.mark.parametrize("shape", [(3, 5, 17), (2, 1, 384)], ids=str)
@pytest.mark.parametrize("in_place", [False, True])
def test_layer_norm(rig, shape, in_place):
    values, (gain, bias) = torch.randn(shape) + 3, torch.randn(2, shape[-1])
    x = rig.inout(values) if in_place else rig.input(values)
    out = x if in_place else rig.output(*shape)
    rig.run([Norm(x=x, gain=rig.constant(gain), bias=rig.constant(bias), eps=0.1, out=out)], len(x))
    assert_close(out, oracle.rms_norm(values - values.double().mean(-1, keepdim=True), gain, 0.1) + bias, 2e-6)


@pytest.mark.parametrize("rig", ["strided"], indirect=True)
@pytest.mark.parametrize(("format", "rows"), [(F32, 1), (INT8, 13)], ids=["f32", "int8"])
def test_a_function_after_a_linear(rig, format, rows):
    x, matrix, bias, out = torch.randn(rows, 40), torch.randn(53, 40) / 6, torch.randn(53), rig.output(rows, 53)
    weights = (rig.weight(matrix, format),)
    rig.run([Linear(x=rig.input(x), weights=weights, bias=rig.constant(bias), out=out, function="gelu_erf")], rows)
    expected = oracle.FUNCTIONS["gelu_erf"](x.double() @ matrix.double().T + bias)
    assert_close(out, expected, linear_error(rig.backend, format) + (format is INT8) * 0.01)


@dense_and_strided
@pytest.mark.parametrize(
    ("lengths", "heads", "dim"),
    [([1], 1, 1), ([5, 1, 49, 17, 67], 2, 19), heavy([128, 65, 33, 300], 3, 32), heavy([97], 2, 72)],
)
@pytest.mark.parametrize(("exact", "error"), [(True, 2e-5), (False, 1e-3)])
def test_each_row_sees_only_its_span(rig, lengths, heads, dim, exact, error):
    qkv, spans = torch.randn(3, sum(lengths), heads, dim), spans_of(lengths)
    assert_close(attend(rig, qkv, spans, exact=exact), dense(qkv, spans), error)


@pytest.mark.parametrize("size", [0, 1e-6, 1, -1e6])
def test_rounded_sums_do_not_overflow_when_every_product_is_at_its_largest(rig, native, size):
    qkv = torch.full((3, 130, 1, 128), float(size))
    torch.testing.assert_close(attend(rig, qkv, spans_of([130]), exact=False).cpu(), qkv[2], rtol=1e-3, atol=0)


def test_rounding_keeps_the_many_small_weights_beside_a_sink(rig, native):
    qkv = torch.ones(3, 1000, 1, 1)
    qkv[1, 0], qkv[2, 0] = 28, 0  # each other key has 2e-5 of its weight, and together they have 2%
    found = attend(rig, qkv, spans_of([1000]), exact=False)
    torch.testing.assert_close(found.double(), dense(qkv, spans_of([1000])), rtol=0.07, atol=0)


@pytest.mark.parametrize("part", range(3))
def test_rounding_does_not_hide_a_nan(rig, native, part):
    qkv = torch.randn(3, 70, 1, 8)
    qkv[part, 3, 0, 5] = torch.nan
    assert attend(rig, qkv, spans_of([70]), exact=False)[3, 0, 5].isnan()


def test_overlapping_spans_and_large_scores(rig):
    qkv, starts = 8 * torch.randn(3, 60, 1, 8), torch.randint(30, (60,))
    spans = torch.stack([starts, starts + torch.randint(1, 31, (60,))], 1).int()
    assert_close(attend(rig, qkv, spans), dense(qkv, spans), 1e-4)


@pytest.mark.parametrize("exact", [True, False])
def test_a_text_has_the_same_bits_alone_and_whatever_its_neighbours_hold(rig, native, exact):
    qkv = torch.full((3, 120, 2, 32), torch.nan)
    qkv[:, 7:107] = torch.randn(3, 100, 2, 32)
    together = attend(rig, qkv, spans_of([7, 100, 13]), exact=exact)
    assert_same_bits(together[7:107], attend(rig, qkv[:, 7:107], spans_of([100]), exact=exact))


@pytest.mark.parametrize("span", [(-1, 2), (1, 1), (0, 3)])
def test_a_span_outside_the_run_is_refused(rig, native, span):
    with pytest.raises(KvfoldError, match="not a run of the 2 rows"):
        attend(rig, torch.randn(3, 4, 1, 8), torch.tensor([span] * 4).int(), rows=2)
