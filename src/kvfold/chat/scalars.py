"""Numbers and strings as terminals of Lark, for the cases that llguidance's JSON schemas cannot serve.

It reads bounds as floats, which cannot tell 64-bit integers apart. It allows numbers that overflow. And it writes a
string only in JSON's quotes.
"""

import re
from collections.abc import Iterator

from llguidance import regex_to_lark

from kvfold.chat.schemas import rule_error
from kvfold.chat.shapes import Shape

ANY = "/(?s:.*)/"
_DIGITS = 200  # before the point, so that with two digits of exponent no number overflows
_UNSIGNED = rf"(0|[1-9][0-9]{{0,{_DIGITS - 1}}})(\.[0-9]{{1,{_DIGITS}}})?([eE](\+?0?[0-9]{{1,2}}|-[0-9]{{1,3}}))?"
_PATTERN_PARTS = re.compile(r"\\.|\[\^?\]?(?:\\.|[^]\\])*\]|.", re.DOTALL)


def number(shape: Shape) -> str | None:
    """None if llguidance is to write it."""
    if shape.checks:
        return None
    if shape.type == "number":
        sign = {None: "-?", (0, False): ""}.get(shape.low)
        return None if shape.high or sign is None else f"/{sign}{_UNSIGNED}/"
    low, high = shape.integers()
    options = [*_naturals(max(low or 0, 0), high)]
    options += (f"-{each}" for each in _naturals(max(-(high or 0), 1), None if low is None else -low))
    return f"/{'|'.join(options)}/"


def _naturals(low: int, high: int | None) -> Iterator[str]:
    """Patterns for a range, each of fixed digits, then a range of one digit, then any digits."""
    if high is None or high >= 10**_DIGITS:
        length = len(str(low))
        if length < _DIGITS:
            yield f"[1-9][0-9]{{{length},{_DIGITS - 1}}}"
        high = 10**length - 1 if high is None else min(high, 10**length - 1)
    while low <= high:
        free = min(len(str(low)) - len(str(low).rstrip("0")), len(str(high - low + 1)) - 1) if low else 0
        head, first = divmod(low // 10**free, 10)
        count = min(10 - first, (high - low + 1) // 10**free)
        yield f"{head or ''}[{first}-{first + count - 1}][0-9]{{{free}}}"
        low += count * 10**free


def search(pattern: str) -> str | None:
    """Any text in which a schema's pattern is found. None if it has an anchor inside a group."""
    options: list[list[str]] = [[]]
    depth = 0
    for part in _PATTERN_PARTS.findall(pattern):
        depth += (part == "(") - (part == ")")
        options.append([]) if part == "|" and not depth else options[-1].append(part)
    whole = []
    for parts in options:
        before = parts.pop(0)[:0] if parts[:1] == ["^"] else "(?s:.*)"
        behind = parts.pop()[:0] if parts[-1:] == ["$"] else "(?s:.*)"
        whole.append(f"{before}(?:{regex_to_lark(''.join(parts), 'dw')}){behind}")
    terminal = f"/{'|'.join(whole)}/"
    return None if rule_error(terminal) else terminal


def text(shape: Shape, lost: dict[str, None]) -> list[str]:
    """The terminals that a string without escapes must all match."""
    most = "" if shape.most is None else shape.most
    terminals = [f"/(?s:.{{{shape.least},{most}}})/"]
    for check in shape.checks:
        if terminal := search(check["pattern"]) if "pattern" in check else None:
            terminals.append(terminal)
        else:
            lost.update(dict.fromkeys(check))
    return terminals
