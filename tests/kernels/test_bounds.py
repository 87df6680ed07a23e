"""The C++ paths check every index and shape before they follow a pointer."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvfold import KvfoldError
from kvfold.formats.catalog import PAGE, Element
from kvfold.formats.weight_format import INT4, INT8
from kvfold.formats.weights import quantize
from kvfold.kernels import instructions as ins
from kvfold.kernels.batch import States
from tests.kernels.paging import LAYER, LAYERS, POISON, Shape, Step, attend, indices, poisoned_pages, writes
from tests.kernels.scanning import ROOM, SMALL, Convolution, Delta, Feed, Scanner, both_scans

pytestmark = pytest.mark.usefixtures("native")
SHAPE = Shape("int8")
INT_MAX = 2**31 - 1


def refused(cause, rig, op, rows, *batches):
    with pytest.raises(KvfoldError, match=cause):
        rig.backend.run([op], rows, batches)


def with_entry(table, at, value):
    table = table.copy()
    table[at] = value
    return table


@pytest.mark.parametrize(
    ("slots", "cause"),
    [
        *(([0, slot], f"slots holds {slot},") for slot in (2 * PAGE, -2, INT_MAX, -INT_MAX)),
        ([0], "slots has 1 entries"),
    ],
    ids=str,
)
def test_bad_slots_write_nothing(rig, slots, cause):
    pages, (keys, values) = poisoned_pages(rig, SHAPE, 2), SHAPE.tokens(2)
    refused(cause, rig, ins.Append(keys=keys, values=values), 2, writes(pages, slots))
    assert (pages.open == POISON).all()


@pytest.mark.parametrize("seal", [(2, 0), (0, 2), (-1, 0), (0, -1), (INT_MAX, 0), (0, INT_MAX)], ids=str)
def test_bad_seals_write_nothing(rig, seal):
    pages = poisoned_pages(rig, SHAPE, 2)
    pages.open[:] = 0
    refused(f"seals holds {sum(seal)},", rig, ins.Seal(), 1, writes(pages, seals=[(1, 1), seal]))
    assert (pages.packed == POISON).all()


BAD_BATCHES = [  # what the error says, and the fault
    ("open_table holds", lambda b: {"open_table": with_entry(b.open_table, (0, 2), len(b.pages.open))}),
    ("packed_table holds", lambda b: {"packed_table": with_entry(b.packed_table, (0, 1), len(b.pages.packed))}),
    (f"packed_table holds {INT_MAX}", lambda b: {"packed_table": with_entry(b.packed_table, (0, 0), INT_MAX)}),
    ("packed_table holds -7", lambda b: {"packed_table": with_entry(b.packed_table, (0, 0), -7)}),
    ("sequence 0 .* page 1.* neither", lambda b: {"packed_table": with_entry(b.packed_table, (0, 1), -1)}),
    ("sequence 1 .* page 0.* neither", lambda b: {"open_table": with_entry(b.open_table, (1, 0), -1)}),
    (f"lengths holds {3 * PAGE + 1}", lambda b: {"lengths": indices([3 * PAGE + 1, 5])}),
    (f"lengths holds {INT_MAX}", lambda b: {"lengths": indices([150, INT_MAX])}),
    ("lengths holds -5", lambda b: {"lengths": indices([150, -5])}),
    ("starts has size 3 where 2", lambda b: {"lengths": indices([150])}),
    ("starts must not decrease", lambda b: {"starts": indices([0, 3, 2])}),
    ("starts holds -1", lambda b: {"starts": indices([-1, 1, 3])}),
    ("starts holds 4", lambda b: {"starts": indices([0, 1, 4])}),
    ("starts has size 2 where 3", lambda b: {"starts": indices([0, 3])}),
    ("open_table has size 1", lambda b: {"open_table": b.open_table[:1].copy()}),
    ("packed_table has size 1", lambda b: {"packed_table": b.packed_table[:, :1].copy()}),
    ("open_table must be.* int32", lambda b: {"open_table": b.open_table.astype(np.int64)}),
    ("open has.* axis 3", lambda b: {"pages": replace(b.pages, open=b.pages.open[..., :-64].clone())}),
    ("packed has.* axis 3", lambda b: {"pages": replace(b.pages, packed=b.pages.packed[..., :-64].clone())}),
    ("packed has.* axis 1", lambda b: {"pages": replace(b.pages, packed=b.pages.packed[:, :1].clone())}),
    ("packed has.* axis 2", lambda b: {"pages": replace(b.pages, packed=b.pages.packed[:, :, :1].clone())}),
]
BAD_ATTENDS = [
    (f"layer {LAYERS} is not", {"layer": LAYERS}),
    ("layer -1 is not", {"layer": -1}),
    ("group 1 has no batch", {"group": 1}),
    ("queries has 4 heads of 48", {"queries": torch.zeros(3, 4, 48)}),
    ("out has 4 heads of 16", {"out": torch.zeros(3, 4, 16)}),
    ("out has.* axis 1", {"out": torch.zeros(3, 2, 32)}),
    ("a buffer has only 2", {"out": torch.zeros(2, 4, 32)}),
    ("3 heads, not a multiple", {"queries": torch.zeros(3, 3, 32), "out": torch.zeros(3, 3, 32), "lse": None}),
    ("latent_queries must be given", {"latent_queries": torch.zeros(3, 4, 32)}),
    ("queries must be.* float32", {"queries": torch.zeros(3, 4, 32).half()}),
    ("queries's last axis", {"queries": torch.zeros(3, 4, 64)[..., ::2]}),
    ("slopes has shape", {"slopes": torch.zeros(3)}),
    ("sinks has shape", {"sinks": torch.zeros(3)}),
    ("mask covers 149", {"mask": torch.zeros(3, 4, 149)}),
    ("a buffer has only 2", {"mask": torch.zeros(2, 4, 150)}),
    ("mask has.* axis 1", {"mask": torch.zeros(3, 2, 150)}),
    ("lse has shape", {"lse": torch.zeros(3, 3)}),
]


def test_bad_attention(rig):
    step = Step.random(rig, SHAPE, (150, 1), (5, 2))
    op = attend(rig, SHAPE, SHAPE.queries(3))
    for cause, change in BAD_BATCHES:
        refused(cause, rig, op, 3, replace(step.batch, **change(step.batch)))
    for cause, change in BAD_ATTENDS:
        refused(cause, rig, replace(op, **change), 3, step.batch)
    rig.run([op], 3, step.batch)
    assert op.out.isfinite().all()


BAD_STATE_BATCHES = [  # what the error says, and the fault
    ("slots holds 3", {"slots": [0, 3]}),
    ("slots holds -1", {"slots": [-1, 0]}),
    ("slots names.* twice", {"slots": [1, 1]}),
    ("starts holds 9", {"starts": [0, 1, 9]}),
    ("starts must not", {"starts": [0, 8, 7]}),
    ("starts has size 2 where 3", {"starts": [0, 8]}),
    ("replays holds -1", {"replays": [-1, 0]}),
    ("replays has size 1 where 2", {"replays": [0]}),
    (f"holds {ROOM + 1} inputs.* room for {ROOM}", {"replays": [ROOM + 1, 0], "commits": [ROOM, 7]}),
    (f"holds {ROOM + 1} inputs.* room for {ROOM}", {"commits": [1, 6 - ROOM]}),
    (f"holds {INT_MAX} inputs.* room for {ROOM}", {"replays": [INT_MAX, 0]}),
    ("commits holds 2", {"commits": [2, 7]}),
    ("commits holds -1", {"commits": [1, -1]}),
    ("a sequence in saves holds 2", {"saves": [(2, 1, 0)]}),
    ("a slot in saves holds 2", {"saves": [(0, 1, 2)]}),
    ("a count in saves holds 0", {"saves": [(0, 0, 0)]}),
    ("a count in saves holds 2", {"saves": [(0, 2, 0)]}),
    ("saves must be sorted", {"saves": [(1, 1, 0), (0, 1, 1)]}),
    ("saves must be sorted", {"saves": [(1, 2, 0), (1, 1, 1)]}),
    ("saves names.* twice", {"saves": [(0, 1, 1), (1, 1, 1)]}),
    ("saves has size 2 where 3", {"saves": [(0, 1)]}),
]
BAD_STATES = [
    ("a state is", lambda live, snapshots: (live[..., :3], snapshots)),
    ("a state is", lambda live, snapshots: (live, snapshots[..., 1:])),
    ("snapshots has shape.* axis 1", lambda live, snapshots: (live, snapshots[:, :1])),
    ("live must be.* float32", lambda live, snapshots: (live.double(), snapshots)),
    ("live must have 3 axes", lambda live, snapshots: (live[0], snapshots)),
    ("live's last axis must be contiguous", lambda live, snapshots: (live.repeat(1, 1, 2)[..., ::2], snapshots)),
]


@both_scans
def test_bad_scans_write_nothing(rig, kind):
    scan = SMALL[kind]()
    scanner, x = Scanner(rig, scan, slots=3, snapshots=2), scan.tokens(8)
    op, batch, paged = (
        scan.instruction(rig, x),
        scanner.batch(Feed(0, x[:1]), Feed(1, x[1:])),
        writes(poisoned_pages(rig, SHAPE, 1)),
    )
    live, snapshots = scanner.states.live.zero_(), scanner.states.snapshots.zero_()
    cases = [
        *(
            (cause, op, replace(batch, **{n: indices(v) for n, v in fault.items()}))
            for cause, fault in BAD_STATE_BATCHES
        ),
        *((cause, op, replace(batch, states=States(*fault(live, snapshots)))) for cause, fault in BAD_STATES),
        *((f"layer {layer} is not among the states", replace(op, layer=layer), batch) for layer in (-1, LAYERS)),
        ("slots must be.* int32", op, replace(batch, slots=batch.slots.astype(np.int64))),
        ("group 1 has no batch", replace(op, group=1), batch),
        ("needs a StateBatch, not a Batch", op, paged),
        ("needs a Batch, not a StateBatch", ins.Seal(), batch),
    ]
    for cause, instruction, bad in cases:
        with pytest.raises(KvfoldError, match=cause):
            rig.run([instruction], 8, bad)
    assert not live.any()
    assert not snapshots.any()
    assert op.out.isnan().all()
    rig.run([op], 8, batch)


def test_errors_name_the_field_at_fault(rig):
    def z(*shape):
        return torch.zeros(shape)

    stack, square = (rig.weight(torch.ones(shape), INT8) for shape in ((3, 8, 8), (8, 8)))
    choice, ids = {"chosen": z(2, 2).int(), "shares": z(2, 2)}, z(2).int()
    convolve, delta_rule = (scan.instruction(rig, scan.tokens(2)) for scan in (Convolution(6, 3), Delta(2, 4, 3, 5)))
    cases = {
        ins.Elementwise(x=z(2, 3, 8), out=z(2, 3, 8)): {
            "x": z(2, 3, 2),
            "factor": z(2, 3, 1),
            "term": z(2, 1, 8),
            "function": "relu",
        },
        ins.Linear(x=z(2, 8), weights=(square,), out=z(2, 8)): {"activation": "clamped"},
        ins.Angles(positions=ids, frequencies=z(4), gain=1.0, cos=z(2, 4), sin=z(2, 4)): {"period": 0},
        ins.Route(logits=z(2, 4), **choice): {"expert_scales": z(3)},
        ins.Experts(
            x=z(2, 8), gate=stack, up=stack, down=stack, out=z(2, 8), activation="clamped", limit=1.0, **choice
        ): {"activation": "relu", "limit": 0.0, "gate_up_bias": z(3, 8), "down_bias": z(2, 8)},
        convolve: {"taps": z(0, 6), "bias": z(5), "out": z(2, 5)},
        delta_rule: {
            "queries": z(2, 4, 3),
            "values": z(2, 3, 5),
            "decays": z(2, 2),
            "strengths": z(2, 2),
            "log_rate": z(2),
            "decay_bias": z(2),
            "out": z(2, 4, 3),
        },
    }
    for op, faults in cases.items():
        rig.backend.compile([op])
        for name, value in faults.items():
            with pytest.raises(KvfoldError, match=rf"^(unknown {name} |(\w+\.)?{name} (has|must) )"):
                rig.backend.compile([replace(op, **{name: value})])


def test_latent_pages_need_latent_queries(rig):
    shape = Shape("int8", 1, latent=True)
    step = Step.random(rig, shape, (70, 1))
    refused(
        "latent_queries must be given", rig, attend(rig, shape, shape.queries(1), latent_queries=None), 1, step.batch
    )


def test_bad_instructions(rig, subtests):
    def z(*shape):
        return torch.zeros(shape)

    def i(*values):
        return torch.tensor(values, dtype=torch.int32)

    def w(*shape, format=INT8):
        return rig.weight(torch.ones(shape), format)

    choice = {"chosen": i([0, 1], [1, 2]), "shares": z(2, 2)}
    experts = ins.Experts(x=z(2, 8), gate=w(3, 4, 8), up=w(3, 4, 8), down=w(3, 8, 4), out=z(2, 8), **choice)
    short = "a buffer has only 1"
    cases = {
        ins.Embed(table=w(5, 8), ids=i(0, 4), out=z(2, 8)): [
            ("ids holds 5", {"ids": i(0, 5)}),
            ("ids holds -1", {"ids": i(-1, 0)}),
            (short, {"ids": i(0)}),
            ("ids must be.* int32", {"ids": i(0, 1).long()}),
            ("out has shape", {"out": z(2, 7)}),
            ("weight's data has shape", {"table": replace(w(5, 8), format=INT4)}),
        ],
        ins.Norm(x=z(2, 2, 8), gain=z(8), eps=1.0, out=z(2, 2, 8)): [
            ("gain has shape", {"gain": z(7)}),
            ("out has shape", {"out": z(2, 1, 8)}),
        ],
        ins.Linear(x=z(2, 8), weights=(w(4, 8), w(4, 8)), out=z(2, 8)): [
            *((f"{name} has shape", {name: z(7)}) for name in ("bias", "norm_gain", "input_scale")),
            ("input_order has shape", {"input_order": i(*range(7))}),
            ("input_order holds 8", {"input_order": i(*range(1, 9))}),
            ("input_order holds -1", {"input_order": i(*range(-1, 7))}),
            ("x has 7 columns", {"x": z(2, 7)}),
            (short, {"x": z(1, 8)}),
            ("x must be.* float32", {"x": z(2, 8).double()}),
            ("x's last axis", {"x": z(2, 16)[:, ::2]}),
            ("x must have 2 axes", {"x": z(16)}),
            ("out has shape", {"out": z(2, 7)}),
            ("a weight has 40", {"weights": (w(4, 8), w(4, 40))}),
            ("must be two", {"mode": "gated", "out": z(2, 4), "weights": (w(4, 8),)}),
            ("one shape and format", {"mode": "gated", "out": z(2, 4), "weights": (w(4, 8), w(4, 8, format=INT4))}),
        ],
        ins.HeadLinear(x=z(2, 3, 8), weight=w(3, 4, 8), out=z(2, 3, 4)): [
            ("x has.* must be 2", {"weight": w(2, 4, 8)}),
            ("out has.* must be 5", {"weight": w(3, 5, 8)}),
            ("x has.* must be 40", {"weight": w(3, 4, 40)}),
        ],
        ins.Angles(positions=i(0, 1), frequencies=z(4), gain=1.0, cos=z(2, 4), sin=z(2, 4)): [
            (short, {"positions": i(0)}),
            ("frequencies has shape", {"frequencies": z(3)}),
            ("sin has shape", {"sin": z(2, 3)}),
        ],
        ins.ApplyRope(x=z(2, 1, 8), cos=z(2, 4), sin=z(2, 4)): [
            ("x has shape", {"x": z(2, 1, 6)}),
            (short, {"cos": z(1, 4)}),
            ("sin has shape", {"sin": z(2, 3)}),
        ],
        ins.Append(keys=z(2, 2, 32), values=z(2, 2, 32), layer=LAYER): [
            ("keys has 2 heads of 16", {"keys": z(2, 2, 16)}),
            ("keys has 3 heads", {"keys": z(2, 3, 32)}),
            (short, {"keys": z(1, 2, 32)}),
            ("values has 1 heads", {"values": z(2, 1, 32)}),
            (f"layer {LAYERS} is not", {"layer": LAYERS}),
            ("group 1 has no batch", {"group": 1}),
        ],
        ins.Seal(): [(f"layer {LAYERS} is not", {"layer": LAYERS}), ("group -1 has no batch", {"group": -1})],
        ins.Route(logits=z(2, 4), chosen=i([0, 0], [0, 0]), shares=z(2, 2)): [
            ("more experts than are eligible", {"logits": z(2, 1)}),
            ("chosen has shape", {"shares": z(2, 1)}),
            ("bias has shape", {"bias": z(3)}),
            *((f"do not divide into {groups}", {"groups": groups}) for groups in (0, 3)),
            ("more experts than are eligible", {"groups": 4}),
            ("top_groups must be", {"top_groups": 2}),
            ("group_experts must be", {"group_experts": 5}),
        ],
        experts: [
            ("names expert 3", {"chosen": i([0, 1], [1, 3])}),
            ("names expert -1", {"chosen": i([-1, 1], [1, 2])}),
            ("gate and up must have one shape", {"up": w(2, 4, 8)}),
            ("down must have gate's shape", {"down": w(3, 8, 40)}),
            ("chosen has shape", {"shares": z(2, 1)}),
            ("out has shape", {"out": z(2, 7)}),
        ],
    }
    batch = writes(poisoned_pages(rig, SHAPE, 1), [0, 1], [(0, 0)])
    for op, changes in cases.items():
        rig.run([op], 2, batch)
        for cause, change in changes:
            with subtests.test(f"{type(op).__name__}: {cause}"):
                refused(cause, rig, replace(op, **change), 2, batch)
    for rows in (-1, 3):
        refused(f"cannot run {rows} rows", rig, experts, rows)


@pytest.mark.parametrize(
    ("size", "start", "index", "cause"),
    [
        ((16, 41), 0, 0, r"rows have 41 columns, but the weight has 40|shape \(16, 41\), but axis 1 must be 40"),
        ((32, 40), 16, 0, "32 rows from 16 do not fit"),
        ((16, 40), -16, 0, "from -16 do not fit"),
        ((16, 40), 8, 0, "multiple of 16"),
        ((16, 40), 0, 2, "index 2 is not among"),
        ((16, 40), 0, -1, "index -1 is not among"),
    ],
)
@pytest.mark.parametrize("quantized", [False, True])
def test_rows_outside_a_weight(native, size, start, index, cause, quantized):
    weight, block = native.new_weight(INT4, 32, 40, 2), torch.ones(size)
    with pytest.raises(KvfoldError, match=cause):
        native.write_rows(weight, quantize(block, INT4) if quantized else block, start, index)


@pytest.mark.parametrize(
    ("cause", "fields"),
    [
        ("4, 5, 6 or 8 bits", {"bits": 3}),
        ("floats have other bits", {"floats": Element.F16}),
        ("group of 16 or a multiple of 32", {"group": 24}),
        ("group of 16 or a multiple of 32", {"group": None}),
        ("block is a multiple", {"block": 48}),
        ("scales are f16", {"scales": Element.INT8}),
        ("unknown offset min", {"offset": "min"}),
        ("16 int8 levels", {"table": (1, 2)}),
        ("table goes with", {"bits": 5, "table": tuple(range(16))}),
    ],
)
def test_the_kernels_check_a_format_for_themselves(native, cause, fields):
    with pytest.raises(KvfoldError, match=cause):
        native.new_weight(SimpleNamespace(**vars(INT4) | fields), 16, 32)
