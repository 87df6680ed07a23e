"""Reading text that is still arriving.

A reader is a generator, which yields whenever it needs more text. It decides nothing that more text could change, so
what it makes of a text does not depend on where that was cut.
"""

from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

import regex

from kvfold.chat.forms import ID, ID_PATTERN, KEY, NAME

_Result = TypeVar("_Result")
Reader = Generator[None, None, _Result]
Pattern = regex.Pattern[str]
Match = regex.Match[str]

SPACE = r"\s{0,64}+"
_WORDS = regex.compile(r'"[^"]*"|\$[a-z]+|[{}\[\],:]|[^\s"${}\[\],:]+|\S')


class Cursor:
    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self._start = self._at = 0  # where `_text` starts in the whole, and the cursor in `_text`

    @property
    def offset(self) -> int:
        """How many characters have been read."""
        return self._start + self._at

    @property
    def unread(self) -> str:
        return self._text[self._at :]

    def add(self, text: str, *, last: bool) -> None:
        self._start, self._text, self._at, self.ended = self.offset, self._text[self._at :] + text, 0, last

    def more(self) -> Reader[bool]:
        """Whether any text is left."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._at < len(self._text)

    def peek(self, pattern: Pattern, *, fixed: bool = False) -> Reader[Match | None]:
        """A match at the cursor. The pattern must not end in a part that is optional.

        `fixed`: it ends in fixed text, so there is no need to wait for the character after it.
        """
        while True:
            match = pattern.match(self._text, self._at, partial=not self.ended)
            if match is None or self.ended or match.end() < len(self._text) or (fixed and not match.partial):
                return match
            yield

    def take(self, pattern: Pattern, *, fixed: bool = False) -> Reader[Match | None]:
        if match := (yield from self.peek(pattern, fixed=fixed)):
            self.skip(match)
        return match

    def skip(self, match: Match, group: int | str = 0) -> None:
        """Move past what `peek` has just found, or past one group of it."""
        self._at = match.end(group)

    def cut_short(self, pattern: Pattern) -> bool:
        """Whether the text ended in the middle of a match, which is then skipped."""
        if match := pattern.match(self._text, self._at, partial=True):
            self.skip(match)
        return match is not None

    def run(self, starts: Pattern) -> str:
        """At least one character, and from there as many as have come before the next match of `starts`."""
        found = starts.search(self._text, self._at + 1)
        start, self._at = self._at, found.start() if found else len(self._text)
        return self._text[start : self._at]

    def until(self, end: str, emit: Callable[[str], None]) -> Reader[bool]:
        """Emits the text before `end`, and says whether that came."""
        starts, whole = exact(end[0]), exact(end)
        while (yield from self.more()):
            if (yield from self.take(whole, fixed=True)):
                return True
            emit(self.run(starts))
        return False


@lru_cache(maxsize=1024)
def exact(text: str) -> Pattern:
    return regex.compile(regex.escape(text))


@lru_cache(maxsize=1024)
def loose(spelling: str) -> Pattern:
    """A form's text, with any white space before each of its words. Its name or key is the match's first group."""
    words = _WORDS.findall(spelling)
    return regex.compile("".join(SPACE + _word(word, spelling) for word in words))


def _word(word: str, spelling: str) -> str:
    if word == KEY:
        return rf"([^{regex.escape(spelling.partition(KEY)[2][0])}]{{1,1024}}+)"
    if word == NAME:
        return r"([\w.:/-]{1,256}+)"
    return regex.escape(word).replace(regex.escape(NAME), r'([^"]{1,256}+)').replace(regex.escape(ID), ID_PATTERN)
