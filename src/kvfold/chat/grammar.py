"""The grammar of a whole reply, in llguidance's Lark."""

from llguidance import regex_to_lark

from kvfold.chat import forms
from kvfold.chat.arguments import answer_rules, argument_rules
from kvfold.chat.expansion import arguments_of
from kvfold.chat.forms import ARGUMENTS, ID, NAME, Block, Form, Syntax
from kvfold.chat.layout import Rules
from kvfold.chat.request import Chat, Json, Tool
from kvfold.chat.scalars import ANY
from kvfold.chat.schemas import literal

_SPACE = r"/\s{0,64}/"


def reply_grammar(chat: Chat, form: Form, *, thinking: bool, may_think: bool) -> str | None:
    """None if the reply is free. `thinking`: the prompt has opened a thought. `may_think`: the model may open one."""
    if not chat.tools and chat.schema is None:
        return None
    grammar = _Grammar(chat, form)
    start = grammar.shaped(thinking, may_think) if chat.must_call or chat.schema is not None else grammar.free(thinking)
    return "\n".join([f"start: {start}", *grammar.lines])


class _Grammar:
    def __init__(self, chat: Chat, form: Form) -> None:
        self._chat, self._form = chat, form
        self._single = not (chat.parallel and form.parallel)
        self.lines: dict[str, None] = {}
        self._names: dict[tuple[str, str, str], str] = {}
        self._calls: dict[tuple[tuple[str, ...], Syntax], str] = {}
        self._rules: dict[tuple[int, Syntax], Rules] = {}

    def free(self, thinking: bool) -> str:
        """Any text, in which a call that has begun is valid. Inside a thought, nothing begins one."""
        # Otherwise llguidance would choose the tokens of fixed text, and change a call that was valid already.
        self.lines['%llguidance {"no_forcing": true}'] = None
        thought = self._form.thought
        gap = f"({literal(thought.gap)})?" if thought.gap else ""
        self.lines[f"THINKING: {_SPACE} {gap} {literal(thought.open)} {ANY}"] = None
        thinks = self._lazy(f"THINKING {literal(thought.close)}")

        in_tag, on_line, named = (
            f"/{regex_to_lark(each, '')}/" for each in (forms.STRAY_IN_TAG, forms.STRAY_ON_LINE, forms.STRAY_AFTER_NAME)
        )
        # A stray call's head stops before the name, so the lexer follows the tools' names only where one could be.
        # If no offered name comes, the text goes on, and is then no longer where a message starts.
        stray = rf'{ANY} ({in_tag} | "\n" {on_line})'
        heads = f"{self._lazy(f'({stray} | {on_line}) & ~THINKING')} {self._lazy(stray)}*"
        calls, later = [], []
        for block in (block for block in self._form.blocks if block.open):
            opening = f"{_SPACE if block.first else ANY} {literal(block.open.strip())}"
            calls.append(f"{self._lazy(f'({opening}) & ~THINKING')} {self._block(block)}")
            later += [] if block.first else [f"{self._lazy(opening)} {self._block(block)}"]
        space, end = self._rule('" "?'), self._rule(r"/\n?[ ]{0,16}\}/")
        for tool in self._chat.callable:
            name = self._lazy(f"{literal(tool.name)} {named}")
            later.append(f"{name} {space} {self._arguments(tool, forms.JSON).start} {end}")
        call = self._rule(" | ".join([*calls, f"{heads} ({' | '.join(later)})"]))
        text = f"({heads})? {ANY}"
        rest = f"{thinks}* ({call} | {text})" if self._single else f"({thinks} | {call})* {text}"
        return f"{ANY} | {self._lazy(f'{ANY} {literal(thought.close)}')} {rest}" if thinking else rest

    def shaped(self, thinking: bool, may_think: bool) -> str:
        """Calls or JSON and nothing else, after any thought."""
        chat, thought, options = self._chat, self._form.thought, []
        if chat.tools:
            block = self._rule(" | ".join(f"{literal(each.open)} {self._block(each)}" for each in self._form.blocks))
            options.append(block if self._single else f"{block} ({literal(self._form.blocks[0].gap)} {block})*")
        if chat.schema is not None and not chat.must_call:
            options.append(self._answer(chat.schema))
        gap = literal(thought.gap) or r"/\n{1,2}/?"
        rest = f"{self._lazy(f'{ANY} {literal(thought.close)}')} {gap}"
        lead = rest if thinking else f"({literal(thought.open)} {rest})?" if may_think else ""
        return f"{lead} ({' | '.join(options)})"

    def _answer(self, schema: Json) -> str:
        form = self._form
        markup = " | ".join(map(literal, (form.answer, *form.other_answers)))
        rules = self._include(answer_rules(schema, strict=self._chat.strict))
        return f"({markup}) {rules.start}" if markup and not self._chat.continued else rules.start

    def _block(self, block: Block) -> str:
        """What follows its opening."""
        spelled = (block.call, block.syntax)
        if spelled not in self._calls:
            calls = (self._call(tool, each, block.syntax) for tool in self._chat.callable for each in block.call)
            self._calls[spelled] = self._rule(" | ".join(filter(None, calls)))
        call = self._calls[spelled]
        more = "" if self._single or block.comma is None else f"({literal(block.comma)} {call})*"
        options = [f"{call} {more} {literal(block.close)}"]
        for tool in self._chat.callable if block.syntax.unclosed else ():
            if unclosed := self._arguments(tool, block.syntax).unclosed:
                options.append(f"{self._text(block.call[0].partition(ARGUMENTS)[0], tool)} {unclosed}")
        return self._rule(f"{literal(block.lead)} ({' | '.join(options)})")

    def _call(self, tool: Tool, spelling: str, syntax: Syntax) -> str:
        head, takes_arguments, tail = spelling.partition(ARGUMENTS)
        if not takes_arguments:  # only for a tool that has nothing to be given
            bare = any(not shape.members and not shape.least for shape in arguments_of(tool).shapes)
            return self._text(head, tool) if bare else ""
        return f"{self._text(head, tool)} {self._arguments(tool, syntax).start} {self._text(tail, tool)}"

    def _text(self, text: str, tool: Tool) -> str:
        """One lexeme, since the lexer never goes back to where two spellings parted."""
        parts = [literal(part.replace(NAME, tool.name)) for part in text.split(ID)]
        whole = parts[0] if len(parts) == 1 else self._rule(f" /{forms.ID_PATTERN}/ ".join(parts), "TEXT")
        return whole and self._rule(whole)

    def _arguments(self, tool: Tool, syntax: Syntax) -> Rules:
        if (id(tool), syntax) not in self._rules:
            self._rules[id(tool), syntax] = self._include(argument_rules(tool, syntax))
        return self._rules[id(tool), syntax]

    def _include(self, rules: Rules) -> Rules:
        self.lines.update(dict.fromkeys(rules.lines))
        return rules

    def _lazy(self, body: str) -> str:
        """Text that ends as soon as it can."""
        return self._rule(self._rule(body, "TEXT"), options="[lazy]")

    def _rule(self, body: str, kind: str = "rule", options: str = "") -> str:
        name = self._names.setdefault((body, kind, options), f"{kind}_{len(self._names)}")
        self.lines[f"{name}{options}: {body}"] = None
        return name
