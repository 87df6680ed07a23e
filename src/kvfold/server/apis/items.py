"""A response that lists the reply's items, and streams each as it is opened, filled and closed."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator

from kvfold.chat.events import Added, Closed, Finished, Item, Opened, closed_items
from kvfold.chat.request import Json
from kvfold.server.apis.base import StreamableAnswer, event
from kvfold.server.service import Accepted, Delta


class ItemsAnswer(StreamableAnswer):
    def __init__(self, accepted: Accepted) -> None:
        super().__init__(accepted)
        self._model = accepted.model
        self._items: list[Item] = []  # those that are closed
        self._finished: Finished | None = None
        self._thinking = False
        self.reasoning_tokens = 0

    def count(self, delta: Delta) -> None:
        super().count(delta)
        # A token that adds nothing, as part of a tag or a character does, goes with the one before.
        if first := next((each for each in delta.events if isinstance(each, Opened | Added)), None):
            self._thinking = first.item.kind == "reasoning"
        self.reasoning_tokens += delta.new_tokens * self._thinking

    def keep(self, delta: Delta) -> None:
        self._items += closed_items(delta.events)
        self._finished = delta.finished

    def chunks(self, delta: Delta) -> bytes:
        self.keep(delta)
        sent: list[Json] = []
        for each in delta.events:
            match each:
                case Opened(item):
                    sent += self._opened(item)
                case Added(item, text):
                    sent += self._added(item, text)
                case Closed(item):
                    sent += self._closed(item)
        return self._send(sent)

    def _send(self, events: Iterable[Json]) -> bytes:
        return b"".join(event(each, named=True) for each in events)

    @abstractmethod
    def _opened(self, item: Item) -> Iterator[Json]: ...

    @abstractmethod
    def _added(self, item: Item, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _closed(self, item: Item) -> Iterator[Json]: ...
