"""What a model's chat template can render, found by trying it."""

import json
from dataclasses import replace
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import TYPE_CHECKING

from kvfold.chat.events import called_functions
from kvfold.chat.forms import FORMS, THOUGHTS, Form
from kvfold.chat.parser import ReplyParser
from kvfold.chat.request import Json, Tool
from kvfold.errors import KvfoldError
from kvfold.models.text.sandbox import RunawayTemplateError
from kvfold.models.text.template import IMAGE_NUMBER

if TYPE_CHECKING:
    from kvfold.models import Tokenizer

_SCHEMA = {"type": "object", "properties": {"x": {"type": "integer", "description": "A number."}}}
_TOOL = {"type": "function", "function": {"name": "probed", "description": "the_description", "parameters": _SCHEMA}}
RESULT_TAGS = "<tool_response>", "</tool_response>"
_ANY_DAY = datetime(2001, 1, 1)
_FUNCTION = {"name": "probed", "arguments": {"x": 1}}


class Template:
    """Each property says whether the template renders such a chat with nothing lost or moved."""

    def __init__(self, tokenizer: "Tokenizer") -> None:
        self._tokenizer = tokenizer
        self._source = "\n".join(tokenizer.templates.values())
        self._tried = lru_cache(maxsize=8192)(self._try)  # an agent sends the same tools at every turn

    def check(self) -> None:
        """Refuses the name of one of llama.cpp's built-in formats, which some GGUF files hold in a template's place."""
        if (name := (self._tokenizer.chat_template or "").strip()) and "{" not in name:
            raise KvfoldError(
                f"the model's chat template is only a name, {name!r:.80}, with no template behind it: "
                "use a file that holds the template itself"
            )

    @cached_property
    def form(self) -> Form:
        form = next(form for form in FORMS.values() if self._has(form))
        thoughts = [thought for thought in THOUGHTS if thought.open in self._source]
        thoughts += [thought for thought in THOUGHTS if self._tokenizer.find(thought.open) is not None]
        return replace(form, thought=thoughts[0]) if thoughts else form

    @cached_property
    def thinks(self) -> bool:
        opening = self.form.thought.open
        return opening in self._source or self._tokenizer.find(opening) is not None

    @property
    def knows_tools(self) -> bool:
        """If it does not, all that concerns them is written into ordinary messages."""
        return bool(self.form.signs)

    @cached_property
    def tools(self) -> bool:
        return self.knows_tools and "the_description" in self._render(_turns("user"), [_TOOL])

    @cached_property
    def bare_tools(self) -> bool:
        """A tool with no description and no parameters."""
        return "probed" in self._render(_turns("user"), [{"type": "function", "function": {"name": "probed"}}])

    @cached_property
    def calls(self) -> bool:
        return self.knows_tools and "probed" in self._written_call

    @cached_property
    def results(self) -> bool:
        return self.knows_tools and self._keeps(self._round())

    @cached_property
    def any_call_ids(self) -> bool:
        return self._keeps(self._round("an_id_of_any_length"))

    @cached_property
    def many_calls(self) -> bool:
        """Several in one message."""
        user, assistant, result = self._round()
        second = {"id": "call00002", "type": "function", "function": _FUNCTION | {"arguments": {"x": 24680}}}
        return "24680" in self._render([user, assistant | {"tool_calls": [*assistant["tool_calls"], second]}, result])

    @cached_property
    def text_before_calls(self) -> bool:
        user, assistant, result = self._round()
        text = self._render([user, assistant | {"content": "the_text", "reasoning_content": "a"}, result])
        return 0 <= text.find("the_text") < text.find("probed")

    @cached_property
    def system(self) -> bool:
        return self._keeps(_turns("system", "user"))

    @cached_property
    def system_with_results(self) -> bool:
        return "the_system" in self._render([{"role": "system", "content": "the_system"}, *self._round()])

    @cached_property
    def many_systems(self) -> bool:
        return self._keeps(_turns("system", "system", "user"))

    @cached_property
    def late_system(self) -> bool:
        return self._keeps(_turns("system", "user", "assistant", "system", "user", "system"))

    @cached_property
    def repeats(self) -> bool:
        """Two messages in a row with one role."""
        return self._keeps(_turns("user", "user", "assistant", "assistant", "user"))

    @cached_property
    def assistant_first(self) -> bool:
        return self._keeps(_turns("assistant", "user"))

    @cached_property
    def user_after_result(self) -> bool:
        return self._keeps([*self._round(), {"role": "user", "content": "the_reply"}])

    @cached_property
    def drops_thoughts(self) -> bool:
        """Even the thought before a call whose result has just come."""
        user, assistant, result = self._round()
        return self.thinks and "the_thought" not in self._render(
            [user, assistant | {"reasoning_content": "the_thought"}, result]
        )

    @cached_property
    def unmarked_results(self) -> bool:
        """It writes a result just as it writes the user's words, though the model has tokens to mark one."""
        *before, result = self._round()
        same = self._render([*before, result]) == self._render([*before, result | {"role": "user"}])
        return same and all(self._tokenizer.find(tag) is not None for tag in RESULT_TAGS)

    @cached_property
    def needs_user(self) -> bool:
        return not self._render(_turns("assistant"))

    @cached_property
    def data_results(self) -> bool:
        """A result that is JSON data, and not a text."""
        *before, result = self._round()
        return "the_value" in self._render([*before, result | {"content": {"the_key": "the_value"}}])

    @cached_property
    def whole_schemas(self) -> bool:
        """A tool's schema with any keyword, as opposed to those few that the template knows."""
        schema = {"type": "object", "properties": {"type": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"minimum": 24680}}}
        return all(word in self.with_parameters(schema) for word in ("#/$defs/A", "24680"))

    def drops_role(self, role: str) -> bool:
        return "the_turn_0" not in self._render(_turns(role, "user"))

    def shows_parts(self, role: str) -> bool:
        """Content that is a list of text parts. A template that prints the list itself does not."""
        chat = {"user": [], "assistant": _turns("user"), "tool": self._round()[:2]}.get(role, [])
        parts = {"role": role, "content": [{"type": "text", "text": "the_part"}], "tool_call_id": "call00001"}
        text = self._render([*chat, parts, *_turns("user") * (role not in ("user", "tool"))])
        return "the_part" in text and "'the_part'" not in text and '"the_part"' not in text

    def shows_images(self, placeholder: str) -> bool:
        parts = [{"type": "image", IMAGE_NUMBER: 0}, {"type": "text", "text": "the_part"}]
        return self.shows_parts("user") and self._render([{"role": "user", "content": parts}]).count(placeholder) == 1

    def with_parameters(self, schema: Json) -> str:
        """The text of a chat with one tool, or nothing if the template fails on its schema."""
        function = {"name": "probed", "description": "", "parameters": schema}
        return self._render(_turns("user"), [{"type": "function", "function": function}])

    def with_variables(self, **variables: object) -> str:
        """The text of a short chat, or nothing if the template refuses the variables."""
        return self._render(_turns("user"), None, variables)

    def _has(self, form: Form) -> bool:
        if not all(sign in self._source for sign in form.signs):
            return False
        if not form.signs or "probed" not in self._written_call:
            return True
        pieces = ReplyParser(form, [Tool.read(_TOOL)]).feed(self._written_call, last=True)
        return called_functions(pieces) == [_FUNCTION]

    @cached_property
    def _written_call(self) -> str:
        """What lies between a question and the result of its call."""
        text = self._render(self._round(as_call=True), [_TOOL])
        return text.rpartition("the_question")[2].partition("the_result")[0]

    def _round(self, id: str = "call00001", *, as_call: bool = False) -> list[Json]:
        """A question, a call and its result."""
        call = {"id": id, "type": "function", "function": _FUNCTION}
        said = {"content": "", "tool_calls": [call]} if as_call or self.calls else {"content": "the_call"}
        result = {"role": "tool", "content": "the_result", "tool_call_id": id}
        return [{"role": "user", "content": "the_question"}, {"role": "assistant"} | said, result]

    def _keeps(self, messages: list[Json]) -> bool:
        text = self._render(messages)
        places = [text.find(message["content"]) for message in messages if message["content"]]
        return all(first < second for first, second in pairwise([-1, *places]))

    def _render(self, messages: list[Json], tools: list[Json] | None = None, variables: Json | None = None) -> str:
        given = json.dumps([messages, tools, variables or {}], default=str)
        return self._tried(given) if len(given) < 1024 else self._try(given)

    def _try(self, given: str) -> str:
        tokenizer, (messages, tools, variables) = self._tokenizer, json.loads(given)
        try:
            if tokenizer.chat_template is None:
                return tokenizer.decode(tokenizer.encode_chat(messages, tools))
            return tokenizer.render_masked(messages, tools, variables, now=_ANY_DAY).text
        except RunawayTemplateError:
            raise
        except KvfoldError:  # a template refuses by raising
            return ""


def _turns(*roles: str) -> list[Json]:
    return [{"role": role, "content": f"the_turn_{index}"} for index, role in enumerate(roles)]
