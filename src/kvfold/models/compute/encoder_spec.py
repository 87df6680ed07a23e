"""What a text encoder is, apart from its weights."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from kvfold.kernels import instructions as ins
from kvfold.models.compute.blocks.encoder import LayerNorm
from kvfold.models.compute.entries import Entry, MatrixEntry, Role
from kvfold.models.compute.layer import Block
from kvfold.models.compute.recorder import Listing, Recorder

WORDS, TYPES, POSITIONS = (f"embeddings.{kind}_embeddings" for kind in ("word", "token_type", "position"))


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    """Each block adds to the residual stream, which is then normed."""

    family: str
    vocab: int
    hidden: int
    max_context: int
    types: int  # of token, which tell a query from a document
    first_position: int | None  # its row in the table of positions, if there is one
    embedding_norm: LayerNorm
    layers: int
    prefix: str  # of a layer's modules, with {} for its number
    blocks: tuple[tuple[Block, LayerNorm], ...]  # of every layer
    classifier: tuple[tuple[str, int], ...] = ()  # a cross-encoder's two modules, each with its number of outputs

    def record(self, r: Recorder) -> list[ins.Instruction]:
        """`r.ids`, `token_types`, `r.positions` and the spans -> the residual stream."""
        stream, rows = self.residual(r), r.buffer("rows", self.hidden)
        tables = [(WORDS, self.vocab, r.ids), (TYPES, self.types, self.token_types(r))]
        if self.first_position is not None:
            tables.append((POSITIONS, self.first_position + self.max_context, r.positions))
        for name, height, ids in tables:
            role = Role.SENSITIVE if name == WORDS else Role.ROUTER
            (table,) = r.weights(MatrixEntry(f"{name}.weight", ((height, role),), self.hidden))
            r.add(ins.Embed(table=table, ids=ids, out=stream if name == WORDS else rows))
            if name != WORDS:
                r.elementwise(rows, stream, term=stream)
        self.embedding_norm.record(r, stream)
        for layer in range(self.layers):
            with r.inside(layer, self.prefix.format(layer)):
                for block, norm in self.blocks:
                    block.record(r, stream, None, stream, "add")
                    norm.record(r, stream)
        return r.take()

    def classifier_weights(self, r: Recorder) -> list[tuple[Tensor, Tensor]]:
        """Each module's matrix and its bias."""
        return [
            (r.floats(f"{module}.weight", outputs, self.hidden), r.floats(f"{module}.bias", outputs))
            for module, outputs in self.classifier
        ]

    def residual(self, r: Recorder) -> Tensor:
        return r.buffer("residual", self.hidden)

    def token_types(self, r: Recorder) -> Tensor:
        return r.buffer("token types", dtype=torch.int32)

    @cached_property
    def entries(self) -> tuple[Entry, ...]:
        r = Recorder(listing := Listing(), 0, self.max_context)
        self.record(r)
        self.classifier_weights(r)
        return tuple(listing.entries.values())
