"""What the names of GGUF files say: which part of a split set each is, and how it was quantized."""

import re
from collections.abc import Iterable

_PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
_TAG = re.compile(r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[a-z0-9]+)*|(?:MX|NV)FP4(?:_MOE)?|(?:BF|FP?)(?:16|32))", re.I)
# Files that come with a model, and are not one. A whole model may have "MTP" later in its name.
_COMPANION = re.compile(r"mmproj|imatrix|(^|/)mtp-|(eagle3|dflash|dspark)-[^/]*$", re.I)
_DRAFT = re.compile(r"(^|/)mtp-[^/]*\.gguf$", re.I)


def parts_of(name: str) -> list[str]:
    """The names of every file in the set that `name` belongs to, in order."""
    if not (part := _PART.search(name)):
        return [name]
    return [f"{name[: part.start()]}-{number:05}-of-{part[2]}.gguf" for number in range(1, max(int(part[2]), 1) + 1)]


def models_among(names: Iterable[str]) -> list[str]:
    """The files that a model can be opened by: whole ones, and the first of each set."""
    ggufs = (name for name in names if name.lower().endswith(".gguf") and not _COMPANION.search(name))
    return sorted({parts_of(name)[0] for name in ggufs})


def tag_of(name: str) -> str:
    """What follows the colon in `owner/repo:Q4_K_M`. A name that states no quantization is its own tag."""
    tags: list[str] = _TAG.findall(name)
    return tags[-1].upper() if tags else name


def tagged(tag: str, names: Iterable[str]) -> list[str]:
    """The models that have this name or tag. If none has, Unsloth's, whose tags are often given without their UD-."""
    names = list(names)
    if tag in names and _DRAFT.search(tag):  # to be given as `draft_model`
        return [tag]
    models = models_among(names)
    exact = [name for name in models if tag.lower() in (name.lower(), tag_of(name).lower())]
    return exact or [name for name in models if tag_of(name) == f"UD-{tag.upper()}"]
