"""Fits a chat to a template, which may refuse or drop much of what clients send.

A chat that the template can render is left as it is. Each repair depends only on the template and on the messages so
far, so a later message never changes how earlier ones are rendered, and their pages stay cached.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, takewhile
from typing import Any

from kvfold.chat import tool_prompt
from kvfold.chat.forms import JSON
from kvfold.chat.request import Chat, Json
from kvfold.chat.results import in_call_order
from kvfold.chat.template import RESULT_TAGS, Template
from kvfold.chat.thinking import thinking_variables
from kvfold.chat.tool_schemas import shown_tool
from kvfold.errors import KvfoldError
from kvfold.models.text.template import IMAGE_NUMBER, tidy_message

_ROLES = ("system", "user", "assistant", "tool")
_BLANK = " "  # the content of a turn that only keeps roles alternating; some templates refuse an empty one


def fit(chat: Chat, template: Template) -> Chat:
    """The chat with the messages, tools and variables to give the template."""
    template.check()
    messages = [_tidy(message, template) for message in chat.messages]
    if any("tool_calls" in message or message["role"] == "tool" for message in messages):
        messages = _fit_calls(in_call_order(messages), template)
    tools = chat.tools
    if tools and not template.tools:
        messages, tools = tool_prompt.with_tools(messages, tools, template.form), ()
    return replace(
        chat,
        messages=_fit_turns(_fit_systems(messages, template), template),
        tools=[replace(tool, shown=shown_tool(tool, template)) for tool in tools],
        variables={**thinking_variables(chat.think, template), **chat.variables},
    )


def _tidy(message: Mapping[str, Any], template: Template) -> Json:
    """With its thought under one name, and with a list of calls only if it has some, which templates test for."""
    tidy = {name: value for name, value in tidy_message(message).items() if name not in ("thinking", "reasoning")}
    if (role := tidy["role"]) not in _ROLES and template.drops_role(role):
        if role != "developer":
            raise KvfoldError(f"the model's chat template leaves out messages with the role {role!r:.80}")
        tidy["role"] = "system"
    if not isinstance(content := tidy.get("content", ""), str):
        tidy["content"] = _fit_content(content, tidy["role"], template)
    if calls := tidy.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise KvfoldError(f"tool_calls must be a list, not {calls!r:.80}")
        tidy = {"content": ""} | tidy | {"tool_calls": [*map(_tidy_call, calls)]}
    return tidy


def _fit_content(content: Any, role: str, template: Template) -> Any:
    """A list of text parts, or a tool's result that is data. Some templates write nothing for either."""
    parts: Sequence[Any] = content if isinstance(content, list | tuple) else [None]
    if any(isinstance(part, Mapping) and IMAGE_NUMBER in part for part in parts):
        return content
    if all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts):
        return content if template.shows_parts(role) else "\n".join(part["text"] for part in parts)
    if role == "tool" and not template.data_results:
        return json.dumps(content, ensure_ascii=False, default=str)
    if role != "tool" and not template.shows_parts(role):
        raise KvfoldError(f"a message's content must be a string or a list of text parts, not {content!r:.80}")
    return content


def _tidy_call(call: Any) -> Json:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise KvfoldError(f"a tool call must be a dict with a function's name and arguments, not {call!r:.80}")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):  # templates write arguments as JSON themselves, so it would be encoded twice
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    own = {"id": call["id"]} if call.get("id") else {}
    return own | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _fit_calls(messages: list[Json], template: Template) -> list[Json]:
    if not template.results:
        return _as_reports(messages)
    block = template.form.blocks[0]
    for function in (call["function"] for message in messages for call in message.get("tool_calls", ())):
        if block.syntax != JSON and not isinstance(function["arguments"], dict):  # a call that was cut short
            function["arguments"] = {"invalid_json": function["arguments"]}
    if not template.calls:
        return [_as_content(message, template) for message in messages]
    if not template.any_call_ids:
        _number_calls(messages)
    if not template.text_before_calls:
        for message in messages:
            if "tool_calls" in message and message["content"]:
                message["reasoning_content"] = _joined([message.get("reasoning_content"), message["content"]])
                message["content"] = ""
    return messages if template.many_calls else list(_one_call_each(messages))


def _as_content(message: Json, template: Template) -> Json:
    """For a template that shows only content, as SmolLM3's does.

    Without its thought, and with a result that reads as the user's words, that model makes the same call again.
    """
    form = template.form
    if calls := message.pop("tool_calls", None):
        written = form.blocks[0].write([(call["function"]["name"], call["function"]["arguments"]) for call in calls])
        thought = message.get("reasoning_content") if template.drops_thoughts else None
        before = thought and f"{form.thought.open}\n{thought}\n{form.thought.close}"
        message["content"] = _joined([before, message["content"], written], "\n")
    elif message["role"] == "tool" and template.unmarked_results and isinstance(message.get("content"), str):
        message["content"] = f"{RESULT_TAGS[0]}\n{message['content']}\n{RESULT_TAGS[1]}"
    return message


def _as_reports(messages: list[Json]) -> list[Json]:
    """Calls and their results join the user's message before them, since a small model repeats a call that it sees."""
    turns: list[Json] = []
    for are_rounds, run in groupby(messages, lambda message: "tool_calls" in message or message["role"] == "tool"):
        if are_rounds:
            asked = [turns.pop()] if turns and turns[-1]["role"] == "user" else []
            turns.append(_merged([*asked, {"role": "user", "content": tool_prompt.report(run)}]))
        else:
            turns += run
    return turns


def _number_calls(messages: list[Json]) -> None:
    """Mistral's ids have nine letters and digits."""
    ids: dict[str, str] = {}
    for message in messages:
        places = [(call, "id") for call in message.get("tool_calls", ())]
        for holder, field in [(message, "tool_call_id")] if message["role"] == "tool" else places:
            holder[field] = ids.setdefault(str(holder.get(field)), f"call{len(ids):05}")


def _one_call_each(messages: list[Json]) -> Iterator[Json]:
    """Each call in a message of its own, before its result."""
    waiting: list[Json] = []
    for message in messages:
        if message["role"] == "tool" and waiting:
            ids = [turn["tool_calls"][0].get("id") for turn in waiting]
            yield waiting.pop(ids.index(id) if (id := message.get("tool_call_id")) in ids else 0)
        elif message["role"] != "tool":
            yield from waiting
            first, *rest = message.get("tool_calls") or [None]
            waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in rest]
            if rest:
                waiting.insert(0, message | {"tool_calls": [first]})
                continue
        yield message
    yield from waiting


def _fit_systems(messages: list[Json], template: Template) -> list[Json]:
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    rest = messages[len(leading) :]
    if any(message["role"] == "system" for message in rest) and not template.late_system:
        rest = _without_systems(rest)
    if len(leading) > 1 and not template.many_systems:
        leading = [_merged(leading)]
    after_result = any(message["role"] == "tool" for message in rest)
    if leading and not (template.system_with_results if after_result else template.system):
        return _without_systems([*leading, *rest])
    return [*leading, *rest]


def _without_systems(messages: list[Json]) -> list[Json]:
    """A system message joins the user's message or the result before it, or else opens the user's next."""
    kept: list[Json] = []
    opened = False
    for message in messages:
        is_system = message["role"] == "system"
        if kept and kept[-1]["role"] in ("user", "tool") and (is_system or (opened and message["role"] == "user")):
            kept[-1] = _merged([kept[-1], message])
            opened = opened and is_system
        else:
            kept.append(message | {"role": "user"} if is_system else message)
            opened = is_system
    return kept


def _fit_turns(messages: list[Json], template: Template) -> list[Json]:
    if all(message["role"] != "user" for message in messages) and template.needs_user:
        systems = list(takewhile(lambda message: message["role"] == "system", messages))
        messages = [*systems, {"role": "user", "content": _BLANK}, *messages[len(systems) :]]
    turns: list[Json] = []
    for role, group in groupby(messages, lambda message: message["role"]):
        run, before = list(group), turns[-1]["role"] if turns else "system"
        if (before, role) == ("system", "assistant") and len(turns) < 2 and not template.assistant_first:
            turns.append({"role": "user", "content": _BLANK})
        elif (before, role) == ("tool", "user") and not template.user_after_result:
            turns.append({"role": "assistant", "content": _BLANK})
        repeated = len(run) > 1 and role in ("user", "assistant")
        turns += [_merged(run)] if repeated and not template.repeats else run
    return turns


def _merged(messages: list[Json]) -> Json:
    """One message, with the role of the first."""
    merged = dict(messages[0])
    for field in ("content", "reasoning_content"):
        if parts := [message[field] for message in messages if message.get(field)]:
            merged[field] = _joined(parts)
    if calls := [call for message in messages for call in message.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    return merged


def _joined(parts: list[Any], gap: str = "\n\n") -> Any:
    """Contents, each a text or a list of blocks."""
    parts = [part for part in parts if part]
    if all(isinstance(part, str) for part in parts):
        return gap.join(parts)
    return [block for part in parts for block in (part if isinstance(part, list) else [{"type": "text", "text": part}])]
