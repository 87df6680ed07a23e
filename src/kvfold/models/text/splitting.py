"""How byte-level tokenizers cut a text into words. A GGUF holds only the name of its rule."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class SplittingRule:
    patterns: tuple[str, ...]  # each cuts up the pieces that the last one left
    whole_words: bool = False  # a word that is in the vocabulary is taken as it is, without merging
    composes: bool = False  # the text is put in Unicode's NFC first
    adds_bos: bool = False  # unless the file says otherwise


_SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_letters(digits: int, letters: str = r"\p{L}") -> tuple[str]:
    return (rf"{_SUFFIX}|{_BEFORE}[{letters}]+|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _by_case(digits: int, suffix: str = "") -> tuple[str]:
    words = f"{_BEFORE}{_UPPER}*{_LOWER}+{suffix}|{_BEFORE}{_UPPER}+{_LOWER}*{suffix}"
    return (rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_LLAMA3 = SplittingRule(_by_letters(3), whole_words=True)
_DEEPSEEK_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES
# DeepSeek V2 lists its letters. These are the same, but for a few rare scripts.
_CASED = r"[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10c6}-\x{10ff}\x{1d400}-\x{1d7ff}]]"
_HAN_AND_HANGUL = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"

SPLITTING_RULES = {
    name: rule
    for names, rule in {
        "default": SplittingRule((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
        "gpt-2": SplittingRule((_GPT2,)),
        "smollm starcoder refact": SplittingRule((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 lfm2": replace(_LLAMA3, adds_bos=True),
        "smaug-bpe glm4": _LLAMA3,
        "dbrx": SplittingRule(_by_letters(3)),
        "qwen2 deepseek-r1-qwen": SplittingRule(_by_letters(1), composes=True),
        "qwen35": SplittingRule(_by_letters(1, r"\p{L}\p{M}"), composes=True),
        "tekken pixtral": SplittingRule(_by_case(1), whole_words=True, adds_bos=True),
        "gpt-4o": SplittingRule(_by_case(3, f"{_SUFFIX}?"), whole_words=True),
        "deepseek-v3": SplittingRule((r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK_WORDS)),
        "deepseek-coder": SplittingRule((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _HAN_AND_HANGUL, r"\p{N}")),
        "deepseek-llm": SplittingRule(
            (
                r"[\r\n]",
                rf"\s?{_CASED}+",
                "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
                r"\s+$",
                _HAN_AND_HANGUL,
                r"\p{N}",
            )
        ),
    }.items()
    for name in names.split()
}
