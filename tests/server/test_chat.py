import json

import pytest

from kvfold.engine.prompts import PromptEncoder
from kvfold.errors import ContextLengthError
from kvfold.models import load_tokenizer
from kvfold.server.chat import ChatRenderer
from kvfold.server.schemas import ChatRequest
from tests.tiny_models import CHAT_TEMPLATE, save_tiny_model, save_tiny_tokenizer

TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
TEMPLATES = {
    "hermes": CHAT_TEMPLATE,
    "no tools": TURNS,
    "no system": "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + TURNS,
    "another form": "{{ tools | tojson if tools }}{% for m in messages %}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call><function={{ c.function.name }}></tool_call>{% endfor %}{% endfor %}",
}
CALL = {"id": "1", "type": "function", "function": {"name": "find", "arguments": '{"city": "Zürich"}'}}
REQUEST = {
    "tools": [{"type": "function", "function": {"name": "find", "description": "Gives the weather."}}],
    "messages": [
        {"role": "user", "content": "Will it rain?"},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": "Drizzle."},
    ],
}


def render(folder, **fields):
    tokenizer = load_tokenizer(folder)
    renderer = ChatRenderer(PromptEncoder(tokenizer, 2048))
    prompt = renderer.render(ChatRequest.parse(json.dumps(REQUEST | fields).encode()))
    return tokenizer.decode(prompt.token_ids), prompt


@pytest.mark.parametrize("name", [*TEMPLATES, "baichuan"])
def test_tools_calls_and_results_are_rendered_once(tmp_path, name):
    save_tiny_model(tmp_path, "baichuan" if name == "baichuan" else "llama")
    if name in TEMPLATES:
        save_tiny_tokenizer(tmp_path, TEMPLATES[name])
    text, _ = render(tmp_path)
    call = '<tool_call>\n{"name": "find", "arguments": {"city": "Zürich"}}\n</tool_call>'
    assert [text.count(part) for part in ("Gives the weather.", "Will it rain?", call, "Drizzle.")] == [1] * 4
    assert ("You can call the tools" in text) == (name != "hermes")
    assert "Gives the weather." not in render(tmp_path, tool_choice="none")[0]


@pytest.mark.parametrize(
    ("end", "thinking", "may_think"),
    [("", False, True), ("<think>\n", True, True), ("<think></think>\n", False, False)],
)
def test_the_end_of_the_prompt_says_whether_the_model_thinks(tmp_path, end, thinking, may_think):
    save_tiny_tokenizer(save_tiny_model(tmp_path), CHAT_TEMPLATE + "{{ end }}")
    _, prompt = render(tmp_path, chat_template_kwargs={"end": end})
    assert (prompt.thinking, prompt.may_think) == (thinking, may_think)


@pytest.mark.parametrize("family", ["llama", "baichuan"])
def test_a_huge_text_is_refused_before_it_is_tokenized_wherever_it_is(tmp_path, family):
    huge = "word " * 300_000
    call = CALL | {"function": {"name": "find", "arguments": {"city": huge}}}
    save_tiny_model(tmp_path, family)
    for fields in (
        {"tools": [{"function": {"name": "find", "description": huge}}]},
        {"messages": [{"role": "assistant", "tool_calls": [call]}]},
    ):
        with pytest.raises(ContextLengthError, match=r"at least \d+ tokens.* 2048"):
            render(tmp_path, **fields)
