"""Programs: recorded once, run many times over fewer rows than their buffers hold, on several batches."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from kvfold.formats.weight_format import F32, INT8
from kvfold.kernels import instructions as ins
from tests.kernels import oracle
from tests.kernels.paging import LAYER, POISON, Shape, Step, attend, indices, poisoned_pages, writes
from tests.kernels.rig import Rig, assert_close, assert_same_bits, attention_error
from tests.kernels.scanning import Convolution, Feed, Scanner


def test_a_run_touches_only_its_rows(rig):
    ids, x, y = rig.input(torch.tensor([1, 2, 10**6, -1], dtype=torch.int32)), rig.output(4, 8), rig.output(4, 8)
    normed, heads, cos, sin = rig.output(4, 2, 4), rig.output(4, 2, 4), rig.output(4, 2), rig.output(4, 2)
    choice = {"chosen": rig.output(4, 2, dtype=torch.int32), "shares": rig.output(4, 2)}
    square, stack = rig.weight(torch.randn(8, 8), INT8), rig.weight(torch.randn(8, 8, 8), INT8)
    program = [
        ins.Embed(table=square, ids=ids, out=x),
        ins.Linear(x=x, weights=(square,), out=y),
        ins.Norm(x=y.view(4, 2, 4), gain=rig.constant(torch.ones(4)), eps=1e-6, out=normed),
        ins.Angles(positions=ids, frequencies=rig.constant(torch.rand(2)), gain=1.0, cos=cos, sin=sin),
        ins.ApplyRope(x=normed, cos=cos, sin=sin),
        ins.HeadLinear(x=normed, weight=rig.weight(torch.randn(2, 4, 4), F32), out=heads),
        ins.Elementwise(x=normed, function="tanh", out=heads),
        ins.Route(logits=x, **choice),
        ins.Experts(x=x, gate=stack, up=stack, down=stack, out=y, **choice),
    ]
    outputs = [x, y, normed, heads, cos, sin, *choice.values()]
    for out in outputs:
        out[2:] = 7
    rig.run(program, 2)
    for out in outputs:
        assert out[:2].isfinite().all()
        assert (out[2:] == 7).all()


def test_a_program_reads_its_buffers_and_batch_afresh(rig):
    shape = Shape("int8")
    op = attend(rig, shape, torch.zeros(9, 4, 32))
    program = rig.backend.compile([op])
    for sizes in ([(70, 9)], [(130, 1), (3, 2)], [(200, 1)]):
        step, rows = Step.random(rig, shape, *sizes), sum(count for _, count in sizes)
        queries = shape.queries(rows)
        op.queries[:rows], op.out[:] = queries, 7
        program(rows, [step.batch])
        assert_close(op.out[:rows], step.expected(queries)[0], attention_error(rig.backend, "int8"))
        assert (op.out[rows:] == 7).all()


def test_group_picks_the_batch(rig):
    steps = [Step.random(rig, shape, (140, 2)) for shape in (Shape("f16"), Shape("int4", 1, 3, 16, 48))]
    queries = [step.shape.queries(2) for step in steps]
    ops = [attend(rig, step.shape, queries[group], group=group) for group, step in enumerate(steps)]
    shape = Shape("int8")
    pages, (keys, values) = poisoned_pages(rig, shape, 2), shape.tokens(2)
    pages.open[1] = 0
    append = ins.Append(keys=rig.input(keys), values=rig.input(values), layer=LAYER, group=2)
    batches = [*(step.batch for step in steps), writes(pages, [64, 65], [(1, 0)])]
    rig.run([append, ins.Seal(layer=LAYER, group=2), *ops], 2, *batches)
    for step, op, rows in zip(steps, ops, queries, strict=True):
        assert_close(op.out, step.expected(rows)[0], attention_error(rig.backend, step.shape.kv))
    assert pages.open[1, LAYER].any()
    assert (pages.packed[0, LAYER] != POISON).any()


def test_a_later_layer_attends_to_pages_that_it_did_not_write(rig):
    """Between the two layers, a scan takes its batch from another group."""
    shape, scan = Shape("int8", 1), Convolution(5, 2)
    pages, (keys, values), queries = poisoned_pages(rig, shape, 2), shape.tokens(66), shape.queries(66)
    tables = {"open_table": indices([[0, 1]]), "packed_table": indices([[1, -1]])}
    batch = replace(writes(pages, range(66), [(0, 1)]), starts=indices([0, 66]), lengths=indices([66]), **tables)
    scanner, x = Scanner(rig, scan), scan.tokens(66)
    scanner.state(0).zero_()
    owner, sharer = (attend(rig, shape, queries) for _ in range(2))
    convolve = replace(scan.instruction(rig, rig.input(x)), group=1)
    append = ins.Append(keys=rig.input(keys), values=rig.input(values), layer=LAYER)
    rig.run([append, ins.Seal(layer=LAYER), owner, convolve, sharer], 66, batch, scanner.batch(Feed(0, x)))
    assert_close(sharer.out, oracle.attention(queries, keys, values, owner.scale)[0], 0.05)
    assert_same_bits(sharer.out, owner.out)
    assert_close(convolve.out, scan.expected(x))


def test_a_program_keeps_its_tensors_alive(rig):
    x, matrix, bias, out = torch.randn(3, 500), torch.randn(300, 500), torch.randn(300), rig.output(3, 300)
    op = ins.Linear(x=rig.input(x), weights=(rig.weight(matrix, F32),), bias=rig.input(bias), out=out)
    program = rig.backend.compile([op])
    del op
    gc.collect(0)
    litter = [rig.output(*size) for size in ((3, 500), (300, 500), (300,))]
    program(3)
    assert_close(out, x.double() @ oracle.stored(matrix, F32).T + bias)
    assert all(tensor.isnan().all() for tensor in litter)


def test_no_rows_and_no_instructions(rig):
    out = rig.output(2, 1, 4)
    rig.run([], 2)
    rig.run([ins.Norm(x=rig.input(torch.ones(2, 1, 4)), gain=rig.constant(torch.ones(4)), eps=0.0, out=out)], 0)
    assert out.isnan().all()


@pytest.mark.heavy
def test_many_threads_share_a_back_end(backend):
    step = Step.random(Rig(backend), Shape("int8"), (700, 3))
    ops = [attend(step.rig, step.shape, step.shape.queries(3)) for _ in range(4)]

    def run(op, times):
        outs = [torch.empty_like(op.out) for _ in range(times)]
        for out in outs:
            backend.run([replace(op, out=out)], 3, [step.batch])
        return torch.stack(outs)

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(run, ops, [5] * 4))
    for op, outs in zip(ops, together, strict=True):
        assert (outs == run(op, 1)).all()
