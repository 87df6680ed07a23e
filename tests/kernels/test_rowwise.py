"""RMSNorm and RoPE."""

import pytest
import torch

from kvfold.kernels.instructions import Angles, Norm, Rope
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
@pytest.mark.parametrize("pairs", [1, 9, 64])
def test_angles(rig, pairs):
    positions = torch.tensor([0, 1, 2, 63, 8191, 131_071, 1_048_575, 7], dtype=torch.int32)
    frequencies = 10_000 ** (-torch.arange(pairs) / pairs)
    cos, sin = rig.output(8, pairs), rig.output(8, pairs)
    op = Angles(positions=rig.input(positions), frequencies=rig.constant(frequencies), gain=1.25, cos=cos, sin=sin)
    rig.run([op], 8)
    angles = (positions[:, None].float() * frequencies).double()
    torch.testing.assert_close(cos.cpu().double(), 1.25 * angles.cos(), atol=1e-6, rtol=0)
    torch.testing.assert_close(sin.cpu().double(), 1.25 * angles.sin(), atol=1e-6, rtol=0)


@dense_and_strided
@pytest.mark.parametrize(("tokens", "heads", "pairs"), [(1, 1, 1), (5, 3, 9), (2, 2, 32), heavy(70, 9, 50)])
@pytest.mark.parametrize("interleaved", [False, True], ids=["half", "interleaved"])
def test_rope(rig, tokens, heads, pairs, interleaved):
    values, cos, sin = torch.randn(tokens, heads, 2 * pairs), torch.randn(tokens, pairs), torch.randn(tokens, pairs)
    x = rig.inout(values)
    rig.run([Rope(x=x, cos=rig.input(cos), sin=rig.input(sin), interleaved=interleaved)], tokens)
    assert_close(x, oracle.rope(values, cos, sin, interleaved), 1e-6)
