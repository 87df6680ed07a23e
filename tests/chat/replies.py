"""Replies as plain text, read by the parser and judged by the grammar."""

import random

import numpy as np

from kvfold.chat.constraint import GrammarCompiler
from kvfold.chat.forms import FORMS
from kvfold.chat.grammar import reply_grammar
from kvfold.chat.parser import ReplyParser
from kvfold.chat.request import Chat, Tool

TOKENS = [bytes([byte]) for byte in range(256)] + [b"<eos>", b"<eot>", b"<tool_call>", b"</think>", b'{"']
EOS = (256, 257)


def tool(name, parameters=None, **more):
    return Tool.read({"name": name, "parameters": parameters, **more})


def parse(parts, tools=(), form="hermes", **options):
    """(reasoning, content, [[name, arguments]]). A call that is not whole has a third item."""
    parser = ReplyParser(FORMS[form], tools, **options)
    pieces = [piece for part in parts for piece in parser.feed(part)] + parser.feed("", last=True)
    calls = []
    for piece in pieces:
        if piece.kind == "call":
            calls.append([piece.text, "", "cut short"])
        elif piece.kind == "arguments":
            calls[-1][1] += piece.text
        elif piece.kind == "called":
            calls[-1].pop()
    texts = ("".join(piece.text for piece in pieces if piece.kind == kind) for kind in ("reasoning", "content"))
    return *texts, calls


def compiled(form="hermes", *, thinking=False, may_think=False, encode=lambda text: list(text.encode()), **fields):
    grammar = reply_grammar(Chat(messages=[], **fields), FORMS[form], thinking=thinking, may_think=may_think)
    return grammar and GrammarCompiler(TOKENS, EOS, EOS, encode, len(TOKENS)).compile(grammar)


def accepts(constraint, text):
    constraint = constraint.copy()
    for byte in text.encode():
        if not constraint.allowed()[byte]:
            return False
        constraint.accept(byte)
    return all(constraint.allowed()[eos] for eos in EOS)


def check(constraint, good, bad):
    assert [text for text in good if not accepts(constraint, text)] == []
    assert [text for text in bad if accepts(constraint, text)] == []


def wander(constraint, start, seed, longest=10_000):
    """A random text that the grammar allows, or None if it runs too long. It leans to what ends a value."""
    rng, constraint, text = random.Random(seed), constraint.copy(), start.encode()
    for byte in text:
        constraint.accept(byte)
    ends, wanted = ['"', "'", '<|"|>', "\n</parameter>\n", "</arg_value>", "]", "}", ", ", "\\"], b""
    ends += ["</parameter>", "</function>\n</tool_call>"]
    while not (allowed := constraint.allowed())[EOS[0]]:
        assert allowed.any(), text
        if len(text) > longest:
            return None
        wanted = wanted or (rng.choice(ends).encode() if rng.random() < 0.4 else b"")
        fits = wanted and allowed[wanted[0]]
        token, wanted = (wanted[0], wanted[1:]) if fits else (int(rng.choice(np.flatnonzero(allowed))), b"")
        constraint.accept(token)
        text += TOKENS[token]
    return text.decode()
