"""From instructions to launches."""

from collections.abc import Iterable, Iterator

from kvfold.kernels import instructions as ins
from kvfold.kernels.triton import append, attention, experts, linear, rowwise, scans, seal, span_attention
from kvfold.kernels.triton.append import RopeAppend
from kvfold.kernels.triton.launch import Chip, Launch
from kvfold.kernels.triton.staging import Step

Fused = ins.Instruction | RopeAppend


def fuse(instructions: Iterable[ins.Instruction]) -> list[Fused]:
    """Join each `Append` to the `ApplyRope` of its keys, where that comes just before."""
    fused: list[Fused] = []
    for op in instructions:
        last = fused[-1] if fused else None
        if isinstance(op, ins.Append) and isinstance(last, ins.ApplyRope) and append.can_fuse(last, op):
            fused[-1] = RopeAppend(last, op)
        else:
            fused.append(op)
    return fused


def launches(instructions: Iterable[Fused], step: Step, chip: Chip) -> Iterator[Launch]:
    """One at a time, so that an instruction's scratch memory is free again for the next."""
    for op in instructions:
        match op:
            case ins.Embed():
                yield rowwise.embed(op, step)
            case ins.Norm():
                yield rowwise.norm(op, step)
            case ins.Elementwise():
                yield rowwise.elementwise(op, step)
            case ins.Angles():
                yield rowwise.angles(op, step)
            case ins.Linear():
                yield from linear.linear(op, step, chip)
            case ins.HeadLinear():
                yield from linear.head_linear(op, step, chip)
            case ins.ApplyRope():
                yield append.rope(op, step)
            case ins.Append():
                yield append.append(op, step)
            case RopeAppend():
                yield append.append(op.append, step, op.rope)
            case ins.Seal():
                yield from seal.seal(op, step.paged(op.group))
            case ins.Attend():
                yield from attention.attend(op, step.paged(op.group), chip)
            case ins.SpanAttend():
                yield span_attention.span_attend(op, step)
            case ins.Route():
                yield experts.route(op, step)
            case ins.Experts():
                yield from experts.experts(op, step, chip)
            case ins.Convolve():
                yield from scans.convolve(op, step.scanned(op.group), step.rows)
            case ins.DeltaRule():
                yield from scans.delta_rule(op, step.scanned(op.group))
