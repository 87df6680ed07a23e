"""When a program captures and replays, and what it refuses. Launches are counted here, not run."""

import importlib
import sys
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from kvfold import KvfoldError
from kvfold.formats.weight_format import INT8
from kvfold.kernels import get_backend
from kvfold.kernels import instructions as ins
from kvfold.kernels.reference import ReferenceBackend
from kvfold.kernels.triton import program as programs
from kvfold.kernels.triton.launch import Chip, Launch
from tests.kernels import test_bounds as bounds
from tests.kernels.paging import Step, attend
from tests.kernels.rig import Rig
from tests.kernels.scanning import both_scans

CPU = torch.device("cpu")


class Recorder(ReferenceBackend):
    """A back end, and its device, that only note what they are asked to do."""

    chip, pinned, current = Chip(4, 1 << 17), False, nullcontext

    def __init__(self):
        super().__init__(CPU)
        self.events, self.neighbours = [], []

    def compile(self, instructions):
        return programs.TritonProgram(instructions, self, CPU)

    def capture(self, run, beside):
        self.events.append("capture")
        self.neighbours.append(beside)
        return SimpleNamespace(replay=lambda: self.events.append("replay"))


@pytest.fixture
def backend(monkeypatch):
    recorder = Recorder()
    monkeypatch.setattr(Launch, "run", lambda _: recorder.events.append("launch"))
    return recorder


@pytest.fixture
def events(backend):
    """Runs one program for each of some row counts, and says what happened."""
    x = torch.ones(512, 1, 8)
    program = backend.compile([ins.Norm(x=x, gain=x[0, 0], eps=1.0, out=x)])

    def run(*counts):
        backend.events.clear()
        for rows in counts:
            program(rows)
        return " ".join(backend.events)

    return run


def test_a_bucket_is_launched_then_captured_then_replayed(backend, events):
    assert events(3, 4, 3, 4) == "launch capture replay replay replay"
    assert events(5, 4, 8) == "launch replay capture replay"
    assert [graph is None for graph in backend.neighbours] == [True, False]


def test_long_steps_are_never_captured(events):
    assert events(*[programs.GRAPH_ROWS + 1] * 3) == "launch launch launch"


def test_the_least_recently_used_graph_goes_first(events, monkeypatch):
    monkeypatch.setattr(programs, "GRAPHS", 2)
    events(1, 1, 2, 2, 1, 4)
    assert events(1, 2) == "replay launch"


def test_a_program_outlives_inference_mode(events):
    with torch.inference_mode():
        events(1)
    assert events(1) == "capture replay"


@pytest.mark.parametrize(("cause", "fault"), bounds.BAD_BATCHES, ids=[cause for cause, _ in bounds.BAD_BATCHES])
@pytest.mark.parametrize("warm", [False, True], ids=["first", "replayed"])
def test_a_bad_batch_is_refused_before_anything_runs(backend, cause, fault, warm):
    step = Step.random(Rig(backend), bounds.SHAPE, (150, 1), (5, 2))
    program = backend.compile([attend(step.rig, step.shape, step.shape.queries(3))])
    for _ in range(2 * warm):
        program(3, [step.batch])
    backend.events.clear()
    with pytest.raises(KvfoldError, match=cause):
        program(3, [replace(step.batch, **fault(step.batch))])
    assert not backend.events


@pytest.mark.parametrize(("cause", "fault"), bounds.BAD_ATTENDS, ids=[cause for cause, _ in bounds.BAD_ATTENDS])
def test_a_bad_attention_is_refused(backend, cause, fault):
    step = Step.random(Rig(backend), bounds.SHAPE, (150, 1), (5, 2))
    op = attend(step.rig, step.shape, step.shape.queries(3))
    bounds.refused(cause, step.rig, replace(op, **fault), 3, step.batch)
    assert not backend.events


@pytest.mark.parametrize(
    ("slots", "seals"),
    [([0, 128], []), ([0, -2], []), ([0], []), *(([0, 1], [seal]) for seal in [(2, 0), (0, 2), (-1, 0), (0, -1)])],
)
def test_a_bad_write_is_refused(backend, slots, seals):
    pages, (keys, values) = bounds.poisoned_pages(Rig(backend), bounds.SHAPE, 2), bounds.SHAPE.tokens(2)
    with pytest.raises(KvfoldError, match="seals holds" if seals else "slots (holds|has 1 entries)"):
        backend.run([ins.Append(keys=keys, values=values), ins.Seal()], 2, [bounds.writes(pages, slots, seals)])
    assert not backend.events


@both_scans
def test_a_bad_scan_is_refused(backend, kind):
    bounds.test_bad_scans_write_nothing(Rig(backend), kind)
    assert backend.events == ["launch"]  # the sound step that ends it


def test_errors_name_the_field_at_fault(backend):
    bounds.test_errors_name_the_field_at_fault(Rig(backend))


def test_tensors_that_disagree_are_refused(backend):
    x, choice = torch.zeros(2, 8), {"chosen": torch.zeros(2, 2).int(), "shares": torch.zeros(2, 2)}
    square, stack = (backend.new_weight(INT8, 8, 8, count) for count in (1, 3))
    cases = {
        "Embed.ids must be int32, not int64": ins.Embed(table=square, ids=torch.zeros(2).long(), out=x),
        "Norm has a tensor with the wrong number of axes": ins.Norm(x=x, gain=x[0], eps=1.0, out=x),
        "Linear.out is on meta": ins.Linear(x=x, weights=(square,), out=x.to("meta")),
        r"Linear.bias has shape \[7\]": ins.Linear(x=x, weights=(square,), out=x, bias=x[0, 1:]),
        "gated Linear takes two": ins.Linear(x=x, weights=(square,), out=x, mode="gated"),
        "HeadLinear.x": ins.HeadLinear(x=x[:, None], weight=stack, out=x[:, None]),
        "ApplyRope.x": ins.ApplyRope(x=x[:, None], cos=x, sin=x),
        "cannot choose 2 of 8": ins.Route(logits=x, groups=3, **choice),
        "Experts.down": ins.Experts(x=x, gate=stack, up=stack, down=square, out=x, **choice),
        "cannot run 2 rows": ins.Linear(x=x, weights=(square,), out=x[:1]),
    }
    for message, op in cases.items():
        with pytest.raises(KvfoldError, match=message):
            backend.run([op], 2)
    assert not backend.events


def test_the_cpu_needs_the_interpreter(monkeypatch):
    monkeypatch.setenv("KVFOLD_BACKEND", "triton")
    with pytest.raises(KvfoldError, match="TRITON_INTERPRET=1"):
        get_backend("cpu")


def test_a_missing_triton_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "kvfold.kernels.triton")
    with pytest.raises(KvfoldError, match=r"triton is not installed.*\[gpu\]"):
        importlib.import_module("kvfold.kernels.triton")
