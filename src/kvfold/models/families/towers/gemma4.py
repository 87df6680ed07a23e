"""Gemma 4's tower, which reads an image in its own proportions."""

from functools import partial
from math import floor, sqrt

from kvfold.models.compute.blocks.encoder import AxialRope
from kvfold.models.compute.blocks.tower import ClippedAttention, ClippedMlp, Projector
from kvfold.models.compute.layer import Branch
from kvfold.models.compute.recorder import RmsNorm, Sight
from kvfold.models.compute.tower_spec import Pixels, TowerSpec, View
from kvfold.models.config import Config
from kvfold.models.families.common import MAX_LAYERS, MAX_WIDTH
from kvfold.models.families.towers.common import BICUBIC, MAX_MERGE, MAX_PATCH

MOST_TOKENS = 1120


def read(config: Config, processor: Config, text: Config) -> TowerSpec:
    vision = config.section("vision_config")
    hidden, heads = vision.size("hidden_size", 768, most=MAX_WIDTH), vision.size("num_attention_heads", 12)
    patch, merge = vision.size("patch_size", 16, most=MAX_PATCH), vision.size("pooling_kernel_size", 3, most=MAX_MERGE)
    head_dim, eps = vision.size("head_dim", 64, most=MAX_WIDTH // heads), vision.number("rms_norm_eps", 1e-6)
    tokens = processor.size("max_soft_tokens", 280, most=MOST_TOKENS)
    vision.choice("num_key_value_heads", heads)
    vision.choice("hidden_activation", "gelu_pytorch_tanh")
    processor.choice("do_normalize", False)
    clips, theta = vision.flag("use_clipped_linears"), vision.section("rope_parameters").number("rope_theta", 100)
    rope = AxialRope(head_dim, theta, by_halves=True)
    attention = ClippedAttention(heads=heads, head_dim=head_dim, eps=eps, rope=rope, clips=clips)
    mlp = ClippedMlp(width=vision.size("intermediate_size", 3072, most=MAX_WIDTH), clips=clips)
    norms = [RmsNorm(f"{name}.weight", eps) for name in ("ln1", "attn_post_norm", "ln2", "ffn_post_norm")]
    return TowerSpec(
        hidden=hidden,
        text_hidden=text.size("hidden_size"),
        patch=patch,
        merge=merge,
        most_tokens=tokens,
        pixels=Pixels(
            resample=processor.size("resample", BICUBIC, least=0, most=5), mean=(0.5,) * 3, deviation=(0.5,) * 3
        ),
        patch_bias=False,
        positions=(2, vision.size("position_embedding_size", 10_240, least=tokens * merge), hidden),
        rope=rope,
        layers=vision.size("num_hidden_layers", 16, most=MAX_LAYERS),
        branches=(Branch(attention, *norms[:2]), Branch(mlp, *norms[2:])),
        final_norm=None,
        pool_scale=hidden**0.5,
        standardizes=vision.flag("standardize"),
        projector=Branch(Projector("mm.input_projection"), RmsNorm(None, eps)),
        placeholder="<|image|>",
        token="<|image|>",
        layout=partial(_layout, patch * merge, tokens),
        sight=Sight(both_ways="in windows" if _sees_both_ways(text) else None),
    )


def _sees_both_ways(text: Config) -> bool:
    """A GGUF does not say. The models that do are those whose layers have no inputs of their own."""
    usual = None if text.fields.get("hidden_size_per_layer_input") else "vision"
    return bool(text.fields.get("use_bidirectional_attention", usual) == "vision")


def _layout(unit: int, tokens: int, width: int, height: int) -> list[str | View]:
    """As large as its tokens allow."""
    factor = sqrt(tokens * unit**2 / (width * height))
    columns, rows = floor(factor * width / unit), floor(factor * height / unit)
    if not rows or not columns:
        length = min(max(width, height) // min(width, height), tokens)
        columns, rows = (1, length) if rows else (length, 1)
    return ["<|image>", View(((columns * unit, rows * unit),)), "<image|>"]
