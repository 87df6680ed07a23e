"""Page storage, and one step's view of it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvfold.formats.layout import PageLayout

Indices = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class Pages:
    """Slots for the pages of layers that share a shape. A slot holds 64 tokens of each of those layers.

    Only the last axis of each tensor has to be contiguous, so the owner decides how slots lie in memory.
    """

    layout: PageLayout
    open: Tensor  # uint8 [slots, layers, kv_heads, layout.open_bytes], pages in f16
    packed: Tensor  # uint8 [slots, layers, kv_heads, layout.packed_bytes]; no slots in the f16 format


@dataclass(frozen=True, eq=False)
class Batch:
    """A ragged batch over `pages`: planned once a step, and used by every layer. Arrays are contiguous, on the host.

    Sequence s owns rows `starts[s]:starts[s + 1]` of the step, which are its last tokens: with n such rows, row i is
    at position `lengths[s] - n + i`. Its page p has an f16 form in slot `open_table[s, p]` and a packed form in slot
    `packed_table[s, p]`, or -1 where it has none. A page that no query can see may have neither.

    Position chooses the form. Where a page has both, a causal query inside it reads the f16 form, and every other
    query reads the packed form.
    """

    pages: Pages
    starts: Indices  # [sequences + 1]
    lengths: Indices  # [sequences], this step's tokens included
    open_table: Indices  # [sequences, width]
    packed_table: Indices  # [sequences, width]
    slots: Indices  # [rows] for `Append`: open slot * 64 + offset, or -1 to skip the row. Empty if nothing appends.
    seals: Indices  # [n, 2] for `Seal`: the open slot to read and the packed slot to write
