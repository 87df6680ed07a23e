import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvfold import KvfoldError
from kvfold.models.text.go_template import MAX_CHARACTERS, to_jinja
from kvfold.models.text.template import render

CHAT = [{"role": role, "content": text} for role, text in (("system", "S"), ("user", "a"), ("assistant", "b"))]
CHAT.append({"role": "user", "content": "c"})
PARAMETERS = {"type": "object", "properties": {"y": {"type": ["integer", "null"]}, "x": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}]


def written(source, messages=CHAT, tools=None, **variables):
    return render(to_jinja(source), {}, None, {"messages": messages, "tools": tools, **variables})


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("{{ range .Messages }}<{{ .Role }}>{{ .Content }}{{ end }}", "<system>S<user>a<assistant>b<user>c"),
        ("a \n{{- len .Messages -}}\n b {{/* }} */}}\n{{ .System }}", "a4b \nS"),
        ("{{ range $i, $m := .Messages }}{{ if eq (len (slice $.Messages $i)) 1 }}{{ $i }}{{ end }}{{ end }}", "3"),
        (
            "{{ $n := -1 }}{{ range $i, $_ := .Messages }}"
            '{{ if eq .Role "x" "assistant" }}{{ $n = $i }}{{ end }}{{ end }}{{ $n }}',
            "2",
        ),
        ("{{ $x := 1 }}{{ range .Messages }}{{ $x := 2 }}{{ end }}{{ $x }}", "1"),
        (
            '{{ range .Messages }}{{ if eq .Role "system" }}{{ continue }}{{ end }}{{ .Content }}{{ break }}{{ end }}',
            "a",
        ),
        ("{{ with index .Messages 1 }}{{ .Content }}{{ end }}{{ (index .Messages 2).Content }}", "ab"),
        ("{{ if .Tools }}1{{ else if and .Messages (not .System) }}2{{ else }}3{{ end }}", "3"),
        ('{{ .Messages | len | printf "%d of %s" 2 }}', "2 of 4"),
        ("{{ if .Messages }}{% raise %} {# ' \\n {{ `{{ 7 }}` }}{{ end }}\n", "{% raise %} {# ' \\n {{ 7 }}\n"),
        ("{{ with .System }}[{{ . }}]{{ end }}Q {{ .Prompt }} A {{ .Response }}.", "[S]Q a A b.Q c A "),
        ("Q {{ .Prompt }} A ", "Q a A bQ c A "),
    ],
)
def test_what_go_would_write(source, text):
    assert written(source) == text


def test_messages_of_one_role_are_joined_and_results_are_named():
    calls = [{"function": {"name": name, "arguments": {"é": [1]}}} for name in "fg"]
    messages = [CHAT[1], CHAT[3], {"role": "assistant", "tool_calls": calls}]
    messages += [{"role": "tool", "content": text} for text in "12"]
    source = "{{ range .Messages }}{{ .ToolName }}{{ .Content }}{{ range .ToolCalls }}{{ .Function.Arguments }}{{ end }};{{ end }}"  # noqa: E501
    assert written(source, messages) == 'a\n\nc;{"é":[1]}{"é":[1]};f1;g2;'


def test_tools_and_thinking():
    source = """{{ if .Messages }}{{ range .Tools }}{{ range $name, $p := .Function.Parameters.Properties -}}
    {{ $name }}: {{ $p | toTypeScriptType }} ({{ index $p.Type 0 }}), {{ end }}{{ end }}{{ end }}
    {{- if and .IsThinkSet (not .Think) }}/no_think{{ end }}"""
    listed = "x: string (string), y: number | null (integer), "
    assert [written(source, tools=TOOLS, enable_thinking=on) for on in (True, False)] == [listed, listed + "/no_think"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ if .Prompt }}", "no end"),
        ("{{ .Messages", "no end"),
        ("{{ end }}", "not a valid"),
        ('{{ template "x" }}', "it uses 'template'"),
        ("{{ $x }}", "before declaring"),
        ("{{ .Prompt.__class__ }}", "it uses"),
        ("{{ " + "(" * 5000 + " }}", "not a valid"),
        (" " * (MAX_CHARACTERS + 1), "longer than"),
    ],
    ids=lambda each: each[:20],
)
def test_what_has_no_translation_is_named(source, cause):
    with pytest.raises(KvfoldError, match=cause):
        to_jinja(source)


@given(st.text().filter(lambda text: "{" not in text))
def test_text_stays_text(text):
    assert written(text + "{{ .Prompt }}", [{"role": "user", "content": text}]) == text * 2


WORDS = 'if else end range with ( ) | := $ $x . .Messages .Prompt eq len index slice printf 1 "a" }}{{ }}a{{'


@given(st.lists(st.sampled_from(WORDS.split()), max_size=12))
def test_any_words_give_a_text_or_a_clear_error(words):
    with contextlib.suppress(KvfoldError):
        assert isinstance(written(f"{{{{ {' '.join(words)} }}}}"), str)
