"""A draft head: a few layers that guess the next token from a model's last hidden state and the token drawn from it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from kvfold.cache.grouping import Place
from kvfold.errors import KvfoldError
from kvfold.models.compute.blocks import Attention
from kvfold.models.compute.entries import Role
from kvfold.models.compute.recorder import Listing, Recorder, RmsNorm
from kvfold.models.compute.spec import EMBEDDING, HEAD, LAYER, ModelSpec, Outline

# As `Attention.cache_of`, these stand for the model's last layer of each kind.
LAST_FULL, LAST_WINDOWED = -1, -2
CENTROIDS, ORDERING = "masked_embedding.centroids", "masked_embedding.token_ordering"


@dataclass(frozen=True)
class Clusters:
    """The vocabulary in equal clusters. Only the tokens of the `chosen` whose centroids score best are scored."""

    count: int
    chosen: int


@dataclass(frozen=True, kw_only=True)
class HeadSpec(ModelSpec):
    """It has no embedding of its own. A guess after the first starts from the state that the one before it left."""

    model_hidden: int
    join: str  # the projection of a token's embedding and a state, side by side
    join_norms: tuple[RmsNorm, RmsNorm] | None = None  # for each of the two
    widen: str | None = None  # the projection back to the model's width
    layer_prefix: str = LAYER
    own_output: bool = False  # it scores tokens with a matrix of its own, and not with the model's
    clusters: Clusters | None = None

    def record_guess(self, r: Recorder, embeddings: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """From [rows, model_hidden] each and `r.positions` -> what tokens are scored by, and the next states."""
        joined, residual = r.buffer("joined", 2, self.model_hidden), self.residual(r)
        for index, source in enumerate((embeddings, states)):
            if self.join_norms is None:
                r.elementwise(source, joined[:, index])
            else:
                r.norm(source, r.gain(self.join_norms[index], self.model_hidden), joined[:, index])
        r.linear(joined, [r.projection(self.join, 2 * self.model_hidden, (self.hidden, Role.SENSITIVE))], residual)
        for index, branch in self._branches:
            with r.inside(index, self.layer_prefix.format(index)):
                branch.record(r, residual, residual)
        features = following = r.buffer("features", self.hidden)
        r.norm(residual, r.gain(self.final_norm, self.hidden), features)
        if self.widen is not None:
            following = r.buffer("next states", self.model_hidden)
            r.linear(features, [r.projection(self.widen, self.hidden, (self.model_hidden, Role.SENSITIVE))], following)
        return features, following

    def borrowed_places(self, model: ModelSpec) -> Mapping[int, Place]:
        """Where the model keeps the pages that this head reads. A model that it was not made for is an error."""
        for what, own, theirs in (
            ("hidden size", self.model_hidden, model.hidden),
            ("vocabulary", self.vocab, model.vocab),
        ):
            if own != theirs:
                raise KvfoldError(f"it drafts for a model with a {what} of {own:,}, and this one's is {theirs:,}")
        keepers = {
            LAST_FULL if block.window is None else LAST_WINDOWED: (index, block)
            for index, block in _attentions(model)
            if block.cache_of is None
        }
        places = {}
        for _, own_block in _attentions(self):
            if (key := own_block.cache_of) is None:
                continue
            index, block = keepers.get(key, (0, None))
            if block is None or not _can_read(own_block, block):
                kind = "full" if key == LAST_FULL else "windowed"
                raise KvfoldError(f"its {kind} attention does not have the shape of this model's")
            places[key] = model.outline.places[index]
        return places

    @cached_property
    def outline(self) -> Outline:
        listing = Listing()
        r = Recorder(listing, 0, self.stated_context)
        r.places |= dict.fromkeys((LAST_FULL, LAST_WINDOWED), Place(0, 0))
        inputs = r.buffer("inputs", self.model_hidden)
        self.record_guess(r, inputs, inputs)
        if self.own_output:
            r.projection(EMBEDDING if self.tied else HEAD, self.hidden, (self.vocab, Role.SENSITIVE))
        if self.clusters is not None:
            r.projection(CENTROIDS, self.hidden, (self.clusters.count, Role.SENSITIVE))
            r.floats(ORDERING, self.vocab)
        body = r.take()
        return Outline(tuple(listing.entries.values()), r.grouping.groups, r.places, tuple(r.angles), body, [])


def _attentions(spec: ModelSpec) -> list[tuple[int, Attention]]:
    mixers = (layer.mixer.block for layer in spec.layers)
    return [(index, block) for index, block in enumerate(mixers) if isinstance(block, Attention)]


def _can_read(reader: Attention, keeper: Attention) -> bool:
    """The reader is a token behind, and so a window as long as the keeper's could reach a page that is gone."""
    within = keeper.window is None or (reader.window or 0) < keeper.window
    return within and (reader.kv_heads, reader.head_dim) == (keeper.kv_heads, keeper.head_dim)
