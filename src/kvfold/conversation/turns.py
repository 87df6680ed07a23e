"""A chat's turns and documents, and the part of them that the model is shown."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cache
from typing import Any

from kvfold.conversation.document import Document, opening, question

Messages = list[dict[str, Any]]
_REPLY_TOKENS = 2048  # the room that is kept for a reply with no --max-tokens


@dataclass(frozen=True)
class Turn:
    asked: str
    reply: str


@dataclass
class Conversation:
    system: str | None = None
    turns: list[Turn] = field(default_factory=list)
    documents: list[tuple[int, Document]] = field(default_factory=list)  # each with the turn that it came before
    dropped: int = 0  # how many of the oldest turns the model is no longer shown
    # A template may print the date. If that changed as the chat went on, all of its pages would be computed again.
    began: datetime = field(default_factory=datetime.now)

    def continues(self, earlier: "Conversation") -> bool:
        """Whether this holds every turn and document of another."""
        has_turns = self.turns[: len(earlier.turns)] == earlier.turns
        return has_turns and not self.missing(document for _, document in earlier.documents)

    def missing(self, documents: Iterable[Document]) -> list[Document]:
        """Those that the chat does not hold yet. A file that has changed since is a new document."""
        held = {replace(document, named=True) for _, document in self.documents}
        return [document for document in documents if replace(document, named=True) not in held]

    def attach(self, documents: Iterable[Document]) -> None:
        """They open the next message, so the turns so far keep their pages."""
        self.documents += [(len(self.turns), document) for document in documents]

    def clear(self) -> None:
        self.turns, self.dropped, self.began = [], 0, datetime.now()
        self.documents = [(0, document) for _, document in self.documents]

    def messages(self, asked: str, first: int | None = None) -> Messages:
        """What the model is shown, from turn `first` on. The documents of earlier turns open that one."""
        first = self.dropped if first is None else first
        messages: Messages = opening(self.system)
        for index, turn in enumerate([*self.turns[first:], Turn(asked, "")], first):
            documents = (document for before, document in self.documents if max(before, first) == index)
            messages += [question(documents, turn.asked), {"role": "assistant", "content": turn.reply}]
        return messages[:-1]

    def make_room(self, asked: str, count: Callable[[Messages], int], context: int, max_tokens: int | None) -> int:
        """Drop turns if `asked` and its reply would not fit, and return how many. `count` gives a prompt's tokens.

        All that follows a dropped turn must be computed again. So half go at once, and then none for a long while.
        """
        tokens = cache(lambda first: count(self.messages(asked, first)))
        wanted, end = max_tokens or _REPLY_TOKENS, len(self.turns)
        if self.dropped == end or tokens(self.dropped) + wanted <= context:
            return 0
        fixed = tokens(end)
        full = context - max(1, min(wanted, (context - fixed) // 4))
        if fixed > full or tokens(self.dropped) <= full:  # a message that can never fit must not cost the history
            return 0
        first = bisect_left(range(end), True, self.dropped, key=lambda first: tokens(first) <= (fixed + full) // 2)
        if first == end and tokens(end - 1) <= full:  # the next message is most likely about the last
            first -= 1
        gone, self.dropped = first - self.dropped, first
        return gone
