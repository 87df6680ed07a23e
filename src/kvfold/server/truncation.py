"""Drops the oldest turns of a chat that is too long for the context.

Moving the cut changes the prompt from its start, so all of it is computed again. The server keeps no state between
requests, and so the cut is chosen by a rule that gives the same place for many turns in a row.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from math import inf
from typing import Any

from kvfold.chat.request import Chat
from kvfold.errors import ContextLengthError

REPLY_SHARE = 8  # this part of the context is kept for the reply, or `max_tokens` if that is less
_IMAGE_SIZE = 2000  # the characters that an image counts as, in choosing among the cuts that fit

Messages = Sequence[Mapping[str, Any]]


def truncated(chat: Chat, encode: Callable[[Chat], list[int]], context: int, max_tokens: int | None) -> Chat:
    """The chat, or its end: between half and all of what fits. If not even its last turn fits, it is that turn."""
    cuts = _cuts(chat.messages)
    lengths: dict[int, float] = {}

    def kept(cut: int) -> Chat:
        return replace(chat, messages=_from(cut, chat.messages))

    def fits(cut: int, limit: int) -> bool:
        if cut not in lengths:
            try:
                lengths[cut] = len(encode(kept(cut)))
            except ContextLengthError:
                lengths[cut] = inf
        return lengths[cut] <= limit

    room = max(1, min(context // REPLY_SHARE, context if max_tokens is None else max_tokens))
    limit = context - room
    if fits(0, limit):
        return chat
    if not fits(cuts[-1], limit):  # no cut leaves that much room, so the reply has what is left
        limit = context - 1
    first = bisect_left(cuts, True, key=lambda cut: fits(cut, limit))
    if first == 0:
        return chat
    return kept(_lasting(cuts[min(first, len(cuts) - 1) :], chat.messages))


def _cuts(messages: Messages) -> list[int]:
    """Where a chat can be kept from, in order: its start, and each turn that parts no call from its result."""
    callers: dict[str | None, int] = {}  # by a call's id; None stands for the latest
    needs = []  # for each message, the earliest one that it must be kept with
    for index, message in enumerate(messages):
        for call in message.get("tool_calls") or ():
            callers[call.get("id")] = callers[None] = index
        is_result = message["role"] == "tool"
        needs.append(callers.get(message.get("tool_call_id"), callers.get(None, index)) if is_result else index)
    earliest = [*accumulate(reversed(needs), min)][::-1]
    turns = (index for index, message in enumerate(messages) if index and message["role"] in ("user", "assistant"))
    return [0, *(index for index in turns if earliest[index] == index)]


def _from(cut: int, messages: Messages) -> Messages:
    """Instructions always stay. So does the user's message that set the task, if the cut is among its rounds."""
    task = max((index for index in range(cut + 1) if messages[index]["role"] == "user"), default=None)
    return [each for index, each in enumerate(messages) if index >= cut or index == task or each["role"] == "system"]


def _lasting(cuts: Sequence[int], messages: Messages) -> int:
    """Of the cuts that fit, the one that later turns will choose too.

    Among the offsets in the older half of the text that fits, it takes the multiple of the highest power of two. As the
    chat grows, that half slides along it, and the choice stays until it leaves that half or a rounder offset enters.
    """
    offsets = [0, *accumulate(map(_size, messages))]
    low = offsets[cuts[0]]
    high = (low + offsets[-1]) // 2
    spare_bits = ((low - 1) ^ high).bit_length() - 1
    return cuts[bisect_right(cuts, high >> spare_bits << spare_bits, key=offsets.__getitem__) - 1]


def _size(message: Mapping[str, Any]) -> int:
    """In characters. Past thoughts don't count, since most templates leave them out."""
    calls = sum(len(str(call["function"])) for call in message.get("tool_calls") or ())
    parts = [{"text": content}] if isinstance(content := message["content"], str) else content
    return len(message["role"]) + sum(len(part["text"]) if "text" in part else _IMAGE_SIZE for part in parts) + calls
