"""What a model is, apart from its weights. Every family's config.json comes down to one `ModelSpec`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

from torch import Tensor

from kvfold.cache.group import Group
from kvfold.cache.grouping import Place
from kvfold.formats.weight_format import weight_format
from kvfold.kernels import instructions as ins
from kvfold.models.compute.blocks import LayerInputs
from kvfold.models.compute.entries import Entry, MatrixEntry, Role
from kvfold.models.compute.layer import Branch, Layer, Rescale
from kvfold.models.compute.recorder import Listing, Recorder, RmsNorm
from kvfold.models.compute.rope import LongScaling, Rope

EMBEDDING, HEAD, LAYER = "model.embed_tokens", "lm_head", "model.layers.{}."


@dataclass(frozen=True)
class Outline:
    """What recording a model without its weights shows."""

    entries: tuple[Entry, ...]  # everything that the decoder reads. A tied model has no head of its own.
    groups: tuple[Group, ...]
    places: Mapping[int, Place]  # of what each layer keeps
    ropes: tuple[Rope, ...]
    body: list[ins.Instruction]  # over empty buffers, as is the tail
    tail: list[ins.Instruction]


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """The layers are run in two parts. The *body* ends with the last block that adds to the cache, and every token goes
    through it. No later token depends on the *tail*, so only the tokens that are sampled go through that. It is one
    feed-forward in most models, and most of the weights in one whose later layers share a cache.
    """

    family: str  # the text model's model_type
    vocab: int  # rows of the output head, which may be more than the tokenizer has tokens
    hidden: int
    layers: tuple[Layer, ...]
    final_norm: RmsNorm
    stated_context: int
    tied: bool = False
    normalized_head: bool = False  # each row of the head is divided by its length
    embedding_scale: float = 1.0
    layer_inputs: LayerInputs | None = None
    logit_cap: float | None = None  # a logit becomes cap * tanh(logit / cap)
    unused: tuple[str, ...] = ()  # how the names start of tensors that checkpoints hold and the model does not need
    saved_weights: str | None = None  # the format of a converted model

    def record_embedding(self, r: Recorder) -> list[ins.Instruction]:
        """`r.ids` -> the residual stream and any layers' inputs."""
        return [*self.record_tokens(r), *self.record_layer_inputs(r)]

    def record_tokens(self, r: Recorder) -> list[ins.Instruction]:
        (table,) = r.weights(MatrixEntry(f"{EMBEDDING}.weight", ((self.vocab, Role.SENSITIVE),), self.hidden))
        r.add(ins.Embed(table=table, ids=r.ids, out=self.residual(r)))
        if self.embedding_scale != 1:
            r.elementwise(self.residual(r), self.residual(r), scale=self.embedding_scale)
        return r.take()

    def record_layer_inputs(self, r: Recorder) -> list[ins.Instruction]:
        if self.layer_inputs is not None:
            self.layer_inputs.prepare(r, self.residual(r))
        return r.take()

    def record_body(self, r: Recorder) -> list[ins.Instruction]:
        """The residual stream and `r.positions` -> the residual stream."""
        return self._record(r, self._branches[: self._body_length(self.outline.places)])

    def record_tail(self, r: Recorder) -> list[ins.Instruction]:
        """As `record_body`, from where that ends."""
        r.places |= self.outline.places
        return self._record(r, self._branches[self._body_length(self.outline.places) :])

    def record_final_norm(self, r: Recorder, out: Tensor) -> list[ins.Instruction]:
        """The residual stream -> out [rows, hidden]."""
        r.norm(self.residual(r), r.gain(self.final_norm, self.hidden), out)
        return r.take()

    def record_head(self, r: Recorder, out: Tensor) -> list[ins.Instruction]:
        """The residual stream -> out [rows, vocab], through the final norm."""
        norm = r.gain(self.final_norm, self.hidden)
        head = r.projection(EMBEDDING if self.tied else HEAD, self.hidden, (self.vocab, Role.SENSITIVE))
        r.linear(self.residual(r), [head], out, norm=norm)
        if self.logit_cap is not None:
            r.elementwise(out, out, function="tanh", x_scale=1 / self.logit_cap, scale=self.logit_cap)
        return r.take()

    def residual(self, r: Recorder) -> Tensor:
        return r.buffer("residual", self.hidden)

    def carried(self, r: Recorder) -> list[Tensor]:
        """The buffers that the tail takes over from the body."""
        inputs = [] if self.layer_inputs is None else [self.layer_inputs.buffer(r)]
        return [self.residual(r), r.positions, *inputs]

    @cached_property
    def outline(self) -> Outline:
        listing = Listing()
        r = Recorder(listing, 0, self.stated_context)
        self.record_embedding(r)
        recorded = [self._record(r, [branch]) for branch in self._branches]
        length = self._body_length(r.places)
        body, tail = list(chain(*recorded[:length])), list(chain(*recorded[length:]))
        self.record_head(r, r.buffer("logits", self.vocab))
        return Outline(tuple(listing.entries.values()), r.grouping.groups, r.places, tuple(r.angles), body, tail)

    @property
    def entries(self) -> tuple[Entry, ...]:
        return self.outline.entries

    @property
    def cache_groups(self) -> tuple[Group, ...]:
        return self.outline.groups

    @property
    def max_context(self) -> int:
        """The model's own limit. Adding YaRN to a config raises it, as Qwen's instructions expect."""
        return max([self.stated_context, *(rope.reach for rope in self.outline.ropes)])

    def within(self, context: int | None) -> "ModelSpec":
        """The spec for sequences of at most `context` tokens. Only LongRoPE's differs, by taking its short factors.

        transformers changes factors as a sequence grows, which changes every key: no prefix could be reused.
        """
        for scaling in (rope.scaling for rope in self.outline.ropes):
            if isinstance(scaling, LongScaling) and context is not None and context <= scaling.trained_context:
                return replace(self, stated_context=min(self.stated_context, scaling.trained_context))
        return self

    @property
    def _branches(self) -> list[tuple[int, Branch | Rescale]]:
        return [(index, branch) for index, layer in enumerate(self.layers) for branch in layer.branches]

    def _body_length(self, places: Mapping[int, Place]) -> int:
        return sum(len(layer.branches) for layer in self.layers[: max(places)]) + 1

    def _record(self, r: Recorder, branches: list[tuple[int, Branch | Rescale]]) -> list[ins.Instruction]:
        for index, branch in branches:
            with r.inside(index, LAYER.format(index)):
                branch.record(r, self.residual(r), self.residual(r))
        return r.take()


def weight_bytes(spec: ModelSpec, weights: str) -> int:
    """What the weights take in a format, quantized at load, before a back end pads them."""
    format = weight_format(weights)
    return sum(entry.nbytes(format) for entry in spec.outline.entries)
