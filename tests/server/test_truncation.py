import random
from itertools import pairwise

import pytest

from kvfold.chat.request import Chat
from kvfold.server.truncation import truncated

CONTEXT = 8000


def encode(chat):
    """A token for each character."""
    return "".join(f"{message['role']}{message['content']}" for message in chat.messages)


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def round_of(number, size):
    """Two calls, with a word from the user between their results."""
    ids = f"a{number}", f"b{number}"
    first, second = (say("tool", "r" * size, tool_call_id=id) for id in ids)
    calls = [{"id": id, "function": {"name": "f"}} for id in ids]
    return [say("assistant", str(number), tool_calls=calls), second, *[say("user", "Task")] * (number % 7 == 3), first]


def kept(messages, max_tokens=None, count=encode):
    return truncated(Chat(messages=messages), count, CONTEXT, max_tokens).messages


def test_a_chat_that_leaves_room_for_the_reply_is_whole():
    messages = [say("user", "a" * 7500), say("assistant", "b"), say("user", "c")]
    assert (kept(messages, 100), kept(messages)) == (messages, messages[2:])


def test_a_last_turn_that_leaves_little_room_keeps_what_fits_and_one_too_long_is_left_to_be_refused():
    start = [say("user", "a"), say("assistant", "b")]
    assert len(kept([*start, say("user", "c" * 7500)])) == 3
    assert kept([*start, say("user", "c" * 9000)]) == [say("user", "c" * 9000)]


@pytest.mark.parametrize("agent", [False, True])
def test_a_growing_chat_keeps_its_instructions_and_whole_rounds_and_seldom_moves_its_cut(agent):
    draw, prompts = random.Random(0), []
    messages = [say("system", "Be brief."), say("user", "Task"), say("system", "Be kind.")]
    for number in range(300):
        size = draw.randrange(10, 100)
        messages += round_of(number, size) if agent else [say("assistant", "a" * size), say("user", f"{number:99}")]
        left = kept(messages)
        prompts.append(encode(Chat(messages=left)))
        assert [each["content"] for each in left if each["role"] == "system"] == ["Be brief.", "Be kind."]
        assert left[-1] is messages[-1]
        assert next(each for each in left if each["role"] != "system")["role"] == "user"
        calls = {call["id"] for each in left for call in each.get("tool_calls", ())}
        assert calls == {each["tool_call_id"] for each in left if each["role"] == "tool"}
        assert len(prompts[-1]) <= CONTEXT * 7 / 8
        assert len(left) == len(messages) or len(prompts[-1]) > CONTEXT * 0.4
    assert 5 < sum(not later.startswith(earlier) for earlier, later in pairwise(prompts)) < 30


def test_ten_thousand_messages_are_read_only_a_few_times():
    messages, read = [say("user", "a"), say("assistant", "b")] * 5000, []
    assert len(kept(messages, count=lambda chat: read.append(len(chat.messages)) or encode(chat))) < 1000
    assert sum(read) < 4 * len(messages)
