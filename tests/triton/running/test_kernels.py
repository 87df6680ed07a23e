"""What is particular to this back end. tests/kernels has what every back end must do."""

from dataclasses import replace

import pytest
import torch

from kvfold.formats import pages as codec
from kvfold.formats.catalog import KV_FORMATS, PAGE
from kvfold.formats.weight_format import BF16, F32, FP8_E4M3, INT4, INT8
from kvfold.kernels import instructions as ins
from kvfold.kernels.batch import Pages
from kvfold.kernels.reference import ReferenceBackend
from kvfold.kernels.triton.append import RopeAppend
from kvfold.kernels.triton.lowering import fuse
from tests.kernels import oracle
from tests.kernels.paging import LAYER, Shape, Step, attend, check, indices, poisoned_pages, writes
from tests.kernels.rig import HALF, assert_close, assert_same_bits, every_kv_format
from tests.kernels.scanning import Convolution, Delta, Feed, Scanner, both_scans


def test_a_replay_follows_its_batch_and_touches_only_its_rows(rig):
    shape = Shape("int8", 1)
    step = Step.random(rig, shape, (150, 1), (70, 1), (130, 1), (5, 1))
    op = attend(rig, shape, torch.zeros(4, 2, 32))
    program, batch = rig.backend.compile([op]), step.batch
    for order in ([0, 1, 2, 3], [3, 2, 1, 0], [2, 0, 3], [1, 3, 0, 2]):  # one bucket, so all but the first replay
        rows, queries = len(order), shape.queries(4)
        op.queries[:rows], op.out[:] = rig.constant(queries[order]), 7
        tables = {name: getattr(batch, name)[order] for name in ("lengths", "open_table", "packed_table")}
        program(rows, [replace(batch, starts=indices(range(rows + 1)), **tables)])
        assert_close(op.out[:rows], step.expected(queries)[0][order], HALF)
        assert (op.out[rows:] == 7).all()


def test_a_replay_follows_a_pool_that_has_moved(rig):
    shape = Shape("int8", 1)
    step, queries = Step.random(rig, shape, (70, 1)), shape.queries(1)
    op, pages = attend(rig, shape, queries), step.batch.pages
    program = rig.backend.compile([op])
    for _ in range(2):
        program(1, [step.batch])
    moved = replace(step.batch, pages=replace(pages, packed=pages.packed.clone()))
    pages.packed[:] = 255
    program(1, [moved])
    assert_close(op.out, step.expected(queries)[0], HALF)


@pytest.mark.parametrize(("dim", "interleaved"), [(32, False), (20, False), (6, True)])
def test_rope_fused_with_the_cache_write_equals_the_two_apart(rig, dim, interleaved):
    shape, start, results = Shape("int4", 2, 1, dim, dim), torch.randn(5, 7, dim), []
    cos, sin = rig.constant(torch.randn(2, 5, dim // 2))
    for together in (True, False):
        qkv, pages = rig.inout(start), poisoned_pages(rig, shape, 2)
        ops = [
            ins.ApplyRope(x=qkv[:, :5], cos=cos, sin=sin, interleaved=interleaved),
            ins.Append(keys=qkv[:, 3:5], values=qkv[:, 5:], layer=LAYER),
        ]
        assert isinstance(fuse(ops)[0], RopeAppend)
        for part in [ops] if together else [ops[:1], ops[1:]]:
            rig.run(part, 5, writes(pages, [62, 63, -1, 64, 3]))
        results.append((qkv, pages.open[:, LAYER].view(torch.float16)))
    torch.testing.assert_close(*results, equal_nan=True)


def test_rope_is_not_fused_with_other_keys_or_with_values_that_it_rotates():
    x, angles = torch.zeros(2, 4, 8), torch.zeros(2, 4)
    rope = ins.ApplyRope(x=x[:, :3], cos=angles, sin=angles)
    for keys, values in [(x[:, :1], x[:, 3:]), (x[:, 2:3], x[:, 2:3]), (x[:, 2:3].clone(), x[:, 3:])]:
        assert len(fuse([rope, ins.Append(keys=keys, values=values)])) == 2


@pytest.mark.parametrize("kv", [name for name, format in KV_FORMATS.items() if format.packs])
def test_sealing_gives_the_codec_s_bytes(rig, kv):
    """Magnitudes over all of f16's range reach FP8's subnormals, ties, and scales that underflow."""
    shape = Shape(kv, 2, 1, 48, 48)
    pages = poisoned_pages(rig, shape, 1)
    size = pages.open.shape[-1] // 2
    numbers = torch.randn(2, size) * torch.stack(
        (2 ** (torch.rand(size) * 37 - 24), 2 ** torch.linspace(-24, 13, size))
    )
    pages.open[0, LAYER] = rig.constant(numbers.half().view(torch.uint8))
    rig.run([ins.Seal(layer=LAYER)], 1, writes(pages, seals=[(0, 0)]))
    assert_same_bits(pages.packed[0, LAYER], codec.seal(shape.layout, pages.open[0, LAYER].cpu()))


@every_kv_format
def test_numbers_at_the_ends_of_f16_stay_finite(rig, kv):
    shape = Shape(kv, 1, 1, latent=True)
    keys, values = (x.sign() * codec.F16_MAX for x in shape.tokens(130))
    check(Step(rig, shape, [(keys, values)], [1]), scale=1e-6)


@pytest.mark.parametrize("kv", ["f16", "k4v2", "fp8_e5m2"])
@pytest.mark.parametrize("latent", [False, True], ids=["plain", "latent"])
def test_heads_wider_than_a_slab(rig, kv, latent):
    check(Step.random(rig, Shape(kv, 1, 2, 140, 300, latent), (131, 2)))


@pytest.mark.parametrize("kv", ["k4v2", "k8v4", "fp8_e4m3"])
def test_tiles_that_fill_the_matrix_units(rig, kv):
    """They take their channels in narrower slabs, of which these heads have two."""
    check(Step.random(rig, Shape(kv, 1, 7, 80, 80), (150, 22)))


@pytest.mark.parametrize("kv", ["int4", "k4v2"])
def test_queries_on_either_side_of_a_span_s_end(rig, kv):
    """Every full page but the first has both forms, so only a query's position can choose."""
    shape = Shape(kv, 1)
    check(Step.random(rig, shape, (shape.span + 2, 4), (shape.span + 2 * PAGE + 1, 1), keep_open=True))


def test_runs_of_either_form_in_any_order(rig):
    """Three programs fill the interpreter's chip, so nothing is split, and one run outlasts the look-ahead."""
    shape = Shape("int8", 1, 1, 16, 16)
    step = Step.random(rig, shape, (140 * PAGE + 3, 1), *[(1, 1)] * 2, keep_open=True)
    step.batch.packed_table[0, [0, 2, 3, 5]] = -1
    queries = shape.queries(3)
    reference = attend(rig, shape, queries)
    ReferenceBackend(rig.backend.device).run([reference], 3, [step.batch])
    assert_close(step.actual(queries)[0], reference.out.cpu(), HALF)


def test_slots_past_four_gigabytes(rig):
    """On the host the memory between the slots is never touched, and so never taken."""
    shape, slot = Shape("int8", 1), 5
    layout, (keys, values), queries = shape.layout, shape.tokens(PAGE + 1), shape.queries(1)
    memory = torch.empty((slot + 1) << 30, dtype=torch.uint8, device=rig.backend.device).view(-1, 2, 1, 1 << 29)
    pages = Pages(layout, memory[..., : layout.open_bytes], memory[..., -layout.packed_bytes :])
    append = ins.Append(keys=rig.input(keys), values=rig.input(values), layer=LAYER)
    batch = writes(pages, [*range(slot * PAGE, slot * PAGE + PAGE), (slot - 1) * PAGE], [(slot, slot)])
    rig.run([append, ins.Seal(layer=LAYER)], PAGE + 1, batch)
    tables = {"open_table": indices([[-1, slot - 1]]), "packed_table": indices([[slot, -1]])}
    op = attend(rig, shape, queries)
    rig.run([op], 1, replace(batch, starts=indices([0, 1]), lengths=indices([PAGE + 1]), **tables))
    assert_close(op.out, oracle.attention(queries, keys, values, op.scale)[0], 0.03)


@pytest.mark.parametrize("format", [BF16, INT4, FP8_E4M3], ids=str)
@pytest.mark.parametrize("size", [1e-12, 1e9])
def test_many_rows_far_outside_f16(rig, format, size):
    x, matrix, out = torch.randn(5, 300) * size ** torch.rand(5, 1), torch.randn(20, 300), rig.output(5, 20)
    rig.run([ins.Linear(x=rig.input(x), weights=(rig.weight(matrix, format),), out=out)], 5)
    lengths = x.double().norm(dim=1, keepdim=True)
    assert_close(out.cpu() / lengths, x / lengths @ oracle.stored(matrix, format).T, HALF)


def test_a_tile_of_128_rows_is_added_in_two_halves(rig):
    x, matrix, start = torch.randn(100, 128), torch.randn(20, 128) / 11, torch.randn(100, 20)
    out = rig.inout(start)
    rig.run([ins.Linear(x=rig.input(x), weights=(rig.weight(matrix, INT4),), out=out, mode="add")], 100)
    assert_close(out, start + x.double() @ oracle.stored(matrix, INT4).T, HALF)


def test_an_expert_with_more_than_its_share_of_rows(rig):
    x, (gate, up, down), out = torch.randn(40, 32), torch.randn(3, 8, 32, 32) / 6, rig.inout(torch.zeros(40, 32))
    weights = {name: rig.weight(w, F32) for name, w in {"gate": gate, "up": up, "down": down}.items()}
    choice = {"chosen": rig.input(torch.full((40, 1), 6).int()), "shares": rig.input(torch.ones(40, 1))}
    rig.run([ins.Experts(x=rig.input(x), out=out, **weights, **choice)], 40)
    assert_close(out, (oracle.silu(x.double() @ gate[6].double().T) * (x @ up[6].T)) @ down[6].double().T)


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("index", [-1, 3, 2**31 - 1])
def test_indices_that_the_host_cannot_check_give_nan(rig, rows, index):
    ids = rig.input(torch.tensor([[index], [0], [1], [2]]).int())
    x, out, stack = rig.input(torch.ones(4, 8)), rig.inout(torch.zeros(2, 4, 8)), torch.ones(3, 8, 8)
    weights = dict.fromkeys(("gate", "up", "down"), rig.weight(stack, INT8))
    embed = ins.Embed(table=rig.weight(stack[0, :3], INT8), ids=ids[:, 0], out=out[0])
    rig.run([embed, ins.Experts(x=x, chosen=ids, shares=x[:, :1], out=out[1], **weights)], rows)
    assert out[:, 0].isnan().all()
    assert out[:, 1:].isfinite().all()


@pytest.mark.filterwarnings("ignore:All-NaN slice")  # from the interpreter
def test_nan_logits_still_choose_experts_that_exist(rig):
    chosen, shares = rig.output(1, 3, dtype=torch.int32), rig.output(1, 3)
    logits = rig.input(torch.full((1, 12), torch.nan))
    rig.run([ins.Route(logits=logits, chosen=chosen, shares=shares, groups=4, top_groups=2)], 1)
    assert chosen.tolist() == [[0, 1, 2]]
    assert shares.isnan().all()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_step_never_waits_for_the_device(rig):
    shape = Shape("int8")
    step = Step.random(rig, shape, (150, 1), (70, 1))
    program = rig.backend.compile([attend(rig, shape, shape.queries(2))])
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3):
            program(2, [step.batch])
    finally:
        torch.cuda.set_sync_debug_mode("default")


@both_scans
def test_a_replayed_scan_follows_its_slots_guesses_and_saves(rig, kind):
    scan = Convolution(20, 4) if kind == "convolve" else Delta(1, 1, 4, 6)
    sequences, scanner = [scan.tokens(4) for _ in range(4)], Scanner(rig, scan, slots=4, snapshots=1)
    scanner.states.live[:, LAYER, : scan.state] = 0
    x = rig.constant(scan.tokens(4))
    op = scan.instruction(rig, x)
    program, done, held = rig.backend.compile([op]), [0] * 4, [0] * 4
    # One bucket. The third step is the first to hold a token, and the last two replay the graphs of earlier ones.
    for order, hold in [([0, 1, 2, 3], 0), ([3, 1, 0], 0), ([2, 0, 3], 1), ([1, 3, 2], 1), ([2, 1, 0], 0)]:
        feeds = [Feed(s, sequences[s][done[s] :][:1], held[s], hold) for s in order]
        feeds[-1].saves = ((feeds[-1].replays + 1, 0),)
        x[: len(order)], op.out[:] = rig.constant(torch.cat([feed.tokens for feed in feeds])), 7
        program(len(order), [scanner.batch(*feeds)])
        assert_close(op.out[: len(order)], torch.stack([scan.expected(sequences[s])[done[s]] for s in order]))
        assert (op.out[len(order) :] == 7).all()
        assert torch.equal(scanner.snapshot(0), scanner.state(order[-1])) == (not hold)
        for s in order:
            done[s], held[s] = done[s] + 1, hold
