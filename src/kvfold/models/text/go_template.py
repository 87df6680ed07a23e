"""Translates the Go template of an Ollama model into Jinja, so that it runs in the same sandbox as any other."""

import json
import re
from collections import ChainMap, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import count

from kvfold.errors import KvfoldError

MAX_CHARACTERS = 1 << 17
_STRING = r'"(?:\\.|[^"\\])*+"|`[^`]*+`'
_INSIDE = rf'\s*+/\*.*?\*/|(?:{_STRING}|(?!\s-\}}\}}|\}}\}})[^"`])*+'  # a comment, or all up to the closing braces
_ACTION = re.compile(rf"\{{\{{(-\s)?({_INSIDE})\s*?(\s-)?\}}\}}", re.DOTALL)
_WORD = re.compile(rf"{_STRING}|:=|\)(?:\.\w+)*|[(|,=]|[^\s()|,=:\"`]+|\S")
_FIELDS = re.compile(r"(\$\w*)?((?:\.[A-Za-z]\w*)*)")

# Ollama joins a role's messages that come in a row, and gives a tool's result the name of its tool.
_PRELUDE = """\
{% macro show(x) %}{{ x if x is string or x is undefined else x | tojson(separators=(',', ':')) }}{% endmacro %}
{% macro typescript(p) %}
{% for kind in (p.anyOf | map(attribute='type') if p.anyOf else [p.type] if p.type is string else p.type or ['']) %}
{{ {'string': 'string', 'number': 'number', 'integer': 'number', 'boolean': 'boolean', 'array': 'any[]',
    'object': 'Record<string, any>', 'null': 'null'}.get(kind, 'any') ~ ('' if loop.last else ' | ') }}
{%- endfor %}
{% endmacro %}
{% set v = namespace(all=[], calls=[], system='', prompt='', response='') %}
{% for m in messages %}
{% set joins = m.role != 'tool' and v.all and v.all[-1].role == m.role %}
{% set text = (v.all[-1].content + '\\n\\n' if joins else '') + (m.content or '') %}
{% set tool = v.calls[0].function.name if v.calls else m.name or '' %}
{% set v.calls = v.calls[1:] if m.role == 'tool' else m.tool_calls or [] %}
{% set v.all = (v.all[:-1] if joins else v.all) + [{'role': m.role, 'content': text, 'tool_calls': m.tool_calls or [],
    'thinking': m.reasoning_content or '', 'tool_name': tool if m.role == 'tool' else ''}] %}
{% endfor %}
{% set top = {'messages': v.all, 'tools': tools or [], 'prompt': '', 'response': '', 'suffix': '', 'is_think_set': true,
    'system': v.all | selectattr('role', '==', 'system') | map(attribute='content') | join('\\n\\n'),
    'think': enable_thinking | default(true), 'think_level': reasoning_effort | default('')} %}
"""
# A template with no `.Messages` is run once for each turn, and for the last only as far as its `.Response`.
_BY_TURNS = """\
{% for m in v.all %}
{% if (m.role == 'system' and (v.prompt or v.response)) or (m.role == 'user' and v.response) %}
{{ turn(dict(top, system=v.system, prompt=v.prompt, response=v.response)) -}}
{% set v.system, v.prompt, v.response = '', '', '' %}
{% endif %}
{% set v.system = m.content if m.role == 'system' else v.system %}
{% set v.prompt = m.content if m.role == 'user' else v.prompt %}
{% set v.response = m.content if m.role == 'assistant' else v.response %}
{% endfor %}
{{ last_turn(dict(top, system=v.system, prompt=v.prompt, response=v.response)) }}"""


def _joined(word: str, terms: Iterable[str]) -> str:
    return f"({f' {word} '.join(terms)})"


def _slice(items: str, start: str = "", end: str = "") -> str:
    return f"{items}[{start}:{end}]"


def _index(items: str, *keys: str) -> str:
    return _listed(items) + "".join(f"[{key}]" for key in keys)


def _length(items: str) -> str:
    return f"({_listed(items)} | length)"


def _equal(first: str, *others: str) -> str:
    return f"({first} in [{', '.join(others)}])"


# From the operands of each of Go's functions, already in Jinja, to the whole.
_FUNCTIONS: dict[str, Callable[..., str]] = {
    "eq": _equal,
    "ne": "({} != {})".format,
    "lt": "({} < {})".format,
    "le": "({} <= {})".format,
    "gt": "({} > {})".format,
    "ge": "({} >= {})".format,
    "and": lambda *terms: _joined("and", terms),
    "or": lambda *terms: _joined("or", terms),
    "not": "(not {})".format,
    "len": _length,
    "index": _index,
    "slice": _slice,
    "json": "({} | tojson(separators=(',', ':')))".format,
    "print": lambda *values: _joined("~", map("show({})".format, values)),
    "currentDate": "strftime_now('%Y-%m-%d')".format,
    "toTypeScriptType": "typescript({})".format,
}


def to_jinja(source: str) -> str:
    """Raises an error that names the first thing in the template that has no translation."""
    if len(source) > MAX_CHARACTERS:
        raise KvfoldError(f"it is longer than {MAX_CHARACTERS:,} characters")
    try:
        if ".Messages" in source:
            return _PRELUDE + _Translator().translate(source)
        source += "" if ".Response" in source else "{{ .Response }}"
        turn, last = _Translator().translate(source), _Translator().translate(source, until="top['response']")
    except (IndexError, TypeError, ValueError, RecursionError) as error:
        raise KvfoldError("it is not a valid Go template") from error
    macros = f"{{% macro turn(top) %}}{turn}{{% endmacro %}}{{% macro last_turn(top) %}}{last}{{% endmacro %}}"
    return _PRELUDE + macros + _BY_TURNS


class _Translator:
    """Go's variables can be assigned from inside a loop, so each becomes a field of the namespace `v`."""

    def __init__(self) -> None:
        self._names = ChainMap({"$": "top", ".": "top"})  # from Go's to Jinja's, with a map for each open block
        self._open: list[str] = []  # the Jinja tag of each open block
        self._numbers = count()

    def translate(self, source: str, until: str | None = None) -> str:
        """Nothing is written after the expression `until` has been."""
        out, writing = [], True
        for text, words in _actions(source):
            if text and writing:
                out.append(f"{{{{ {_quoted(text)} }}}}")
            if words and (tags := self._statement(words)) is not None:
                out.append(tags)
            elif words and writing:
                out.append(f"{{{{ show({(value := self._whole_pipeline(words))}) }}}}")
                writing = value != until
        if self._open:
            raise KvfoldError("one of its blocks has no end")
        return "".join(out)

    def _statement(self, words: deque[str]) -> str | None:
        """None for an action that writes a value."""
        match list(words):
            case ["end"]:
                self._names = self._names.parents
                return f"{{% end{self._open.pop()} %}}"
            case ["break" | "continue" as word]:
                return f"{{% {word} %}}"
            case ["else"]:
                self._names.maps[0].clear()
                return "{% else %}"
            case ["else", "if", *rest] if self._open[-1] == "if":
                self._names.maps[0].clear()
                return f"{{% elif {self._whole_pipeline(deque(rest))} %}}"
            case ["if" | "with" as word, *rest]:
                test = self._whole_pipeline(deque(rest))
                self._enter("if", {".": test} if word == "with" else {})
                return f"{{% if {test} %}}"
            case ["range", *rest]:
                return self._range(rest)
            case [name, ":=" | "=" as sign, *rest] if name.startswith("$"):
                value = self._whole_pipeline(deque(rest))
                if sign == ":=":
                    self._names[name] = f"v.n{next(self._numbers)}"
                return f"{{% set {self._variable(name)} = {value} %}}"
        return None

    def _range(self, words: list[str]) -> str:
        split = words.index(":=") + 1 if ":=" in words else 0
        declared, items = words[:split:2], _listed(self._whole_pipeline(deque(words[split:])))
        number = next(self._numbers)
        key, item = f"v.key{number}", f"v.item{number}"
        self._enter("for", {".": item, **dict(zip(reversed(declared), (item, key), strict=False))})
        loop = f"{{% for each in ({items} | dictsort(true) if {items} is mapping else {items} or []) %}}"
        return loop + f"{{% set {key}, {item} = each if {items} is mapping else (loop.index0, each) %}}"

    def _enter(self, tag: str, names: dict[str, str]) -> None:
        self._open.append(tag)
        self._names = self._names.new_child(names)

    def _whole_pipeline(self, words: deque[str]) -> str:
        value = self._pipeline(words)
        if words:
            raise ValueError
        return value

    def _pipeline(self, words: deque[str], piped: tuple[str, ...] = ()) -> str:
        function = words.popleft() if words[0] in (*_FUNCTIONS, "printf") else None
        operands = []
        while words and words[0] != "|" and words[0][0] != ")":
            operands.append(self._operand(words))
        if function is None:
            (value,) = *operands, *piped
        else:
            value = _FUNCTIONS.get(function, _printf)(*operands, *piped)
        if len(value) > MAX_CHARACTERS:  # a few translations repeat their operands
            raise ValueError
        return self._pipeline(words, (value,)) if words and words[0] == "|" and words.popleft() else value

    def _operand(self, words: deque[str]) -> str:
        word = words.popleft()
        if word == "(":
            return f"({self._pipeline(words)})" + _subscripts(words.popleft()[1:])
        if word[0] in '"`':
            return _quoted(word[1:-1] if word[0] == "`" else json.loads(word, strict=False))
        if re.fullmatch(r"-?[0-9]{1,9}|true|false|nil", word):
            return word.replace("nil", "none")
        if word == ".":
            return self._names["."]
        if fields := _FIELDS.fullmatch(word):
            return self._variable(fields[1] or ".") + _subscripts(fields[2])
        if word == "currentDate":
            return _FUNCTIONS[word]()
        raise KvfoldError(f"it uses {word!r:.40}")

    def _variable(self, name: str) -> str:
        if name not in self._names:
            raise KvfoldError(f"it uses {name!r:.40} before declaring it")
        return self._names[name]


def _actions(source: str) -> Iterator[tuple[str, deque[str]]]:
    """Each action's words, with the text before it. A dash inside the braces trims the white space outside them."""
    at, trims = 0, False
    while (start := source.find("{{", at)) >= 0:
        if not (action := _ACTION.match(source, start)):
            raise KvfoldError("one of its actions has no end")
        text = source[at:start].lstrip(" \t\r\n" * trims).rstrip(" \t\r\n" * bool(action[1]))
        yield text, deque(() if action[2].lstrip().startswith("/*") else _WORD.findall(action[2]))
        at, trims = action.end(), bool(action[3])
    yield source[at:].lstrip(" \t\r\n" * trims), deque()


def _subscripts(fields: str) -> str:
    """`.Function.ToolCalls` is `['function']['tool_calls']`."""
    return "".join(f"['{re.sub('(?<=[a-z])(?=[A-Z])', '_', name).lower()}']" for name in fields.split(".")[1:])


def _listed(value: str) -> str:
    """To Ollama, a parameter's type is always a list."""
    return f"([{value}] if {value} is string else {value})" if value.endswith("['type']") else value


def _printf(pattern: str, *values: str) -> str:
    if not pattern.startswith("'") or re.search("%[^sdv]", pattern):
        raise KvfoldError("it uses printf with more than %s, %d and %v")
    return f"({re.sub('%[dv]', '%s', pattern)} | format({', '.join(f'show({value})' for value in values)}))"


def _quoted(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'").replace("\r", "\\r") + "'"
