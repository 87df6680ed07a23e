"""The memory that an engine will take, worked out before its model is loaded."""

from bisect import bisect_right
from contextlib import suppress
from dataclasses import dataclass

from kvfold.cache.group import Group, StateGroup
from kvfold.engine.drafting.drafter import MAX_DRAFT
from kvfold.engine.encoding import DECODER_KV
from kvfold.engine.vision import KEPT_BYTES
from kvfold.errors import KvfoldError
from kvfold.formats.catalog import kv_format
from kvfold.formats.weight_format import WEIGHT_FORMATS, weight_format
from kvfold.models import ModelFiles, open_files, read_spec, weight_bytes
from kvfold.models.compute.encoder_spec import EncoderSpec
from kvfold.models.compute.entries import TableEntry
from kvfold.models.files.encoder import plan_encoder
from kvfold.models.files.loader import DEFAULT_WEIGHTS
from kvfold.models.files.sizes import own_sizes
from kvfold.models.files.tower import TowerPlan
from kvfold.models.multimodal import text_config

_BYTES_A_TOKEN = 1500  # of the vocabulary: in the tokenizer, the grammars' copy of it and a step's logits
_BUFFERS = 8  # a step's buffers and the drafters that nobody named take up to this part of the weights' size


@dataclass(frozen=True)
class Footprint:
    fixed: int  # everything but the cache
    groups: tuple[Group, ...]
    max_context: int
    kv: str
    encodes: bool

    @classmethod
    def of(
        cls, files: ModelFiles, *, weights: str | None, kv: str, speculate: str | None, draft_model: str | None
    ) -> "Footprint":
        if (plan := plan_encoder(files)) is not None:
            kv, speculate, draft_model = DECODER_KV, None, None
            if isinstance(plan.spec, EncoderSpec):
                return cls(_encoder_bytes(plan.spec, weights), (), plan.spec.max_context, kv, encodes=True)
        spec, size = read_spec(files), _weights(files, weights)
        fixed = size + size // _BUFFERS + _BYTES_A_TOKEN * spec.vocab
        with suppress(KvfoldError):  # then only its images fail
            if (tower := files.tower()) is not None:
                fixed += TowerPlan(tower, text_config(files.config()), weights).nbytes + KEPT_BYTES
        if speculate == "self":
            fixed += weight_bytes(spec, "int4")
        if draft_model is not None:
            fixed += sum(path.stat().st_size for path in open_files(draft_model).paths())
        return cls(fixed, spec.cache_groups, spec.max_context, kv, encodes=plan is not None)

    def cache(self, tokens: int) -> int:
        """The least `kv_memory` that is sure to hold a sequence."""
        groups = self.groups
        guesses = sum(each.layers * each.layer_bytes(MAX_DRAFT) for each in groups if isinstance(each, StateGroup))
        return guesses + sum(group.peak_bytes(kv_format(self.kv), tokens) for group in groups)

    def longest(self, kv_memory: int) -> int:
        return bisect_right(range(1, self.max_context + 1), kv_memory, key=self.cache)


def _encoder_bytes(spec: EncoderSpec, weights: str | None) -> int:
    """A step's buffers hold about 16 vectors of floats for each row."""
    size = sum(entry.nbytes(weight_format(weights or DEFAULT_WEIGHTS)) for entry in spec.entries)
    return size + _BYTES_A_TOKEN * spec.vocab + 64 * spec.hidden * max(spec.max_context, 2048)


def _weights(files: ModelFiles, weights: str | None) -> int:
    spec, own = read_spec(files), files.own_weights()
    if weights is not None or own is None or own in WEIGHT_FORMATS:
        return weight_bytes(spec, weights or own or DEFAULT_WEIGHTS)
    sizes = own_sizes(files)
    return sum(sizes.get(entry.name, 0) for entry in spec.outline.entries if not isinstance(entry, TableEntry))
