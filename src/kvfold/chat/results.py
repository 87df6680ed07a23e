"""Pairs tool results with their calls. Most templates show no ids, so a model can pair them only by their order."""

from collections import defaultdict, deque
from itertools import groupby

from kvfold.chat.request import Json

_MISSING = "(This call has given no result.)"


def in_call_order(messages: list[Json]) -> list[Json]:
    """The chat, with the results that follow each of the assistant's turns in the order of its calls."""
    ordered: list[Json] = []
    calls: list[Json] = []
    for from_assistant, group in groupby(messages, lambda message: message["role"] == "assistant"):
        run = list(group)
        if from_assistant:
            calls = [call for message in run for call in message.get("tool_calls", ())]
            ordered += run
            continue
        results = iter(_paired(calls, [message for message in run if message["role"] == "tool"]))
        for message in run:
            ordered += next(results) if message["role"] == "tool" else [message]
    return ordered


def _paired(calls: list[Json], results: list[Json]) -> list[list[Json]]:
    """Each result in its call's order, after a stand-in for any unanswered call that it would be mistaken for.

    A result finds its call by id, or else by the tool's name, or else takes the first that is left.
    """
    answers: dict[int, Json] = {}
    for of_call, of_result in (
        (lambda call: call.get("id"), lambda result: result.get("tool_call_id")),
        (lambda call: call["function"]["name"], lambda result: result.get("name")),
        (lambda call: True, lambda result: True),
    ):
        waiting: defaultdict[str, deque[int]] = defaultdict(deque)
        for index, call in enumerate(calls):
            if index not in answers and of_call(call):
                waiting[str(of_call(call))].append(index)
        unpaired = []
        for result in results:
            if found := waiting.get(str(of_result(result))):
                answers[found.popleft()] = result
            else:
                unpaired.append(result)
        results = unpaired
    paired: list[list[Json]] = [[]]
    for index, call in enumerate(calls):
        if index in answers:
            paired[-1].append(answers[index])
            paired.append([])
        else:
            paired[-1].append({"role": "tool", "content": _MISSING, "tool_call_id": call.get("id")})
    return [*paired[:-1], *([result] for result in results)]
