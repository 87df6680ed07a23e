"""On one C++ path a row's result has the same bits whatever the chunking, the batch and the number of threads."""

import pytest
import torch

from kvfold.kernels import get_backend
from kvfold.kernels import instructions as ins
from tests.kernels.paging import Shape, Step, attend, chunks, generate
from tests.kernels.rig import Rig, assert_same_bits, every_kv_format, every_weight_format
from tests.kernels.scanning import Convolution, Delta, both_scans, scan_whole
from tests.kernels.schemes import random_rows
from tests.kernels.test_schemes import every_scheme, multiply

pytestmark = pytest.mark.usefixtures("native")


def rig_with(threads, strided=False):
    return Rig(get_backend("cpu", threads), strided)


def assert_rows_stand_alone(compute, x):
    """`compute(rig, rows of x)` gives one result for each row."""
    whole = compute(rig_with(1), x)
    assert whole.isfinite().all()
    for threads in (2, 3):
        assert_same_bits(compute(rig_with(threads, strided=True), x), whole)
    sizes = [1, 2, 3, 4, 5, 7, 13, 1]
    parts = x.split([*sizes, len(x) - sum(sizes)])
    assert_same_bits(torch.cat([compute(rig_with(2), part) for part in parts]), whole)


@every_weight_format
@pytest.mark.parametrize("mode", ["store", "add", "gated"])
def test_linear(rig, format, mode):
    weights = tuple(rig.weight(torch.randn(150, 300), format) for _ in range(2))
    vectors = {"bias": torch.randn(300), "norm_gain": torch.randn(300), "input_scale": torch.randn(300)}

    def compute(rig, x):
        out = rig.inout(x[:, :150] if mode == "gated" else x)
        rig.run([ins.Linear(x=rig.input(x), weights=weights, out=out, mode=mode, norm_eps=1e-5, **vectors)], len(x))
        return out

    assert_rows_stand_alone(compute, torch.randn(140, 300))


@every_weight_format
@pytest.mark.parametrize("tokens", [1, 2])
def test_a_linear_with_fewer_pairs_of_panels_than_threads(rig, format, tokens):
    weights = tuple(rig.weight(torch.randn(rows, 70), format) for rows in (50, 9))
    x, before, bias = torch.randn(tokens, 70), torch.randn(tokens, 59), torch.randn(59)

    def compute(rig):
        out = rig.inout(before)
        rig.run([ins.Linear(x=rig.input(x), weights=weights, out=out, mode="add", bias=bias)], tokens)
        return out

    assert_same_bits(compute(rig_with(6, strided=True)), compute(rig_with(1)))


@every_scheme
def test_linear_whether_or_not_its_weights_are_unpacked_first(rig, format):
    weight, order = rig.holding(random_rows(format, 50, 300)), torch.randperm(300).int()
    assert_rows_stand_alone(lambda rig, x: multiply(rig, x, weight, input_order=order), torch.randn(110, 300))


@every_weight_format
def test_head_linear(rig, format):
    weight = rig.weight(torch.randn(3, 50, 70), format)

    def compute(rig, x):
        out = rig.output(len(x), 3, 50)
        rig.run([ins.HeadLinear(x=rig.input(x), weight=weight, out=out)], len(x))
        return out

    assert_rows_stand_alone(compute, torch.randn(70, 3, 70))


@every_weight_format
def test_routed_experts(rig, format):
    router = rig.weight(torch.randn(6, 70) / 8, format)
    sizes = {"gate": (6, 50, 70), "up": (6, 50, 70), "down": (6, 70, 50)}
    weights = {name: rig.weight(torch.randn(size), format) for name, size in sizes.items()}

    def compute(rig, x):
        logits, out, rows = rig.output(len(x), 6), rig.inout(x), rig.input(x)
        choice = {"chosen": rig.output(len(x), 3, dtype=torch.int32), "shares": rig.output(len(x), 3)}
        program = [
            ins.Linear(x=rows, weights=(router,), out=logits),
            ins.Route(logits=logits, normalize=True, **choice),
            ins.Experts(x=rows, out=out, **weights, **choice),
        ]
        rig.run(program, len(x))
        return out

    assert_rows_stand_alone(compute, torch.randn(90, 70))


def test_norm_and_rope():
    gain, frequencies = torch.randn(38), torch.rand(19)

    def compute(rig, x):
        out, positions = rig.inout(x), rig.input((x[:, 0, 0].abs() * 5000).int())
        table = {"cos": rig.output(len(x), 19), "sin": rig.output(len(x), 19)}
        program = [
            ins.Norm(x=out, gain=gain, eps=1e-6, out=out),
            ins.Angles(positions=positions, frequencies=frequencies, gain=1.1, **table),
            ins.ApplyRope(x=out, **table),
            ins.Elementwise(x=out, function="gelu", factor=out, out=out),
            ins.ApplyRope(x=out, interleaved=True, **table),
        ]
        rig.run(program, len(x))
        return out

    assert_rows_stand_alone(compute, torch.randn(70, 3, 38))


@both_scans
def test_scans(kind):
    scan = Convolution(1100, 4) if kind == "convolve" else Delta(2, 6, 24, 72)
    tokens = scan.tokens(70)
    alone = scan_whole(rig_with(1), scan, tokens)
    for threads in (2, 3):
        for actual, expected in zip(scan_whole(rig_with(threads, strided=True), scan, tokens), alone, strict=True):
            assert_same_bits(actual, expected)


def sequence(shape, length):
    return shape.queries(length), *shape.tokens(length)


@every_kv_format
@pytest.mark.parametrize("kind", ["plain", "latent", "every_option"])
def test_attention(kv, kind):
    shape = Shape(kv, 1, 3, 17, 24, latent=kind == "latent")
    options = {"window": 530, "softcap": 5.0, "slopes": torch.rand(3) / 50, "sinks": torch.randn(3)}
    options = options if kind == "every_option" else {}
    ours, other = sequence(shape, 1100), sequence(shape, 600)
    (whole,) = generate(rig_with(1), shape, [ours], [[1100]], **options)
    assert whole.isfinite().all()
    uneven = [[count] for count in (1, 62, 1, 1, 445, 1, 1, 1, 7, 500, 3, 1, 1, 2, 60, 1, 11, 1)]
    assert_same_bits(generate(rig_with(2), shape, [ours], uneven, **options)[0], whole)
    batched = [[550, 100], [1, 950], [0, 1], [1, 1], [47, 1], [1, 47]]
    assert_same_bits(generate(rig_with(3, strided=True), shape, [other, ours], batched, **options)[1], whole)


def test_attention_is_the_same_after_layers_that_attend_otherwise(rig):
    shape, wider = Shape("int8"), Shape("int8", group=3)
    step = Step.random(rig, shape, (700, 70))
    layers = [(shape, {"window": 8}), (shape, {}), (shape, {"causal": False}), (wider, {}), (shape, {"window": 8})]
    program = [attend(rig, each, each.queries(70), **options) for each, options in layers]
    rig.run(program, 70, step.batch)
    for op in program:
        together = op.out.clone()
        rig.run([op], 70, step.batch)
        assert_same_bits(together, op.out)


@pytest.mark.parametrize("kv", ["f16", "int8", "int4"])
def test_a_window_of_8_in_any_chunks(rig, kv):
    shape = Shape(kv)
    tokens = [sequence(shape, 140)]
    (whole,) = generate(rig, shape, tokens, [[140]], window=8)
    assert whole.isfinite().all()
    for size in (1, 7, 8, 9, 100):
        assert_same_bits(generate(rig, shape, tokens, chunks(140, size), window=8)[0], whole)
