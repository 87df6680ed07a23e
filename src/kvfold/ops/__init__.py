"""kvfold's kernels as PyTorch operations, for people who build their own runtime. See docs/reference/ops.md."""

from kvfold.formats.catalog import PAGE as PAGE_SIZE
from kvfold.kernels.masks import MaskCache, alibi_slopes
from kvfold.ops.layers import LowBitWeight, gated_mlp, linear, rms_norm, rope
from kvfold.ops.mla import LatentProjection, mla_attention, mla_prefill
from kvfold.ops.paged import attention, merge
from kvfold.ops.pools import LatentPool, PagePool
from kvfold.ops.tables import PaddedTable, RaggedTable

__all__ = [
    "PAGE_SIZE",
    "LatentPool",
    "LatentProjection",
    "LowBitWeight",
    "MaskCache",
    "PaddedTable",
    "PagePool",
    "RaggedTable",
    "alibi_slopes",
    "attention",
    "gated_mlp",
    "linear",
    "merge",
    "mla_attention",
    "mla_prefill",
    "rms_norm",
    "rope",
]
