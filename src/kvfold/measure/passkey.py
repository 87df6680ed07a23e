"""Prompts that hide a number in filler and then ask for it, to see whether a cache still holds distant tokens."""

import random
from dataclasses import dataclass

from kvfold.errors import KvfoldError
from kvfold.models import Tokenizer

DEPTHS = (0, 25, 50, 75, 100)  # per cent of the filler that comes before the key
ANSWER_TOKENS = 8

_OPENING = "Somewhere in this log is a pass key. Find it and remember it.\n\n"
_FILLER = " The tide comes in. The boats go out. The gulls circle the pier. Evening falls on the town."
_KEY = " The pass key is {0}. Remember that {0} is the pass key."
_QUESTION = "\n\nWhat is the pass key? The pass key is"


@dataclass(frozen=True)
class Passkey:
    depth: int
    key: str
    prompt: list[int]


def passkeys(tokenizer: Tokenizer, context: int, count: int) -> list[Passkey]:
    """`count` prompts for each depth, which with their answers nearly fill the context."""
    opening = tokenizer.encode(_OPENING)
    filler, question = (tokenizer.encode(text, add_special_tokens=False) for text in (_FILLER, _QUESTION))
    draw = random.Random(0)
    trials = []
    for depth in DEPTHS * count:
        key = str(draw.randrange(10_000, 100_000))
        hidden = tokenizer.encode(_KEY.format(key), add_special_tokens=False)
        fixed = len(opening) + len(hidden) + len(question) + ANSWER_TOKENS
        repeats = (context - fixed) // len(filler)
        if repeats < 1:
            raise KvfoldError(
                f"a passkey needs a context of {fixed + len(filler)} tokens, not {context}: --passkeys 0 skips them"
            )
        before = round(repeats * depth / 100)
        trials.append(Passkey(depth, key, opening + filler * before + hidden + filler * (repeats - before) + question))
    return trials
