"""What the families of towers share."""

from kvfold.models.compute.blocks.encoder import AxialRope, LayerNorm, SpanAttention, UngatedMlp
from kvfold.models.compute.blocks.tower import NormedBranch
from kvfold.models.compute.tower_spec import Pixels
from kvfold.models.config import Config
from kvfold.models.families.common import MAX_WIDTH

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3
MAX_PATCH, MAX_MERGE = 64, 16


def read_pixels(processor: Config, resample: int) -> Pixels:
    for step in ("do_resize", "do_rescale", "do_normalize"):
        processor.choice(step, True)
    given = processor.with_defaults(image_mean=[0.5] * 3, image_std=[0.5] * 3)
    mean, deviation = given.numbers("image_mean", 3), given.numbers("image_std", 3)
    return Pixels(resample=processor.size("resample", resample, least=0, most=5), mean=mean, deviation=deviation)


def plain_branches(
    vision: Config, hidden: int, heads: int, width: int, rope: AxialRope | None = None
) -> tuple[NormedBranch, ...]:
    """A ViT's layer."""
    vision.choice("hidden_act", "gelu_pytorch_tanh")
    if hidden % heads:
        raise vision.error("hidden_size", f"its {heads} heads must divide it")
    eps, qkv = vision.number("layer_norm_eps", 1e-6), ("attn_q", "attn_k", "attn_v")
    attention = SpanAttention(heads=heads, head_dim=hidden // heads, qkv=qkv, out="attn_out", bias=True, rope=rope)
    mlp = UngatedMlp(
        width=vision.size("intermediate_size", width, most=MAX_WIDTH), function="gelu", up="ffn_up", down="ffn_down"
    )
    return NormedBranch(attention, LayerNorm("ln1", eps)), NormedBranch(mlp, LayerNorm("ln2", eps))
