"""One small adapter for each engine in the race. Each decodes greedily and ignores EOS."""

from typing import Protocol

Prompts = list[list[int]]
TILE = 64


class Engine(Protocol):
    version: str

    def prefill(self, prompts: Prompts, room: int) -> float:
        """Start afresh, with room for that many more tokens. Returns the seconds until every first token."""

    def tile(self, prompt: list[int], room: int) -> None:
        """In place of `prefill`, fill the cache with copies of the first `TILE` tokens' keys and values.

        Decode then does the same work, and a fill of minutes takes a second. Only some engines can do this.
        """

    def decode(self, steps: int) -> float:
        """Go on from where the sequences stand. Returns the seconds that the steps took."""
