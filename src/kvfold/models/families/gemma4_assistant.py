"""Gemma 4's assistant: a draft head whose layers have only queries, and read the pages of the model that it serves."""

from dataclasses import replace

from kvfold.models.compute.blocks import Attention
from kvfold.models.compute.head_spec import LAST_FULL, LAST_WINDOWED, Clusters, HeadSpec
from kvfold.models.compute.layer import Layer
from kvfold.models.config import Config
from kvfold.models.families import gemma4
from kvfold.models.families.common import MAX_WIDTH

# For each model_type, what reads its text model, and the default width of the model that it serves.
TYPES = {"gemma4_assistant": (gemma4.read, 1536), "gemma4_unified_assistant": (gemma4.read_unified, 3840)}


def read(config: Config) -> HeadSpec:
    read_text, model_hidden = TYPES[config.fields["model_type"]]
    text = config.section("text_config")
    text.choice("hidden_size_per_layer_input", 0)
    text.choice("enable_moe_block", False)
    text.choice("use_double_wide_mlp", False)
    text.size("sliding_window", 512, least=2)
    plain = {"model_type": config.fields["model_type"], "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
    spec = read_text(replace(text, fields={**text.fields, **plain}))
    return HeadSpec(
        family=spec.family,
        vocab=spec.vocab,
        hidden=spec.hidden,
        layers=tuple(map(_borrowing, spec.layers)),
        final_norm=spec.final_norm,
        stated_context=spec.stated_context,
        tied=config.flag("tie_word_embeddings", True),
        unused=("masked_embedding.",),
        model_hidden=config.size("backbone_hidden_size", model_hidden, most=MAX_WIDTH),
        join="pre_projection",
        widen="post_projection",
        own_output=True,
        clusters=_clusters(config, spec.vocab) if config.flag("use_ordered_embeddings") else None,
    )


def _borrowing(layer: Layer) -> Layer:
    """The query is for a token that has no key yet, and that token counts towards the window."""
    block = layer.mixer.block
    assert isinstance(block, Attention)
    if block.window is None:
        block = replace(block, cache_of=LAST_FULL)
    else:
        block = replace(block, cache_of=LAST_WINDOWED, window=block.window - 1)
    return replace(layer, mixer=replace(layer.mixer, block=block))


def _clusters(config: Config, vocab: int) -> Clusters:
    count = config.size("num_centroids", 2048)
    if vocab % count:
        raise config.error("num_centroids", f"it must divide the vocabulary of {vocab:,}")
    return Clusters(count, config.size("centroid_intermediate_top_k", 32, most=count))
