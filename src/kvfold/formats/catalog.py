"""Elements, and the cache's formats by name. Nothing here imports PyTorch."""

from dataclasses import dataclass
from enum import IntEnum

from kvfold.errors import KvfoldError, Option

PAGE = 64  # tokens in a page
GROUP = 32  # weights that share a scale in our own formats, and the columns that kernels take at a time
LANES = 16  # channels are padded to a multiple of this, so that kernels have no tails


class Element(IntEnum):
    """How one number is stored. The values are shared with `csrc/types.h`."""

    F32 = 0
    BF16 = 1
    F16 = 2
    INT8 = 3
    INT4 = 4
    FP8_E4M3 = 5
    FP8_E5M2 = 6
    INT2 = 7

    @property
    def bits(self) -> int:
        return (32, 16, 16, 8, 4, 8, 8, 2)[self]

    @property
    def scaled(self) -> bool:
        """Whether the stored codes need a scale to become numbers."""
        return self.bits <= 8

    @property
    def integer(self) -> bool:
        return self in (Element.INT8, Element.INT4, Element.INT2)


@dataclass(frozen=True)
class KvFormat:
    """The elements of a sealed page. In latent attention `key` is for `k_pe`, and `value` for `ckv`.

    Pages are counted off in spans, and a query reads those of its own span in f16. The latest tokens draw the most
    attention, so this spares coarse formats a third to a half of their error.
    """

    name: str
    key: Element
    value: Element
    span: int = 1  # pages

    @property
    def packs(self) -> bool:
        """False for f16, whose full pages stay as they were written."""
        return self.key.scaled

    @property
    def keeps_first_page(self) -> bool:
        """Whether a sequence's first page stays in f16: four bits are too few for the attention sinks in it."""
        return self.value.bits < 8

    @property
    def open_pages(self) -> int:
        """The most pages that a sequence holds in f16 between steps, in a format that packs."""
        return self.span + self.keeps_first_page

    def span_start(self, page: int) -> int:
        return page - page % self.span


KV_FORMATS = {
    format.name: format
    for format in (
        KvFormat("f16", Element.F16, Element.F16),
        KvFormat("int8", Element.INT8, Element.INT8),
        KvFormat("k8v4", Element.INT8, Element.INT4),
        KvFormat("int4", Element.INT4, Element.INT4, span=4),
        KvFormat("k4v2", Element.INT4, Element.INT2, span=4),
        KvFormat("fp8_e4m3", Element.FP8_E4M3, Element.FP8_E4M3),
        KvFormat("fp8_e5m2", Element.FP8_E5M2, Element.FP8_E5M2),
    )
}


def kv_format(name: str) -> KvFormat:
    """The cache format that a user named."""
    if not isinstance(name, str) or name not in KV_FORMATS:
        raise KvfoldError("unknown ", Option("kv"), f" format {name!r}: choose from {', '.join(KV_FORMATS)}")
    return KV_FORMATS[name]


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
