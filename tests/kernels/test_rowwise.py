"""RMSNorm, elementwise functions and RoPE."""

import pytest
import torch

from kvfold.kernels.instructions import Angles, ApplyRope, Elementwise, Norm
from tests.kernels import oracle
from tests.kernels.rig import assert_close, dense_and_strided, heavy


@dense_and_strided
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 5, 17), (2, 1, 576), heavy((70, 2, 4100))])
@pytest.mark.parametrize("in_place", [False, True])
def test_norm(rig, shape, in_place):
    values, gain = torch.randn(shape), torch.randn(shape[-1])
    x = rig.inout(values) if in_place else rig.input(values)
    out = x if in_place else rig.output(*shape)
    rig.run([Norm(x=x, gain=rig.constant(gain), eps=0.1, out=out)], len(x))
    assert_close(out, oracle.rms_norm(values, gain, 0.1), 2e-6)


@pytest.mark.parametrize("size", [0, 1e-10, 1e6])
def test_norm_of_extreme_rows(rig, size):
    values, gain, out = torch.randn(2, 1, 40) * size, torch.randn(40), rig.output(2, 1, 40)
    rig.run([Norm(x=rig.input(values), gain=rig.constant(gain), eps=1e-6, out=out)], 2)
    assert_close(out, oracle.rms_norm(values, gain, 1e-6), 2e-6)


@dense_and_strided
@pytest.mark.parametrize("function", oracle.FUNCTIONS)
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 5, 17)], ids=str)
def test_elementwise(rig, function, shape):
    (x, factor, term), out = torch.randn(3, *shape), rig.output(*shape)
    inputs = {"x": rig.input(x), "factor": rig.input(factor), "term": rig.input(term)}
    rig.run([Elementwise(**inputs, out=out, function=function, x_scale=1.5, scale=-0.3)], len(x))
    assert_close(out, (oracle.FUNCTIONS[function](1.5 * x.double()) * factor + term) * -0.3, 2e-6)


@pytest.mark.parametrize("function", oracle.FUNCTIONS)
def test_functions_over_their_whole_range(rig, function):
    x = torch.cat((torch.logspace(-8, 15, 93), torch.linspace(0, 100, 201)))
    x, out = torch.cat((x, -x)).view(1, 1, -1), rig.output(1, 1, 2 * len(x))
    rig.run([Elementwise(x=rig.input(x), out=out, function=function)], 1)
    expected = oracle.FUNCTIONS[function](x.double())
    torch.testing.assert_close(out.cpu().double(), expected, rtol=2e-6, atol=0 if function == "tanh" else 5e-7)


@pytest.mark.parametrize("rig", ["strided"], indirect=True)
@pytest.mark.parametrize("overwritten", ["x", "factor", "term"])
def test_elementwise_in_place(rig, overwritten):
    values = dict(zip(("x", "factor", "term"), torch.randn(3, 2, 3, 21), strict=True))
    buffers = {name: rig.inout(each) for name, each in values.items()}
    rig.run([Elementwise(**buffers, out=buffers[overwritten], function="silu")], 2)
    assert_close(buffers[overwritten], oracle.silu(values["x"].double()) * values["factor"] + values["term"], 2e-6)


@dense_and_strided
def test_one_gate_for_each_head(rig):
    gates, values = torch.randn(4, 3, 1), torch.randn(4, 3, 21)
    out = rig.inout(values)
    rig.run([Elementwise(x=rig.input(gates), factor=out, out=out, function="sigmoid")], 4)
    assert_close(out, gates.double().sigmoid() * values, 2e-6)


@pytest.mark.heavy
@pytest.mark.parametrize("rows", [1, 3])
def test_capping_a_vocabulary_of_logits(rig, rows):
    values = 20 * torch.randn(rows, 1, 262_147)
    logits = rig.inout(values)
    rig.run([Elementwise(x=logits, out=logits, function="tanh", x_scale=1 / 30, scale=30.0)], rows)
    torch.testing.assert_close(logits.cpu().double(), 30 * (values.double() / 30).tanh(), rtol=3e-6, atol=0)


@dense_and_strided
@pytest.mark.parametrize(("pairs", "growth"), [(1, 0.0), (9, 0.1), (64, 0.0)])
def test_angles(rig, pairs, growth):
    positions = torch.tensor([0, 1, 2, 63, 8191, 131_071, 1_048_575, 7], dtype=torch.int32)
    frequencies = 10_000 ** (-torch.arange(pairs) / pairs)
    cos, sin = rig.output(8, pairs), rig.output(8, pairs)
    inputs = {"positions": rig.input(positions), "frequencies": rig.constant(frequencies)}
    rig.run([Angles(**inputs, gain=1.25, growth=growth, period=63, cos=cos, sin=sin)], 8)
    gain = 1.25 * (1 + growth * (1 + (positions[:, None].double() / 63).floor()).log())
    angles = (positions[:, None].float() * frequencies).double()
    torch.testing.assert_close(cos.cpu().double(), gain * angles.cos(), atol=1e-6, rtol=0)
    torch.testing.assert_close(sin.cpu().double(), gain * angles.sin(), atol=1e-6, rtol=0)


@dense_and_strided
@pytest.mark.parametrize(("tokens", "heads", "pairs"), [(1, 1, 1), (5, 3, 9), (2, 2, 32), heavy(70, 9, 50)])
@pytest.mark.parametrize("interleaved", [False, True], ids=["half", "interleaved"])
def test_rope(rig, tokens, heads, pairs, interleaved):
    values, cos, sin = torch.randn(tokens, heads, 2 * pairs), torch.randn(tokens, pairs), torch.randn(tokens, pairs)
    x = rig.inout(values)
    rig.run([ApplyRope(x=x, cos=rig.input(cos), sin=rig.input(sin), interleaved=interleaved)], tokens)
    assert_close(x, oracle.rope(values, cos, sin, interleaved), 1e-6)


def test_elementwise_within_bounds(rig):
    x, out = torch.randn(3, 2, 21), rig.output(3, 2, 21)
    rig.run([Elementwise(x=rig.input(x), out=out, scale=2.0, bounds=(-0.5, 1.0))], 3)
    assert_close(out, (2 * x).clamp(-0.5, 1), 0)
