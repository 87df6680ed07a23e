import io

import pytest

from kvfold import LLM


class Keyboard(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def asked(monkeypatch):
    """The contents of each conversation that reaches the model."""
    conversations, chat = [], LLM.chat

    def record(self, messages, **options):
        conversations.append([message["content"] for message in messages])
        return chat(self, messages, **options)

    monkeypatch.setattr(LLM, "chat", record)
    return conversations


@pytest.fixture
def chat(kvfold, tiny):
    return lambda *args, stdin: kvfold("chat", "-m", tiny, "--max-tokens", 6, "--no-kv-dir", *args, stdin=stdin)


def test_turns_build_on_each_other_until_cleared(chat, asked, tmp_path):
    (tmp_path / "doc").write_text("Doc\n")
    script = b"one\r\n\r\ntwo\r\n/clear\r\nthree\r\n/exit\r\nnever\r\n"
    outcome = chat("--system", "S", "--file", tmp_path / "doc", stdin=script)
    reply = asked[1][2]
    assert asked == [["S", "Doc\n\none"], ["S", "Doc\n\none", reply, "two"], ["S", "Doc\n\nthree"]]
    assert reply
    assert outcome.out.startswith(reply + "\n")
    assert (outcome.status, outcome.err.count("tokens/s")) == (0, 3)


def test_a_turn_that_does_not_fit_is_dropped_at_the_keyboard_and_fatal_in_a_script(chat, asked):
    script = f"{'~' * 200}\nshort\n"
    outcome = chat("--max-context", 128, stdin=Keyboard(script))
    assert (outcome.status, asked[1]) == (0, ["short"])
    assert "128" in outcome.err
    chat("--max-context", 128, stdin=script.encode()).assert_refused("128")


def test_ctrl_c_stops_a_reply_and_keeps_what_was_said(chat, asked, monkeypatch):
    def interrupt(self, prompt, options, **more):
        monkeypatch.setattr(LLM, "_stream", stream)
        yield type("Chunk", (), {"text": "Half a"})
        raise KeyboardInterrupt

    stream = LLM._stream
    monkeypatch.setattr(LLM, "_stream", interrupt)
    outcome = chat(stdin=Keyboard("one\ntwo\n"))
    assert (outcome.status, asked[1]) == (0, ["one", "Half a", "two"])


def test_an_unknown_command_at_the_keyboard_is_not_asked(chat, asked):
    outcome = chat(stdin=Keyboard("/quit\n/etc/hosts?\n"))
    assert (asked, outcome.err.count("/exit")) == ([["/etc/hosts?"]], 2)
