from itertools import pairwise

import pytest

from kvfold.conversation.document import Document
from kvfold.conversation.turns import Conversation, Turn


def count(messages):
    return sum(len(message["content"]) for message in messages)


@pytest.mark.parametrize("max_tokens", [None, 10])
def test_turns_go_in_large_steps_and_the_system_message_and_documents_stay(max_tokens):
    conversation, prompts = Conversation("System"), []
    conversation.attach([Document("a", "First" * 20, named=False)])
    for number in range(200):
        if number == 5:
            conversation.attach([Document("b", "Second")])
        asked = f"asked {number:4}"
        conversation.make_room(asked, count, 1000, max_tokens)
        messages = conversation.messages(asked)
        assert count(messages) + 10 <= 1000
        prompts.append("".join(message["content"] for message in messages))
        conversation.turns.append(Turn(asked, f"reply {number:4}"))
    assert all(prompt.startswith("System" + "First" * 20) for prompt in prompts)
    assert all(prompt.count("Second") == 1 and "reply" in prompt for prompt in prompts[5:])
    drops = [number for number, (before, after) in enumerate(pairwise(prompts)) if not after.startswith(before)]
    assert drops[0] >= 30
    assert min(after - before for before, after in pairwise(drops)) >= 15
    assert len(conversation.turns) == 200  # all are kept for /save


def test_the_last_turn_stays_if_it_can():
    conversation = Conversation(turns=[Turn("a" * 200, "b" * 200), Turn("c" * 300, "d" * 300)])
    assert conversation.make_room("Why?", count, 1000, None) == 1
    assert conversation.make_room("e" * 500, count, 1000, None) == 1


def test_a_message_that_can_never_fit_drops_nothing():
    conversation = Conversation(turns=[Turn("a", "b")])
    assert (conversation.make_room("c" * 1000, count, 1000, None), conversation.dropped) == (0, 0)
