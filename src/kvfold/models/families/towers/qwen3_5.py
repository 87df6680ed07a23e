"""Qwen3.5's tower, which reads an image at about its own size."""

from functools import partial
from math import ceil, floor, isqrt, sqrt

from kvfold.errors import KvfoldError
from kvfold.models.compute.blocks.encoder import AxialRope, LayerNorm, UngatedMlp
from kvfold.models.compute.layer import Branch
from kvfold.models.compute.recorder import Sight
from kvfold.models.compute.tower_spec import TowerSpec, View
from kvfold.models.config import Config
from kvfold.models.families.common import MAX_LAYERS, MAX_WIDTH
from kvfold.models.families.towers.common import BICUBIC, MAX_MERGE, MAX_PATCH, plain_branches, read_pixels

MOST_TOKENS = 2048  # 1920 by 1080 pixels. Its config allows eight times as many, which take a CPU 64 times as long.
_MOST_RATIO = 200


def read(config: Config, processor: Config, text: Config) -> TowerSpec:
    vision = config.section("vision_config")
    vision.choice("deepstack_visual_indexes", [])
    hidden, heads = vision.size("hidden_size", 1152, most=MAX_WIDTH), vision.size("num_heads", 16)
    patch, merge = vision.size("patch_size", 16, most=MAX_PATCH), vision.size("spatial_merge_size", 2, most=MAX_MERGE)
    unit, size = patch * merge, processor.section("size")
    most = min(MOST_TOKENS * unit**2, processor.size("max_pixels", size.size("longest_edge", 1 << 24)))
    least = min(most, processor.size("min_pixels", size.size("shortest_edge", 1 << 16)))
    rope = AxialRope(hidden // heads, vision.section("rope_parameters").number("rope_theta", 10_000))
    sections = text.section("rope_parameters").indices("mrope_section") or (11, 11, 10)
    if len(sections) != 3:
        raise text.error("rope_parameters", "its mrope_section must have three numbers")
    return TowerSpec(
        hidden=hidden,
        text_hidden=text.size("hidden_size"),
        patch=patch,
        merge=merge,
        most_tokens=most // unit**2,
        pixels=read_pixels(processor, BICUBIC),
        positions=(isqrt(vision.size("num_position_embeddings", 2304)) ** 2, hidden),
        rope=rope,
        layers=vision.size("depth", 27, most=MAX_LAYERS),
        branches=plain_branches(vision, hidden, heads, 4304, rope),
        final_norm=LayerNorm("v.post_ln", 1e-6),
        projector=Branch(UngatedMlp(width=hidden * merge**2, function="gelu_erf", up="mm.0", down="mm.2"), None),
        placeholder="<|image_pad|>",
        frame=("<|vision_start|>", "<|vision_end|>"),
        token="<|image_pad|>",
        layout=partial(_layout, unit, least, most),
        sight=Sight(axis_pairs=(sections[1], sections[2])),
    )


def _layout(unit: int, least: int, most: int, width: int, height: int) -> list[str | View]:
    """Its sides are rounded to whole tokens, and its area is kept between `least` and `most` pixels."""
    if max(width, height) > _MOST_RATIO * min(width, height):
        raise KvfoldError(
            f"an image is {width} by {height} pixels, and no side may be over {_MOST_RATIO} times the other"
        )
    sides = [round(side / unit) for side in (width, height)]
    if sides[0] * sides[1] * unit**2 > most:
        sides = [max(1, floor(side / sqrt(width * height / most) / unit)) for side in (width, height)]
    elif sides[0] * sides[1] * unit**2 < least:
        sides = [ceil(side * sqrt(least / (width * height)) / unit) for side in (width, height)]
    return [View(((sides[0] * unit, sides[1] * unit),))]
