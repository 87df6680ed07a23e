"""Markdown, drawn on a terminal as it arrives.

A finished block is printed once, and only the last is redrawn. A long one is printed in pieces, so the work for each
token does not grow with the reply.
"""

import time
from collections import Counter
from dataclasses import dataclass
from typing import ClassVar

from markdown_it.token import Token
from rich.console import Console, ConsoleOptions, Group, RenderResult
from rich.live import Live
from rich.markdown import CodeBlock, ListElement, ListItem, Markdown, MarkdownElement, TableElement
from rich.segment import Segment
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from kvfold.cli.terminal import printable
from kvfold.conversation.markup import content, parse

_LONG_LINES, _LONG_CHARACTERS = 40, 4000
_FRAME_SECONDS = 0.04
_WAIT_PER_DRAW = 15  # the model waits while a frame is drawn, so frames take at most this fraction of the time


class _Code(CodeBlock):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """With no margin, so that it can be copied, and in the terminal's own colours."""
        yield Syntax(str(self.text).rstrip(), self.lexer_name, theme="ansi_dark", word_wrap=True)


class _Table(TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            assert isinstance(table, Table)
            for column in table.columns:
                column.overflow = "fold"  # a long word would be cut short
            yield table


class _Item(ListItem):
    marker: str

    @classmethod
    def create(cls, markdown: Markdown, token: Token) -> "_Item":
        item = cls()
        item.marker = token.info + token.markup
        return item


class _List(ListElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """Each item has the marker that it was written with, which may be a year or a minus sign."""
        items = [item for item in self.items if isinstance(item, _Item)]
        width = 2 + max((len(item.marker) for item in items), default=0)
        style = console.get_style("markdown.item.number", default="none")
        for item in items:
            lines = console.render_lines(item.elements, options.update(width=options.max_width - width))
            for index, line in enumerate(lines or [[]]):
                yield Segment(("" if index else f"{item.marker} ").rjust(width), style)
                yield from line
                yield Segment.line()


class _Markdown(Markdown):
    elements: ClassVar[dict[str, type[MarkdownElement]]] = {
        **Markdown.elements,
        "fence": _Code,
        "code_block": _Code,
        "table_open": _Table,
        "bullet_list_open": _List,
        "ordered_list_open": _List,
        "list_item_open": _Item,
    }

    def __init__(self, source: str) -> None:
        super().__init__("", hyperlinks=False)  # so a link shows where it leads
        self.parsed = parse(source)
        for token in (child for block in self.parsed for child in block.children or ()):
            if token.type == "softbreak":  # a model that breaks a line means it, as in a poem
                token.type = "hardbreak"


@dataclass(frozen=True)
class _Cut:
    done: str
    rest: str
    gap: bool  # whether an empty line goes between them


class MarkdownStream:
    """`write` text to it, and then `finish`."""

    def __init__(self, console: Console | None = None) -> None:
        self._console = console or Console(markup=False, emoji=False, highlight=False)
        self._live: Live | None = None
        self._source, self._gap, self._next_frame = "", False, 0.0

    @property
    def can_draw(self) -> bool:
        return self._console.is_terminal and not self._console.is_dumb_terminal

    @property
    def started(self) -> bool:
        return self._live is not None

    def write(self, text: str) -> None:
        self._source += printable(text)
        if not text or (start := time.monotonic()) < self._next_frame:
            return
        if self._live is None:
            self._live = Live(Group(), console=self._console, auto_refresh=False, redirect_stdout=False)
            self._live.start()
        with self._console:  # one write for the frame, which does not flicker
            while (cut := _cut(self._source)) is not None:
                lines = self._lines(cut.done)
                self._source, self._gap = cut.rest, cut.gap
                self._live.update(Group(), refresh=True)
                self._console.print(Group(*lines))
            # What has scrolled off the screen could not be redrawn.
            self._live.update(Group(*self._lines(self._source)[1 - max(2, self._console.height) :]), refresh=True)
        self._next_frame = start + max(_FRAME_SECONDS, _WAIT_PER_DRAW * (time.monotonic() - start))

    def finish(self) -> None:
        """Leave all the text on the screen, and the cursor on a new line."""
        if (live := self._live) is not None:
            try:
                live.update(Group(*self._lines(self._source)))
            finally:
                self._live, self._source, self._gap, self._next_frame = None, "", False, 0.0
                live.stop()

    def _lines(self, source: str) -> list[Text]:
        markdown = _Markdown(source)
        lines = self._draw(markdown)
        # Some text has no place in a drawing: a link's title, lists nested too deep, a table of too many columns.
        if Counter(content(source, markdown.parsed)) - Counter("".join(line.plain for line in lines)):
            lines = self._draw(Text(source))
        filled = [index for index, line in enumerate(lines) if line]
        return [Text()] * self._gap + lines[filled[0] : filled[-1] + 1] if filled else []

    def _draw(self, text: Markdown | Text) -> list[Text]:
        lines = []
        for segments in self._console.render_lines(text, pad=False):
            # A link's address has its own ways to spell a control character, such as `&#12;`.
            line = Text.assemble(*((printable(each.text), each.style or "") for each in segments), no_wrap=True)
            line.rstrip()
            lines.append(line)
        return lines


def _cut(source: str) -> _Cut | None:
    """Where the text can be divided, so that nothing still to come changes how the first part is drawn."""
    lines = source.split("\n")
    tokens = parse("\n".join(lines[:-1]) + "\n")  # half a line may yet turn out to be anything
    spans = [(token, token.map[0], token.map[1]) for token in tokens if token.map]

    def before(line: int, *, gap: bool, repeat: slice = slice(0)) -> _Cut:
        return _Cut("\n".join(lines[:line]), "\n".join([*lines[repeat], *lines[line:]]), gap)

    if len(blocks := [start for token, start, _ in spans if token.level == 0]) > 1:
        return before(blocks[-1], gap=True)
    if len(lines) <= _LONG_LINES and len(source) <= _LONG_CHARACTERS:
        return None
    if len(items := [start for token, start, _ in spans if token.type == "list_item_open" and token.level == 1]) > 1:
        return before(items[-1], gap=False)
    last = max((index for index, line in enumerate(lines[:-1]) if line.strip()), default=0)
    for token, start, end in spans:
        if start <= last < end and token.type in ("fence", "table_open"):
            head = slice(start, start + (1 if token.type == "fence" else 2))  # the next piece must open it again
            return before(last, gap=not lines[last - 1].strip(), repeat=head) if last > head.stop else None
    if last:
        return before(last, gap=not lines[last - 1].strip())
    if len(lines[-1]) > _LONG_CHARACTERS:  # one endless line
        at = source.rfind(" ", -_LONG_CHARACTERS // 2, -1) + 1 or len(source) - 1
        return _Cut(source[:at], source[at:], gap=False)
    return None
