"""Opening and loading the models that embed or rerank."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from kvfold.errors import KvfoldError, Option
from kvfold.formats.weight_format import weight_format
from kvfold.kernels.backend import Backend
from kvfold.models.compute.encoder_spec import EncoderSpec
from kvfold.models.compute.matrix import Named
from kvfold.models.compute.model import Weights
from kvfold.models.compute.pooling import Pooling
from kvfold.models.compute.spec import ModelSpec
from kvfold.models.config import Config, parse_json
from kvfold.models.families.encoders import ENCODERS
from kvfold.models.files.builder import pack_sources
from kvfold.models.files.interface import ModelFiles
from kvfold.models.files.loader import DEFAULT_WEIGHTS, read_chat_defaults, read_spec
from kvfold.models.files.matching import EntrySource, match
from kvfold.models.files.tokenizer import read_fast
from kvfold.models.progress import Progress
from kvfold.models.text.passages import PassageReader

_UNUSED = ("pooler.", "cls.", "lm_head.", "embeddings.position_ids", "embeddings.token_type_ids")


@dataclass(frozen=True)
class EncoderPlan:
    """What is known of such a model before its weights are read. Some embed with a decoder."""

    spec: EncoderSpec | ModelSpec
    pooling: Pooling

    @property
    def reranks(self) -> bool:
        return isinstance(self.spec, EncoderSpec) and bool(self.spec.classifier)


def plan_encoder(files: ModelFiles) -> EncoderPlan | None:
    """None for a model that generates."""
    config = Config(files.config())
    read = ENCODERS.get(str(config.fields.get("model_type")))
    spec, pooling = read_spec(files) if read is None else read(config), files.pooling()
    if isinstance(spec, EncoderSpec):
        pooling = Pooling(modes=("cls",)) if spec.classifier else pooling or Pooling()
    if pooling is None:
        return None
    width = spec.hidden * len(pooling.modes)
    for layer in pooling.dense:
        if layer.matrix.shape[1] != width:
            raise KvfoldError(f"one of its Dense modules takes {layer.matrix.shape[1]} numbers, and is given {width}")
        width = len(layer.matrix)
    return EncoderPlan(spec, pooling)


def load_reader(files: ModelFiles, plan: EncoderPlan, max_context: int | None = None) -> PassageReader:
    if not (own := files.tokenizer_files()):
        raise KvfoldError("the model has no tokenizer")
    if max_context is None:
        stated = parse_json(own.get("tokenizer_config.json", b"{}"), "tokenizer_config.json").get("model_max_length")
        usual = plan.pooling.max_length or read_chat_defaults(files).context or stated
        max_context = min(usual, plan.spec.max_context) if type(usual) is int else plan.spec.max_context
    elif max_context > plan.spec.max_context:
        raise KvfoldError(
            Option("max_context"), f" is {max_context}, but the model's own limit is {plan.spec.max_context}"
        )
    tokenizer = read_fast(own, files.config())
    return PassageReader(tokenizer, max_context, plan.spec.vocab, lower_case=plan.pooling.lower_case)


def match_encoder(files: ModelFiles, spec: EncoderSpec) -> list[EntrySource]:
    return match(spec.entries, _bare_names(files.tensors(None)), _UNUSED)


def load_encoder_weights(
    files: ModelFiles, spec: EncoderSpec, backend: Backend, weights: str | None, progress: Progress | None
) -> Weights:
    own, watch = files.own_weights(), files.watch()
    named = weights or (None if own else DEFAULT_WEIGHTS)
    format = None if named is None else weight_format(named)
    tensors, _ = pack_sources(match_encoder(files, spec), backend, format, progress=progress)
    watch.check()
    return Weights(backend=backend, weights=named or own or "", tensors=tensors, absorbed={})


def _bare_names(tensors: Mapping[str, Named]) -> dict[str, Named]:
    """A checkpoint with a head puts the family before the encoder's names, and old ones have TensorFlow's for norms."""

    def bare(name: str) -> str:
        name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
        return re.sub(r"^(bert|roberta|nomic_bert)\.", "", name)

    return {bare(name): tensor for name, tensor in tensors.items()}
