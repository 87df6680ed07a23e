"""Measuring what each matrix's inputs look like, for `rounding.py`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvfold.cache.pool import CachePool
from kvfold.cache.table import PageTable, plan
from kvfold.errors import KvfoldError
from kvfold.formats.catalog import kv_format
from kvfold.kernels import instructions as ins
from kvfold.kernels.weight import Weight
from kvfold.models.compute.decoder import look_up
from kvfold.models.compute.entries import MatrixEntry, Role
from kvfold.models.compute.model import Model
from kvfold.models.progress import Progress

# An attention sink's input can be a thousand times as long as other tokens'. Counted in full, it would drown them out.
# Left out, its few huge channels look quiet and are rounded coarsely, though every later token depends on them.
_LONGEST = 32  # times the median length


def input_squares(x: Tensor) -> Tensor:
    """One sequence's inputs to a matrix, [tokens, columns] -> [columns]: their sum of squares, with sinks shortened."""
    lengths = x.norm(dim=1, keepdim=True)
    shortening = (_LONGEST * lengths.median() / lengths).nan_to_num(1.0).clamp(max=1)
    return torch.square(x * shortening).sum(dim=0)


def measure_inputs(
    model: Model, sequences: Sequence[Sequence[int]], progress: Progress | None = None
) -> dict[str, Tensor]:
    """Run the sequences. Returns, by the name of each matrix in the layers, float32 [columns]: its input's RMS."""
    if any(not 0 <= token < model.spec.vocab for ids in sequences for token in ids):
        raise KvfoldError(f"the calibration text has tokens outside the model's vocabulary of {model.spec.vocab:,}")
    spec, backend, recorder = model.spec, model.backend, model.recorder(max(map(len, sequences)))
    recorded = spec.record_embedding(recorder) + spec.record_body(recorder) + spec.record_tail(recorder)
    steps = [(op, backend.compile([op])) for op in recorded]
    pool = CachePool(model.spec.cache_groups, kv_format("f16"), backend.device)
    squares: dict[Weight, Tensor] = {}
    for index, ids in enumerate(sequences):
        rows, table = len(ids), PageTable(pool)
        table.extend(rows)
        batches = plan([table], [rows])
        recorder.ids[:rows], recorder.positions[:rows] = torch.tensor(ids), torch.arange(rows)
        for lookup_table, buffer in recorder.lookups:
            look_up(lookup_table, ids, buffer)
        for op, program in steps:
            if isinstance(op, ins.Linear | ins.Experts):
                total = input_squares(_input(op, rows))
                for weight in op.weights if isinstance(op, ins.Linear) else (op.gate,):
                    squares[weight] = total + squares.get(weight, 0)
            program(rows, batches)
        table.release()
        if progress is not None:
            progress("calibrate", index + 1, len(sequences))

    count = sum(map(len, sequences))
    firsts = {
        entry.name: model.matrix(entry).parts[0]
        for entry in model.spec.outline.entries
        if isinstance(entry, MatrixEntry) and entry.parts[0][1] is not Role.ROUTER
    }
    return {name: (squares[weight] / count).sqrt().cpu() for name, weight in firsts.items() if weight in squares}


def _input(op: ins.Linear | ins.Experts, rows: int) -> Tensor:
    x = op.x[:rows]
    if isinstance(op, ins.Linear) and op.norm_gain is not None:
        return torch.nn.functional.rms_norm(x, op.norm_gain.shape, op.norm_gain, op.norm_eps)
    return x
