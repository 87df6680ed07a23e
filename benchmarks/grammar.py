"""What the grammar of many tools costs when the model may choose whether to call one. Only a tokenizer is loaded.

python -m benchmarks.grammar [--tools 512] [--form hermes] [--model HuggingFaceTB/SmolLM3-3B]
"""

import argparse
from statistics import mean, median
from time import perf_counter

from kvfold.chat.constraint import Constraint, GrammarCompiler
from kvfold.chat.forms import FORMS
from kvfold.chat.grammar import reply_grammar
from kvfold.chat.request import Chat, Tool
from kvfold.models import load_tokenizer

PROSE = (
    "The file holds three functions, and the second is never called. I would remove it, since the tests pass without "
    "it. The first reads the settings and falls back to a default when a key is missing, which hides mistakes.\n\n"
) * 4


def make_tool(index: int) -> Tool:
    """Six arguments. No two tools have the same schema, so none shares another's work."""
    span = {"type": "object", "properties": {"start": {"type": "integer"}, f"end_{index}": {"type": "integer"}}}
    properties = {
        f"query_{index}": {"type": "string"},
        "limit": {"type": "integer", "minimum": 1, "maximum": 100 + index},
        "order": {"enum": ["newest", "oldest", f"rank_{index}"]},
        "exact": {"type": ["boolean", "null"]},
        "labels": {"type": "array", "items": {"type": "string"}},
        "span": span,
    }
    parameters = {"type": "object", "properties": properties, "required": [f"query_{index}"]}
    return Tool.read({"name": f"search_source_{index}", "parameters": parameters})


def token_times(constraint: Constraint, tokens: list[int]) -> str:
    """Of the mask before each token and the step after it."""
    times = []
    for token in tokens:
        start = perf_counter()
        allowed = constraint.allowed()
        constraint.accept(token)
        times.append((perf_counter() - start) * 1e3)
        assert allowed[token]
    return f"median {median(times):.2f} ms, mean {mean(times):.2f}, slowest {max(times):.1f}, of {len(times)} tokens"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", type=int, default=512)
    parser.add_argument("--form", choices=FORMS, default="hermes")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    options = parser.parse_args()
    tokenizer, form = load_tokenizer(options.model), FORMS[options.form]

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False)

    start = perf_counter()
    special = tokenizer.special_ids - {tokenizer.find(tag) for tag in form.tags}
    compiler = GrammarCompiler(tokenizer.token_bytes, special, [max(special)], encode, len(tokenizer.token_bytes))
    print(f"the vocabulary, once for a model: {perf_counter() - start:.2f} s")

    chat = Chat(messages=[], tools=[make_tool(index) for index in range(options.tools)])
    for turn in ("first", "next"):
        start = perf_counter()
        constraint = compiler.compile(reply_grammar(chat, form, thinking=False, may_think=True) or "")
        print(f"{options.tools} tools ready, at the {turn} turn: {perf_counter() - start:.2f} s")

    last = options.tools - 1
    arguments = {"limit": 20, f"query_{last}": PROSE[:200], "labels": ["bug", "docs"], "span": {"start": 3}}
    call = form.blocks[0].write([(chat.tools[last].name, arguments)])
    print("in free text:", token_times(constraint, encode(PROSE)))
    print("inside a call:", token_times(constraint, encode(call)))


if __name__ == "__main__":
    main()
