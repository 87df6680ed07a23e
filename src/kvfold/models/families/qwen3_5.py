"""Qwen3.5: three layers in four are delta nets, and the rest have gated attention."""

from collections.abc import Callable
from dataclasses import replace

from kvfold.models.compute.blocks import Attention, DeltaNet
from kvfold.models.compute.head_spec import HeadSpec
from kvfold.models.compute.layer import Block
from kvfold.models.compute.spec import ModelSpec
from kvfold.models.config import Config
from kvfold.models.families.common import (
    FULL,
    MAX_TAPS,
    MAX_WIDTH,
    every,
    llama_like,
    read_attention,
    read_kinds,
    read_mlp,
    read_norm,
    with_head_norms,
)

LINEAR = "linear_attention"
_HEAD_WINDOW = 2048  # not part of the published head, but it keeps a guess as cheap at any depth


def read(config: Config, read_feed_forward: Callable[[Config], Block] = read_mlp) -> ModelSpec:
    config = config.with_defaults(
        max_position_embeddings=32_768, num_key_value_heads=4, head_dim=256, partial_rotary_factor=0.25
    )
    config.choice("attn_output_gate", True)
    bias = config.flag("attention_bias")
    # Text is at one position in each of mRoPE's sections, which makes it plain RoPE.
    extras = "partial_rotary_factor", "mrope_section", "mrope_interleaved"
    attention = read_attention(config, qkv_bias=bias, out_bias=bias, rope_extras=extras)
    mixers: dict[str, Block] = {
        FULL: replace(with_head_norms(config, attention, centered=True), gated=True),
        LINEAR: _delta_net(config),
    }
    kinds = read_kinds(config, (FULL, LINEAR), every(config, config.size("full_attention_interval", 4), FULL, LINEAR))
    spec = llama_like(config, [mixers[kind] for kind in kinds], read_feed_forward(config), centered=True)
    return replace(spec, unused=("mtp.",))  # a layer for multi-token prediction


def head_of(model: ModelSpec) -> HeadSpec | None:
    """The head for multi-token prediction that a model of this family may have: one more of its attention layers."""
    layer = next((layer for layer in model.layers if isinstance(layer.mixer.block, Attention)), None)
    if layer is None or not model.family.startswith("qwen3_5"):
        return None
    attention = layer.mixer.block
    assert isinstance(attention, Attention)
    names = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
    embedding_norm, state_norm, final = (replace(model.final_norm, name=f"mtp.{name}.weight") for name in names)
    return HeadSpec(
        family=model.family,
        vocab=model.vocab,
        hidden=model.hidden,
        layers=(replace(layer, mixer=replace(layer.mixer, block=replace(attention, window=_HEAD_WINDOW))),),
        final_norm=final,
        stated_context=model.stated_context,
        unused=("mtp.layers.",),  # the first is used for every guess
        model_hidden=model.hidden,
        join="mtp.fc",
        join_norms=(embedding_norm, state_norm),
        layer_prefix="mtp.layers.{}.",
    )


def _delta_net(config: Config) -> DeltaNet:
    heads, key_heads = config.size("linear_num_value_heads", 32, most=1024), config.size("linear_num_key_heads", 16)
    if heads % key_heads:
        raise config.error("linear_num_key_heads", f"it must divide linear_num_value_heads, which is {heads}")
    return DeltaNet(
        heads=heads,
        key_heads=key_heads,
        key_dim=config.size("linear_key_head_dim", 128, most=MAX_WIDTH // heads),
        value_dim=config.size("linear_value_head_dim", 128, most=MAX_WIDTH // heads),
        taps=config.size("linear_conv_kernel_dim", 4, least=2, most=MAX_TAPS),
        head_norm=read_norm(config, "linear_attn.norm"),
    )
