"""SigLIP, which SmolVLM runs on tiles of an image and Gemma 3 on the whole."""

from dataclasses import replace
from functools import partial
from math import ceil, isqrt

from kvfold.formats.catalog import round_up
from kvfold.models.compute.blocks.encoder import LayerNorm
from kvfold.models.compute.blocks.tower import Projector
from kvfold.models.compute.layer import Branch
from kvfold.models.compute.recorder import RmsNorm, Sight
from kvfold.models.compute.tower_spec import Size, TowerSpec, View
from kvfold.models.config import Config
from kvfold.models.families.common import MAX_LAYERS, MAX_WIDTH
from kvfold.models.families.towers.common import BILINEAR, LANCZOS, MAX_MERGE, MAX_PATCH, plain_branches, read_pixels

GEMMA3_TOKENS = 256
_MOST_TILES, _LONGEST_EDGE = 6, 4096  # along a side, for which there are tokens; and in pixels
_AROUND = "<fake_token_around_image>"


def read_smolvlm(config: Config, processor: Config, text: Config) -> TowerSpec:
    vision = config.section("vision_config").with_defaults(hidden_size=1152, num_attention_heads=16, patch_size=32)
    spec, side = _siglip(vision, processor, text, LANCZOS, config.size("scale_factor", 2, most=MAX_MERGE))
    processor.section("max_image_size").choice("longest_edge", side)
    longest = processor.section("size").size("longest_edge", 4 * side, most=min(_MOST_TILES * side, _LONGEST_EDGE))
    return replace(spec, layout=partial(_tiles, side, longest, processor.flag("do_image_splitting", True)))


def read_gemma3(config: Config, processor: Config, text: Config) -> TowerSpec:
    processor.choice("do_pan_and_scan", False)
    vision = config.section("vision_config").with_defaults(hidden_size=768, num_attention_heads=12, patch_size=16)
    patches = vision.size("image_size", 224) // vision.size("patch_size")
    merge = max(1, patches // isqrt(config.size("mm_tokens_per_image", GEMMA3_TOKENS, most=GEMMA3_TOKENS)))
    spec, side = _siglip(vision, processor, text, BILINEAR, merge)
    norm = RmsNorm("mm.soft_emb_norm.weight", vision.number("layer_norm_eps", 1e-6))
    return replace(
        spec,
        pool_scale=1.0,
        projector=Branch(Projector("mm.input_projection"), norm),
        placeholder="<start_of_image>",
        token="<image_soft_token>",
        layout=partial(_whole, side),
        sight=Sight(both_ways="everywhere"),
    )


def _siglip(vision: Config, processor: Config, text: Config, resample: int, merge: int) -> tuple[TowerSpec, int]:
    """As SmolVLM has it, but for its layout, and the side of the square that it reads."""
    hidden, patch = vision.size("hidden_size", most=MAX_WIDTH), vision.size("patch_size", most=MAX_PATCH)
    side = vision.size("image_size", 224, most=_LONGEST_EDGE)
    if side < patch or side // patch % merge:
        raise vision.error("image_size", f"the patches along it must be a multiple of {merge}")
    spec = TowerSpec(
        hidden=hidden,
        text_hidden=text.size("hidden_size"),
        patch=patch,
        merge=merge,
        most_tokens=(side // patch // merge) ** 2,
        pixels=read_pixels(processor, resample),
        positions=((side // patch) ** 2, hidden),
        layers=vision.size("num_hidden_layers", 12, most=MAX_LAYERS),
        branches=plain_branches(vision, hidden, vision.size("num_attention_heads"), 3072),
        final_norm=LayerNorm("v.post_ln", vision.number("layer_norm_eps", 1e-6)),
        projector=Branch(Projector("mm.model.fc"), None),
        placeholder="<image>",
        token="<image>",
        layout=partial(_tiles, side, side, False),
        sight=Sight(),
    )
    return spec, side


def _whole(side: int, width: int, height: int) -> list[str | View]:
    return ["\n\n<start_of_image>", View(((side, side),)), "<end_of_image>\n\n"]


def _tiles(side: int, longest: int, splits: bool, width: int, height: int) -> list[str | View]:
    """The image is scaled to `longest`, stretched to whole tiles, and shown tile by tile and then as one."""

    def scaled(size: Size, long_side: int) -> tuple[bool, int]:
        """Whether it is wide, and its short side, with transformers' own rounding."""
        ratio = size[0] / size[1]
        return ratio >= 1, int(long_side / ratio if ratio >= 1 else long_side * ratio)

    wide, short = scaled((width, height), longest)
    sizes = [_oriented(wide, longest, max(1, short + short % 2))]
    pieces: list[str | View] = []
    if splits:
        wide, short = scaled(sizes[0], long_side := round_up(max(sizes[0]), side))
        sizes.append(_oriented(wide, long_side, max(1, ceil(short / side)) * side))
    if splits and max(sizes[1]) > side:
        for row, top in enumerate(range(0, sizes[1][1], side), 1):
            for column, left in enumerate(range(0, sizes[1][0], side), 1):
                pieces += [
                    f"{_AROUND}<row_{row}_col_{column}>",
                    View(tuple(sizes), (left, top, left + side, top + side)),
                ]
            pieces.append("\n")
        pieces.append("\n")
    return [*pieces, f"{_AROUND}<global-img>", View((*sizes, (side, side))), _AROUND]


def _oriented(wide: bool, long_side: int, short_side: int) -> Size:
    return (long_side, short_side) if wide else (short_side, long_side)
