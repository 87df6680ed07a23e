"""What a chat does with each line: ask the model, or obey a command."""

import os
import shlex
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from kvfold.chat.request import Chat
from kvfold.cli.documents import read_documents
from kvfold.cli.fit import with_shares
from kvfold.cli.options import LlmOptions
from kvfold.cli.reply import SamplingOptions, closing_line, show, start_reply, why_no_answer
from kvfold.cli.terminal import counted, note, printable
from kvfold.conversation.document import Document
from kvfold.conversation.saved import chat_at, save_chat
from kvfold.conversation.turns import Conversation, Messages, Turn
from kvfold.errors import ContextLengthError, File, KvfoldError

if TYPE_CHECKING:
    from kvfold.engine import LLM

COMMANDS = {
    "/file": "add a text file, a PDF, a folder or a glob",
    "/save": "write the chat to a file, for --resume",
    "/think": "turn thinking on or off; or /think low, medium or high",
    "/clear": "start afresh, with the same documents",
    "/help": "list the commands and keys",
    "/exit": "leave, as Ctrl-D does",
}
WITH_PATHS = ("/file", "/save")
_LEAST_ROOM = 64  # tokens that /file must leave for a question and its reply, since a document cannot be taken back


class Session:
    """`path` is where the chat was last saved. `read` asks the person for a line, if there is one to ask."""

    def __init__(
        self,
        llm: "LLM",
        options: LlmOptions,
        sampling: SamplingOptions,
        conversation: Conversation,
        *,
        think: bool | str | None,
        thinking_budget: int | None,
        path: Path | None,
        read: Callable[[str], str | None] | None,
    ) -> None:
        if llm.tokenizer is None:
            raise KvfoldError(f"{options.model} has no tokenizer, so it cannot read text")
        self.conversation = conversation
        self._llm, self._tokenizer, self._context = llm, llm.tokenizer, llm.engine.usable_context
        self._options, self._sampling, self._path = options, sampling, path
        self._think, self._thinking_budget, self._read = think, thinking_budget, read
        self._check_room(conversation, 1, "a message")  # which also finds a bad template before anything is typed

    def greet(self) -> None:
        """Say what is running, and where a resumed chat had got to."""
        note(f"[{self._options.model} | context: {self._context:,} tokens | /help for commands]")
        if turns := self.conversation.turns:
            note(f"[resumed {counted(len(turns), 'turn')} and {counted(len(self.conversation.documents), 'document')}]")
            if sys.stdout.isatty():
                from kvfold.cli.markdown import MarkdownStream

                print(printable("> " + turns[-1].asked.replace("\n", "\n  ")))
                drawn = MarkdownStream()
                drawn.write(turns[-1].reply)
                drawn.finish()

    def take(self, line: str) -> None:
        command, _, rest = line.partition(" ")
        if line == "/clear":
            self.conversation.clear()
            self._path = None  # a bare /save must not write over the chat that was cleared
            if sys.stdin.isatty():
                note("[cleared]")
        elif command == "/file" and "\n" not in line:
            self._add(_path_in(rest))
        elif command == "/save" and "\n" not in line:
            self._save(_path_in(rest))
        elif command == "/think" and "\n" not in line:
            self._set_thinking(rest.strip().lower())
        else:
            self._ask(line)

    def _ask(self, text: str) -> None:
        conversation = self.conversation
        if gone := conversation.make_room(text, self._count, self._context, self._sampling.max_tokens):
            left = len(conversation.turns) - conversation.dropped
            kept = counted(left, "turn") + " and the documents" * bool(conversation.documents)
            note(f"[context full: dropped the oldest {counted(gone, 'turn')}, kept {kept}]")
        with with_shares(_documents(conversation), self._tokenizer):
            stream = start_reply(self._llm, self._chat(conversation.messages(text)), self._sampling)
        shown: list[str] = []
        reply = None
        try:
            reply = show(stream, shown)
        finally:
            if reply is not None or any(shown):  # a reply that was stopped keeps what it had said
                conversation.turns.append(Turn(text, "".join(shown)))
        note(closing_line(reply, self._llm))
        if reason := why_no_answer(reply, self._llm, self._sampling):
            note(f"[{reason}]")

    def _set_thinking(self, word: str) -> None:
        from kvfold.chat.thinking import EFFORTS

        thinks = self._llm.engine.chats.thinks
        choices: dict[str, bool | str] = {"": not thinks(self._think), "on": True, "off": False}
        if (think := (choices | {effort: effort for effort in EFFORTS}).get(word)) is None:
            raise KvfoldError(f"/think takes on, off or an effort ({', '.join(EFFORTS[1:])}), not {word!r:.40}")
        if not thinks(True):
            note(f"[{self._options.model} is not a thinking model]")
            return
        self._think = think
        note(f"[thinking is {'on' if thinks(think) else 'off'}{f', with {think} effort' * (think in EFFORTS[1:])}]")

    def _add(self, source: str) -> None:
        if source in ("", "-"):
            raise KvfoldError("/file takes a file, a folder or a glob, as in /file report.pdf")
        added = self.conversation.missing(replace(each, named=True) for each in read_documents([source]))
        if not added:
            note(f"[{source} is in the chat already]")
            return
        trial = replace(self.conversation, documents=[*self.conversation.documents])
        trial.attach(added)
        tokens = self._check_room(trial, _LEAST_ROOM, source)
        self.conversation.attach(added)
        what = added[0].name if len(added) == 1 else counted(len(added), "file")
        note(f"[added {what}: the documents now take {tokens / self._context:.0%} of the context]")

    def _save(self, name: str) -> None:
        path = Path(os.path.expanduser(name)) if name else self._path
        path = path or Path(f"chat-{datetime.now():%Y%m%d-%H%M%S}.json")
        earlier, now = chat_at(path), self.conversation
        is_own = earlier is None or (now.continues(earlier) and (earlier.system == now.system or path == self._path))
        if not is_own and not self._may_replace(path):
            note("[not saved]")
            return
        options = asdict(self._options) | {"thinking_budget": self._thinking_budget}
        options["effort" if isinstance(self._think, str) else "think"] = self._think
        options["no_kv_dir"] = self._options.no_kv_dir or None
        options["kv_dir"] = self._options.kv_dir and os.path.abspath(self._options.kv_dir)
        if os.path.exists(model := os.path.expanduser(self._options.model)):  # it may be resumed from another folder
            options["model"] = os.path.abspath(model)
        save_chat(path, self.conversation, options)
        self._path = path
        note(f"[saved; to go on later: kvfold chat --resume {shlex.quote(str(path))}]")

    def _may_replace(self, path: Path) -> bool:
        if self._read is None:
            raise KvfoldError(File(path), " holds a different chat: remove it first, or choose another name")
        note(f"{path} holds a different chat. Replace it? [y/N]")
        return (self._read("") or "").strip().lower() in ("y", "yes")

    def _check_room(self, conversation: Conversation, room: int, subject: str) -> int:
        """The tokens of what is never dropped, which must leave this much `room`."""
        with with_shares(_documents(conversation), self._tokenizer):
            tokens = self._count(conversation.messages("?", len(conversation.turns)))
            if tokens + room > self._context:
                raise ContextLengthError(f"there is no room for {subject} in a context of {self._context:,} tokens")
        return tokens

    def _chat(self, messages: Messages) -> Chat:
        began = self.conversation.began
        return Chat(messages=messages, think=self._think, thinking_budget=self._thinking_budget, now=began)

    def _count(self, messages: Messages) -> int:
        try:
            return len(self._llm.engine.chats.encode(self._chat(messages)))
        except ContextLengthError:  # far too long to be worth counting
            return self._context + 1


def _documents(conversation: Conversation) -> list[Document]:
    return [document for _, document in conversation.documents]


def _path_in(text: str) -> str:
    """A path as it was typed, or with the quotes or backslashes that a terminal gives a file dropped on it."""
    text = text.strip()
    with suppress(ValueError):
        if not os.path.exists(os.path.expanduser(text)) and len(words := shlex.split(text)) == 1:
            return words[0]
    return text
