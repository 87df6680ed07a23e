"""Which replica should take a request: the one that has seen most of its prompt, unless it is overloaded."""

from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterator, Mapping
from itertools import accumulate
from typing import Generic, TypeVar

from kvfold.chat.request import Chat
from kvfold.server.service import Infill, Job, Prompt

BLOCK_CHARACTERS = 256  # about a page of tokens, so the front needs no tokenizer
BLOCK_TOKENS = 64
MARKS_KEPT = 65_536  # for each replica: about four million tokens
SPARE_REQUESTS = 4  # a replica is overloaded with this many more requests than twice the idlest one's

Replica = TypeVar("Replica", bound=Hashable)


def prefix_marks(job: Job) -> list[int]:
    """Chained hashes of the prompt's blocks. Two requests share as many leading marks as they do blocks."""
    if job.encoding is not None:
        return []
    salted = hash((job.model, job.options["cache_salt"]))
    return list(accumulate(_blocks(job.prompts[0]), lambda mark, block: hash((mark, block)), initial=salted))[1:]


def _blocks(prompt: Prompt) -> Iterator[Hashable]:
    prompt = prompt.prefix if isinstance(prompt, Infill) else prompt
    if not isinstance(prompt, Chat):
        size = BLOCK_CHARACTERS if isinstance(prompt, str) else BLOCK_TOKENS
        yield from (tuple(prompt[end - size : end]) for end in range(size, len(prompt) + 1, size))
        return
    yield from (str(tool.shown) for tool in prompt.tools)
    for message in prompt.messages:
        # A message's last block counts however short it is: the replica also holds the reply that it wrote after it.
        text = f"{message['role']}:{message['content']}{message.get('tool_calls') or ''}"
        yield from (text[start : start + BLOCK_CHARACTERS] for start in range(0, len(text), BLOCK_CHARACTERS))


class Affinity(Generic[Replica]):
    """Remembers what was sent where. A stale memory costs a recomputation, never a wrong answer."""

    def __init__(self) -> None:
        self._seen: dict[Replica, OrderedDict[int, None]] = {}  # least recently used first

    def rank(self, marks: list[int], loads: Mapping[Replica, int]) -> list[Replica]:
        """The replicas, best first. `loads` counts each one's requests in flight."""
        overload = 2 * min(loads.values(), default=0) + SPARE_REQUESTS

        def cost(replica: Replica) -> tuple[bool, int, int, int]:
            seen = self._seen.get(replica, ())
            shared = next((count for count, mark in enumerate(marks) if mark not in seen), len(marks))
            return loads[replica] >= overload, -shared, loads[replica], len(seen)

        return sorted(loads, key=cost)

    def record(self, marks: list[int], replica: Replica) -> None:
        seen = self._seen.setdefault(replica, OrderedDict())
        for mark in reversed(marks):  # so that a prompt is forgotten from its end
            seen[mark] = None
            seen.move_to_end(mark)
        while len(seen) > MARKS_KEPT:
            seen.popitem(last=False)

    def keep_only(self, replicas: Collection[Replica]) -> None:
        self._seen = {replica: seen for replica, seen in self._seen.items() if replica in replicas}
