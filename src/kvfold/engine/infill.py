"""Filling in the middle: a prompt that asks a code model for what lies between two texts."""

from dataclasses import dataclass

from kvfold.errors import KvfoldError
from kvfold.models import Tokenizer


@dataclass(frozen=True)
class Markers:
    prefix: str
    suffix: str
    middle: str | None  # None where the suffix comes first, and the reply goes straight on from the prefix
    space: str = ""  # before the prefix


_MARKERS = (
    Markers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder
    Markers("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    Markers("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),  # DeepSeek
    Markers("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>", " "),  # Code Llama
    Markers("[PREFIX]", "[SUFFIX]", None),  # Codestral
)
_ENDS = (
    "<|endoftext|>",
    "<|fim_pad|>",
    "<|file_sep|>",
    "<|file_separator|>",
    "<file_sep>",
    "<|repo_name|>",
    "\u2581<EOT>",
)


def markers_of(tokenizer: Tokenizer) -> Markers | None:
    def has_all(markers: Markers) -> bool:
        return all(
            tokenizer.find(each) is not None for each in (markers.prefix, markers.suffix, markers.middle) if each
        )

    return next(filter(has_all, _MARKERS), None)


def infill_prompt(tokenizer: Tokenizer, prefix: str, suffix: str) -> tuple[list[int], list[str]]:
    """The prompt, and the stop strings that end the middle. A marker that the code spells out stays text."""
    if (markers := markers_of(tokenizer)) is None:
        raise KvfoldError("this model has no tokens for filling in the middle, so it takes no suffix")

    def part(marker: str, text: str = "") -> list[int]:
        token = tokenizer.find(marker)
        assert token is not None
        return [token, *tokenizer.encode_literal(text)]

    before, after = part(markers.prefix, markers.space + prefix), part(markers.suffix, suffix)
    ids = after + before if markers.middle is None else before + after + part(markers.middle)
    ends = (markers.prefix, markers.suffix, markers.middle, *_ENDS)
    bos = [token for token in tokenizer.encode("")[:1] if token == tokenizer.bos_id]
    return bos + ids, [end for end in ends if end and tokenizer.find(end) is not None]
