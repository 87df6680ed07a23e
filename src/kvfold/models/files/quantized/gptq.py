"""GPTQ, as AutoGPTQ and GPTQModel save it.

qweight is int32 [columns * bits / 32, rows], qzeros is int32 [groups, rows * bits / 32], and scales is [groups, rows].
g_idx is each column's group, which act-order shuffles.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvfold.errors import KvfoldError
from kvfold.models.config import Config
from kvfold.models.files.quantized.packing import (
    SCALES,
    WHOLE,
    Coding,
    Rows,
    columns_of,
    fit,
    sorted_columns,
    span,
    unpack,
)
from kvfold.models.files.quantized.unread import MATRIX, Importer, Unread
from kvfold.models.storage.stored import StoredMatrix

_ONES = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}  # a word with 1 in each field


def importer(config: Config) -> Importer:
    versions = {config.choice(field, None, "gptq", "gptq_v2") for field in ("checkpoint_format", "format")}
    if {"gptq", "gptq_v2"} <= versions:
        raise config.error("format", "checkpoint_format says otherwise")
    config.choice("is_marlin_format", False)
    config.choice("pack_dtype", "int32")
    for field in ("rotation", "adapter"):
        config.choice(field, None)
    # A module's shapes tell which of these it follows, so the patterns that choose among them need not be run.
    dynamic = config.section("dynamic")
    own = [replace(dynamic, fields={**config.fields, **dynamic.section(pattern).fields}) for pattern in dynamic.fields]
    variants = [config, *own]
    return _Gptq(
        bits={int(each.choice("bits", 4, 2, 3, 8)) for each in variants},
        group_sizes={each.size("group_size", WHOLE, least=WHOLE) for each in variants},
        symmetric=all(each.flag("sym", True) for each in variants),
        shuffled=all(each.flag("desc_act") and not each.flag("static_groups") for each in variants),
        zeros_less_one="gptq_v2" not in versions,
    ).matrices


@dataclass(frozen=True, kw_only=True)
class _Gptq:
    bits: set[int]
    group_sizes: set[int]
    symmetric: bool
    shuffled: bool
    zeros_less_one: bool

    def matrices(self, unread: Unread) -> Iterator[tuple[str, StoredMatrix]]:
        wanted = {entry.name for entry in unread.spec.outline.entries}
        for module in unread.stems(".qweight", ".qzeros", ".scales", ".g_idx"):
            bias = f"{module}.bias"
            if bias in unread and bias not in wanted and not unread.tensors[bias].float().any():
                del unread.tensors[bias]  # AutoGPTQ gives every layer one
            yield f"{module}.weight", self._matrix(module, unread)

    def _matrix(self, module: str, unread: Unread) -> StoredMatrix:
        codes = unread.take(f"{module}.qweight", [torch.int32], MATRIX)
        words, count = codes.shape
        scales = unread.take(f"{module}.scales", SCALES, (None, count))
        widths = {count * bits // 32: bits for bits in self.bits}
        zeros = unread.take(f"{module}.qzeros", [torch.int32], *((len(scales), width) for width in widths))
        bits = widths[zeros.shape[1]]
        if count * bits % 32 or words * 32 % bits:
            raise KvfoldError(f"{module}.qweight has shape {list(codes.shape)}, which {bits}-bit codes do not fill")
        columns = words * 32 // bits
        group, order = span(f"{module}.scales", columns, len(scales), self.group_sizes), None
        if f"{module}.g_idx" in unread or (self.shuffled and len(scales) > 1):
            groups = unread.take(f"{module}.g_idx", [torch.int32, torch.int64], (columns,))
            order = sorted_columns(f"{module}.g_idx", groups, group)
        centered = self.symmetric and bool((self._zeros(zeros, bits) == 2 ** (bits - 1)).all())
        coding = Coding(name="gptq", bits=bits, group=group, scales=scales.dtype, offset=None if centered else "code")

        def read(rows: Tensor) -> Rows:
            own_zeros = None if centered else self._zeros_of(zeros, bits, rows)
            own_codes = unpack(columns_of(codes, rows), bits)
            return Rows(own_codes, columns_of(scales, rows), zeros=own_zeros)

        return fit(module, coding, (count, columns), read, order)

    def _zeros_of(self, words: Tensor, bits: int, rows: Tensor) -> Tensor:
        """uint8 [rows, groups]. Each 32 rows fill `bits` words, so only a band of those is unpacked."""
        first, last = int(rows.min()) // 32, int(rows.max()) // 32
        return columns_of(self._zeros(words[:, first * bits : (last + 1) * bits], bits), rows - 32 * first)

    def _zeros(self, words: Tensor, bits: int) -> Tensor:
        if not self.zeros_less_one:
            return unpack(words, bits)
        if bits in _ONES:  # GPTQModel subtracts from whole words, so a zero point of 0 has borrowed from the next
            return unpack(words + _ONES[bits], bits)
        return unpack(words, bits).add_(1).remainder_(2**bits)
