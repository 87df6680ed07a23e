"""Keeps a message's text from writing control tokens, such as the marker that opens a system turn.

Before the template runs, each character of the input that could start a control token is swapped for a stand-in: a
character that the chat does not hold. So it is known afterwards, however the template has cut, joined or quoted the
text. The stand-ins are then swapped back, and a control token that starts at one is encoded as ordinary text. A chat
that spells none gets exactly the tokens that its rendered text has.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from kvfold.errors import KvfoldError
from kvfold.models.text.vocabulary import Vocabulary, in_the_middle

_BRACKETS = "<["
_MARKER = re.compile(r"<[|\uff5c].*[|\uff5c]>")
_TAG = re.compile(r"<[^<>\[\s\0]+>|\[[^<\[\]\s\0]+\]")
# Ideographs and syllables have no case, and are neither trimmed nor escaped by `repr`.
_STAND_INS = (range(0x3400, 0x4DB6), range(0xA000, 0xA48D), range(0xAC00, 0xD7A4), range(0x4E00, 0x9FA6))


@dataclass(frozen=True)
class Rendered:
    text: str
    masked: str  # the same, with stand-ins

    @staticmethod
    def joined(parts: Sequence["Rendered"]) -> "Rendered":
        return Rendered("".join(part.text for part in parts), "".join(part.masked for part in parts))

    def split(self, mark: str) -> list["Rendered"]:
        """At each `mark` that the template wrote."""
        parts, start = [], 0
        for masked in self.masked.split(mark):
            parts.append(Rendered(self.text[start : start + len(masked)], masked))
            start += len(masked) + len(mark)
        return parts


class ControlTokens:
    """The special tokens, the added ones that the templates write or that look like markers, and those `listed`."""

    def __init__(self, vocabulary: Vocabulary, template_text: str, listed: Collection[str]) -> None:
        def controls(token: str) -> bool:
            special = vocabulary.find(token) in vocabulary.special_ids
            return not token.isspace() and bool(special or token in template_text or _MARKER.fullmatch(token))

        tokens = {*filter(controls, vocabulary.added_tokens), *(each for each in listed if vocabulary.find(each))}
        self._vocabulary, self._template_text = vocabulary, template_text
        self._control = re.compile(_any_of(tokens))
        self._firsts = sorted({token[0] for token in tokens})
        # Any bracket is masked, since a template may join the halves of a token. Other characters are far too common.
        self._risky = _any_of({token[0] if token[0] in _BRACKETS else token for token in tokens})
        self._plain_tags = {tag for tag in _TAG.findall(template_text) if not self._control.search(tag)}

    def render(self, data: dict[str, Any], run: Callable[[dict[str, Any]], str], own_tags: Collection[str]) -> Rendered:
        """Run a template on JSON data. `own_tags` keep their meaning in what the assistant has said."""
        stand_ins = self._stand_ins(data)
        # A template may look for a tag of its own in a message, as in "<think>" in content.
        plain, own = (re.compile(f"({_any_of({*self._plain_tags, *kept})})|{self._risky}") for kept in ((), own_tags))

        def swap(match: re.Match[str]) -> str:
            return match[1] or stand_ins[match[0][0]] + match[0][1:]

        def mask(value: Any) -> Any:
            if isinstance(value, dict):
                return {mask(key): mask(item) for key, item in value.items()}
            if isinstance(value, list):
                return [*map(mask, value)]
            return plain.sub(swap, value) if isinstance(value, str) else value

        given = mask(data)
        for message, masked in zip(data["messages"], given["messages"], strict=True):
            if message["role"] == "assistant" and isinstance(message.get("content"), str):
                masked["content"] = own.sub(swap, message["content"])
        text = masked_text = run(given)
        for stand_in in stand_ins.values():  # as `tojson(ensure_ascii=true)` writes it
            text = masked_text = masked_text.replace(json.dumps(stand_in)[1:-1], stand_in)
        for first, stand_in in stand_ins.items():
            text = text.replace(stand_in, first)
        return Rendered(text, masked_text)

    def encode(self, rendered: Rendered, encode: Callable[[str], list[int]]) -> list[int]:
        """`encode` is for the text between the control tokens that came from the input."""
        text, masked = rendered.text, rendered.masked
        quoted = [match for match in self._control.finditer(text) if masked[match.start()] != match[0][0]]
        ends = [*(match.start() for match in quoted), len(text)]
        ids = encode(text[: ends[0]])
        for match, end in zip(quoted, ends[1:], strict=True):
            token, spell = match[0], self._vocabulary.spell
            spelled = in_the_middle(token, spell)
            if len(token) > 1 and self._vocabulary.find(token) in spelled:  # its merges lead to the token itself
                spelled = in_the_middle(token[0], spell) + in_the_middle(token[1:], spell)
            ids += spelled + in_the_middle(text[match.end() : end], encode)
        return ids

    def _stand_ins(self, data: object) -> dict[str, str]:
        used = {int(code, 16) for code in set(re.findall(r"\\u([0-9a-f]{4})", json.dumps([data, self._template_text])))}
        free = (chr(code) for code in chain(*_STAND_INS) if code not in used)
        if len(stand_ins := dict(zip(self._firsts, free, strict=False))) < len(self._firsts):
            raise KvfoldError("the chat holds every Chinese, Korean and Yi character, and kvfold needs a few unused")
        return stand_ins


def _any_of(tokens: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"
