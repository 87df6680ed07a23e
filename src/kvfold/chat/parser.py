"""Splits a reply, as it is made, into thoughts, content and tool calls.

Some slips are read as the model meant them. A JSON call of an offered tool counts in another tag, in a code fence or at
the start of a line. A thought that is never closed, and ends with a whole call that fits its schema, gives that call.
A closing tag that closes nothing is dropped. Qwen3.5 may misplace or omit its last `</parameter>`, and gpt-oss may
leave `functions.` out of a name or add `<|constrain|>json` to its answer's header.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import regex

from kvfold.chat import forms
from kvfold.chat.cursor import SPACE, Cursor, Match, Pattern, Reader, exact, loose
from kvfold.chat.events import Piece, PieceKind, called_functions
from kvfold.chat.expansion import arguments_of
from kvfold.chat.forms import ARGUMENTS, Block, Form
from kvfold.chat.request import Tool
from kvfold.chat.values import BrokenCallError, ValueReader

_STRAY_NAME = r'([^"]{1,256}+)' + forms.STRAY_AFTER_NAME
_STRAY_IN_TAG = regex.compile(forms.STRAY_IN_TAG + _STRAY_NAME)
_STRAY_FIRST = regex.compile(forms.STRAY_ON_LINE + _STRAY_NAME)
_STRAY_ON_LINE = regex.compile(r"\n" + _STRAY_FIRST.pattern)
_STRAY_CLOSINGS = [regex.compile(SPACE + pattern) for pattern in (r"\]", r"</[^<>\s]{1,32}>", r"```(?![a-z])")]


class _ContentParser:
    """Reads content and calls. `in_json`: the answer is JSON, inside which a tag is just text."""

    def __init__(self, form: Form, tools: Sequence[Tool], *, in_json: bool = False) -> None:
        self._form, self._in_json = form, in_json
        self._tools = {tool.name: tool for tool in tools}
        blocks = [block for block in form.blocks if block.open and tools]
        self._openings = list(dict.fromkeys(block.open.strip() for block in blocks if not block.first))
        self._first_openings = list(dict.fromkeys(block.open.strip() for block in blocks if block.first))
        markup = [text for text in (form.answer, *form.markup, *(form.closing_tags if tools else ())) if text]
        self._markup = [*map(exact, markup), *([regex.compile(form.header)] if form.header else [])]
        self._strays = bool(tools) and not (in_json and form.blocks[0].open)
        firsts = {text[0] for text in (*self._openings, *markup)} | set("<\n" if self._strays else "")
        self._starts = regex.compile("|".join(map(regex.escape, sorted(firsts))) or "(?!)")
        self._cursor = Cursor()
        self._pieces: list[Piece] = []
        self._space: list[str] = []  # white space that is dropped if a tag comes next
        self._trim = False  # white space after a tag is dropped too
        self._reader = self._reply()

    @property
    def settled(self) -> int:
        """How much of the text can give no more content."""
        return self._cursor.offset - sum(map(len, self._space))

    def feed(self, text: str, *, last: bool = False) -> list[Piece]:
        self._cursor.add(text, last=last)
        next(self._reader, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _reply(self) -> Reader[None]:
        while (yield from self._cursor.more()):
            if not (yield from self._thought()) and not (yield from self._content()):
                self._emit("content", "".join(self._space))
            self._after_tag()

    def _thought(self) -> Reader[bool]:
        """Reads any thought that starts here."""
        yield from ()
        return False

    def _content(self) -> Reader[bool]:
        """Text up to the end of the next calls. False if there are none."""
        cursor, first = self._cursor, True
        for opening in self._first_openings:
            if (yield from cursor.take(loose(opening))):
                yield from self._block(opening)
                return True
        while (yield from cursor.more()):
            if first or not self._in_json:
                if (yield from self._calls(first)):
                    return True
                if (yield from self._first_of(self._markup)):
                    first = self._trim = True
                    continue
            text = cursor.run(self._starts)
            first = first and text.isspace()
            self._emit_text("content", text)
        return False

    def _calls(self, first: bool) -> Reader[bool]:
        """Reads any calls that start here."""
        cursor = self._cursor
        for opening in self._openings:
            if (yield from cursor.take(exact(opening))):
                yield from self._block(opening)
                return True
        for pattern in (_STRAY_IN_TAG, _STRAY_FIRST if first else _STRAY_ON_LINE) if self._strays else ():
            if (found := (yield from cursor.peek(pattern))) and found[1] in self._tools:
                cursor.skip(found)
                yield from self._call(forms.JSON, found[1], ["}"])
                while (yield from self._first_of(_STRAY_CLOSINGS)):
                    pass
                return True
        return False

    def _block(self, opening: str) -> Reader[None]:
        """The calls after an opening tag, which several kinds of block may share."""
        blocks = [block for block in self._form.blocks if block.open.strip() == opening]
        for block in blocks:
            if (yield from self._spelled_call(block, block.lead)):
                while block.comma is not None and (yield from self._spelled_call(block, block.comma)):
                    pass
                closing = loose(block.close)
                _ = (yield from self._cursor.take(closing)) or self._cursor.cut_short(closing)
                return
        heads = (loose(block.lead + spelling.partition(ARGUMENTS)[0]) for block in blocks for spelling in block.call)
        any(map(self._cursor.cut_short, heads))

    def _spelled_call(self, block: Block, before: str) -> Reader[bool]:
        for spelling in block.call:
            head, takes_arguments, _ = spelling.partition(ARGUMENTS)
            if found := (yield from self._cursor.take(loose(before + head))):
                tails = [other.partition(ARGUMENTS)[2] for other in block.call if other.startswith(head)]
                name = found[1] if found.groups() else None
                yield from self._call(block.syntax if takes_arguments else None, name, tails)
                return True
        return False

    def _call(self, syntax: forms.Syntax | None, name: str | None, tails: list[str]) -> Reader[None]:
        """Arguments and what follows them. They are streamed, unless the name is yet to come."""
        held: list[str] = []
        emit = held.append if name is None else partial(self._emit, "arguments")
        tool = self._tools.get(name or "")
        self._emit("call", name or "")
        try:
            if syntax is None:
                emit("{}")
            else:
                yield from ValueReader(self._cursor, emit).arguments(syntax, tool)
        except BrokenCallError:
            return
        if not (found := (yield from self._first_of(map(loose, tails)))):
            any(self._cursor.cut_short(loose(tail)) for tail in tails)
        if name is None and found:
            self._emit("call", found[1])
            self._emit("arguments", "".join(held))
        if name or found:
            self._pieces.append(Piece("called", "", self._cursor.offset))

    def _first_of(self, patterns: Iterable[Pattern]) -> Reader[Match | None]:
        for pattern in patterns:
            if found := (yield from self._cursor.take(pattern)):
                return found
        return None

    def _after_tag(self) -> None:
        self._space.clear()
        self._trim = True

    def _emit_text(self, kind: PieceKind, text: str, behind: int = 0) -> None:
        text = text.lstrip() if self._trim else text
        self._trim = self._trim and not text
        if kept := text.rstrip() if kind == "reasoning" or self._tools else text:
            self._emit(kind, "".join(self._space) + kept, behind + len(text) - len(kept))
            self._space.clear()
        self._space.append(text[len(kept) :])

    def _emit(self, kind: PieceKind, text: str, behind: int = 0) -> None:
        if text:
            self._pieces.append(Piece(kind, text, self._cursor.offset - behind))


class ReplyParser(_ContentParser):
    """`thinking`: the prompt has opened a thought. `parallel`: a reply may hold several calls.

    A thought that is never closed may end in calls. So what could be such an ending is held back until more text, or
    the closing tag, shows that the calls were only mentioned.
    """

    def __init__(
        self, form: Form, tools: Sequence[Tool], *, thinking: bool = False, in_json: bool = False, parallel: bool = True
    ) -> None:
        super().__init__(form, tools, in_json=in_json)
        self._thinking, self._parallel = thinking, parallel and form.parallel
        self._any_opening = regex.compile("|".join(map(regex.escape, self._openings)) or "(?!)")
        self._new_trial = partial(_ContentParser, form, tools)
        self._held = ""
        self._trial: _ContentParser | None = None  # reads what is held, once that starts with a call's opening

    @property
    def thinking(self) -> bool:
        """Whether the text so far ends inside a thought."""
        return self._thinking

    @property
    def called_in_thought(self) -> bool:
        """Whether the open thought ends in a whole, valid call, so that ending the reply now gives that call."""
        return self._thinking and not self._cursor.unread and bool(self._held_calls())

    def _thought(self) -> Reader[bool]:
        cursor, thought = self._cursor, self._form.thought
        for opening in dict.fromkeys((thought.open, thought.gap + thought.open)):
            self._thinking = self._thinking or bool((yield from cursor.take(loose(opening), fixed=True)))
        if not self._thinking:
            # Before its answer, a model may close a thought that it never opened, or has already closed.
            return not thought.gap and bool((yield from cursor.take(loose(thought.close), fixed=True)))
        self._after_tag()
        closed = yield from cursor.until(thought.close, self._think)
        if not closed and (calls := self._held_calls()):
            self._pieces += (replace(piece, end=cursor.offset) for piece in calls)
        else:
            self._emit_text("reasoning", self._held, len(thought.close) if closed else 0)
            self._emit("reasoning", "" if closed else "".join(self._space))
        self._thinking, self._held, self._trial = not closed, "", None
        return True

    def _think(self, text: str) -> None:
        self._held += text
        while True:
            if self._trial is None:
                found = self._any_opening.search(self._held, partial=True)
                self._release(found.start() if found else len(self._held))
                if found is None or found.partial:
                    return
                self._trial, text = self._new_trial(), self._held
            prose = next((piece for piece in self._trial.feed(text) if piece.kind == "content"), None)
            if prose is None:
                return
            self._trial = None
            self._release(max(1, prose.end - len(prose.text.lstrip())))

    def _release(self, count: int) -> None:
        text, self._held = self._held[:count], self._held[count:]
        self._emit_text("reasoning", text, len(self._held))

    def _held_calls(self) -> list[Piece]:
        """No grammar applies inside a thought, so these are checked against their schemas here."""
        pieces = self._new_trial().feed(self._held, last=True) if self._trial else []
        calls = called_functions(pieces)
        whole = len(calls) == sum(piece.kind in ("call", "content") for piece in pieces)
        tools = [(self._tools.get(call["name"]), call["arguments"]) for call in calls]
        valid = (tool and arguments_of(tool).admits(arguments) for tool, arguments in tools)
        return pieces if whole and (self._parallel or len(calls) == 1) and all(valid) else []
