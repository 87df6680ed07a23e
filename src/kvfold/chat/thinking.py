"""Asks a template for thinking, for none or for a certain effort, in the words that it knows."""

from kvfold.chat.request import Chat, Json
from kvfold.chat.template import Template

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_USUAL_EFFORTS = ("low", "medium", "high")
_SWITCHES = ("enable_thinking", "thinking")


def thinking_variables(think: bool | str | None, template: Template) -> Json:
    if think is None:
        return {}
    switches = dict.fromkeys(_SWITCHES, think not in (False, "none"))
    if think is True or (think is False and _has_switch(template)):
        return switches
    effort = _nearest_effort(think or "none", switches, template)
    return switches if effort is None else switches | {"reasoning_effort": effort}


def asks_to_think(think: bool | str | None, template: Template) -> bool:
    if think is None and _has_switch(template):
        return template.with_variables() != template.with_variables(**dict.fromkeys(_SWITCHES, False))
    return (template.thinks or _has_switch(template)) and think not in (False, "none")


def thought_limit(chat: Chat, template: Template) -> int | None:
    """The most tokens of thought. Where a template cannot turn thinking off, a thought is closed as it opens."""
    overridden = any(name in chat.variables for name in (*_SWITCHES, "reasoning_effort"))
    if chat.think in (False, "none") and not overridden and not _has_switch(template):
        return 0
    return chat.thinking_budget


def _has_switch(template: Template) -> bool:
    on, off = (template.with_variables(**dict.fromkeys(_SWITCHES, value)) for value in (True, False))
    return on != off


def _nearest_effort(effort: str, switches: Json, template: Template) -> str | None:
    """Between two that are as near, it is the greater."""

    def text(effort: str) -> str:
        return template.with_variables(**switches, reasoning_effort=effort)

    if effort not in EFFORTS:
        return effort if text(effort) else None
    # A template that prints whatever it is given, as gpt-oss's does, cannot say which its model has learned.
    known = _USUAL_EFFORTS if "the_effort" in text("the_effort") else EFFORTS
    taken = (each for each in reversed(known) if text(each))
    return min(taken, key=lambda each: abs(EFFORTS.index(each) - EFFORTS.index(effort)), default=None)
