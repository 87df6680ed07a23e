"""Chat templates, rendered as transformers renders them but without the seconds that it takes to import."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from kvfold.errors import KvfoldError
from kvfold.models.config import Config, parse_json
from kvfold.models.text.sandbox import run_template

Message = Mapping[str, Any]
IMAGE_NUMBER = "kvfold_image"  # in the part that holds an image's place
_MEDIA = [form.format(kind) for kind in ("image", "audio", "video") for form in ("{}", "{}_url", "input_{}")]


def read_templates(files: Mapping[str, bytes], config: Config) -> dict[str, str]:
    """A tokenizer's templates by name, of which "default" and "tool_use" are used. Files win over the config."""
    names = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
    try:
        templates = {name: files[file].decode("utf-8-sig") for name, file in names.items() if file in files}
    except ValueError as error:
        raise KvfoldError(f"cannot read the chat template: {error}") from error
    if not templates and not config.has("chat_template"):  # where a multimodal model's processor used to keep it
        config = Config(parse_json(files.get("chat_template.json", b"{}"), "chat_template.json"), "chat_template.json")
    if templates or not config.has("chat_template"):
        return templates
    match config.fields["chat_template"]:
        case str(template):
            return {"default": template}
        case list(named) if all(isinstance(item, dict) and isinstance(item.get("template"), str) for item in named):
            return {str(item.get("name")): item["template"] for item in named}
    raise config.error("chat_template", "it must be a string, or a list of names and templates")


def check_messages(messages: Sequence[Message]) -> None:
    if not isinstance(messages, list | tuple) or not messages:
        raise KvfoldError("messages must be a list of one or more {'role': ..., 'content': ...}")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise KvfoldError(f"message {index} must be a dict with a 'role', not {message!r:.80}")
        # A multimodal model's template would write a placeholder, with nothing behind it.
        for part in content if isinstance(content := message.get("content"), list | tuple) else ():
            if (kind := part_kind(part)) in _MEDIA and IMAGE_NUMBER not in part:
                raise KvfoldError(f"message {index} has a part of type {kind!r}: kvfold reads only text and images")


def part_kind(part: object) -> object:
    return part.get("type") or next(iter(part), None) if isinstance(part, Mapping) else None


def in_parts(data: Mapping[str, Any]) -> dict[str, Any]:
    """With each message's text as a list of one part."""

    def listed(content: object) -> object:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    return {**data, "messages": [{**each, "content": listed(each.get("content", ""))} for each in data["messages"]]}


def template_data(messages: Sequence[Message], variables: Mapping[str, Any]) -> dict[str, Any]:
    """A template can call the methods of whatever it is given, so it is given nothing but JSON's types."""
    check_messages(messages)
    try:
        data: dict[str, Any] = json.loads(json.dumps({**variables, "messages": [*map(tidy_message, messages)]}))
    except (TypeError, ValueError, RecursionError) as error:
        raise KvfoldError(f"messages, tools and template variables must be plain JSON data: {error}") from error
    return data


def render(template: str, named_tokens: Mapping[str, str], now: datetime | None, data: Mapping[str, Any]) -> str:
    """`now` is for a template that prints the date."""
    if not template.strip():
        raise KvfoldError("the model's chat template is empty: put one in its chat_template.jinja")
    clock = now or datetime.now()
    given = {"documents": None, "strftime_now": lambda pattern: clock.strftime(pattern)}
    return run_template(template, {**given, **named_tokens, **data})


def tidy_message(message: Message) -> dict[str, Any]:
    """Templates expect a missing field where OpenAI's clients send null, and know reasoning by two names."""
    tidy = {name: value for name, value in message.items() if value is not None}
    reasoning = [tidy[name] for name in ("reasoning_content", "thinking", "reasoning") if name in tidy]
    return {"thinking": reasoning[0], **tidy, "reasoning_content": reasoning[0]} if reasoning else tidy
