import io
import json
import re
import shutil
import sys
from contextlib import nullcontext
from datetime import datetime, timedelta

import pytest

from kvfold import Chunk
from kvfold.engine.core import Engine
from tests.server.scripted_model import save_scripted_model
from tests.tiny_models import CHAT_TEMPLATE, TEXT, save_tiny_model, save_tiny_tokenizer


@pytest.fixture
def chat(kvfold, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *args, stdin: kvfold("chat", "-m", tiny, "--max-tokens", 6, "--no-kv-dir", *args, stdin=stdin)


class Keyboard(io.StringIO):
    """Messages as the prompt gives them. test_keyboard.py has the real prompt."""

    def __init__(self, monkeypatch, *messages):
        super().__init__()
        self.messages, self.drafts = iter(messages), []
        monkeypatch.setattr("kvfold.cli.keyboard.keyboard", lambda completer: nullcontext(self.prompt))

    def prompt(self, draft):
        self.drafts.append(draft)
        return next(self.messages, None)

    def isatty(self):
        return True


def test_turns_build_on_each_other_until_cleared(chat, asked, tmp_path):
    (tmp_path / "doc").write_text("Doc\n")
    script = b"one\r\n\r\ntwo\r\n/clear\r\nthree\r\n/exit\r\nnever\r\n"
    outcome = chat("--system", "S", "--file", tmp_path / "doc", stdin=script)
    reply = asked[1][2]
    assert asked == [["S", "Doc\n\none"], ["S", "Doc\n\none", reply, "two"], ["S", "Doc\n\nthree"]]
    assert reply
    assert outcome.out.startswith(reply + "\n")
    assert (outcome.status, outcome.err.count("tokens/s")) == (0, 3)


def test_a_turn_that_does_not_fit_comes_back_at_the_keyboard_and_is_fatal_in_a_script(chat, asked, monkeypatch):
    keyboard = Keyboard(monkeypatch, "one", "~" * 200, "two")
    outcome = chat("--max-context", 128, stdin=keyboard)
    assert (outcome.status, asked[2][::2], keyboard.drafts) == (0, ["one", "two"], ["", "", "~" * 200, ""])
    assert "and the context is 128" in outcome.err
    chat("--max-context", 128, stdin=b"~" * 200).assert_refused("128")


@pytest.mark.parametrize(("error", "line"), [(KeyboardInterrupt, "[stopped]"), (MemoryError, "error: MemoryError")])
@pytest.mark.parametrize("said", ["Half a", ""])
def test_a_reply_that_ends_early_keeps_what_was_said(chat, asked, monkeypatch, error, line, said):
    def interrupt(self, prompt, options):
        monkeypatch.setattr(Engine, "stream", stream)
        yield Chunk(said, [5], content=said)
        raise error

    stream = Engine.stream
    monkeypatch.setattr(Engine, "stream", interrupt)
    keyboard = Keyboard(monkeypatch, "one", "two")
    outcome = chat(stdin=keyboard)
    assert (outcome.status, line in outcome.err) == (0, True)
    assert (asked[1], keyboard.drafts[1]) == ((["one", said, "two"], "") if said else (["two"], "one"))


def test_an_unknown_command_at_the_keyboard_is_not_asked(chat, asked, monkeypatch):
    outcome = chat(stdin=Keyboard(monkeypatch, "/quit", "/help", "/etc/hosts?", "/clear", "/save x\nWhat is that?"))
    assert (asked, outcome.err.count("/exit")) == ([["/etc/hosts?"], ["/save x\nWhat is that?"]], 2)


@pytest.mark.parametrize("limit", [("--max-context", 192), ("--kv-memory", "50kB")])
def test_a_full_context_loses_its_oldest_turns(chat, asked, tmp_path, limit):
    (tmp_path / "doc").write_text("Doc")
    script = "".join(f"{number}\n" for number in range(16))
    outcome = chat(*limit, "--system", "S", "--file", "doc", stdin=script.encode())
    gone = sum(map(int, re.findall(r"dropped the oldest (\d+) turn", outcome.err)))
    assert (outcome.status, outcome.err.count("reply: "), gone > 0) == (0, 16, True)
    assert asked[-1][:2] == ["S", f"Doc\n\n{gone}"]


def test_a_file_joins_the_next_message_unless_it_cannot_fit(chat, asked, tmp_path, monkeypatch):
    (tmp_path / "my notes").write_text("Notes")
    (tmp_path / "long").write_text("~" * 300)
    typed = "one", "/file long", "/file missing", "/file my notes", r"/file my\ notes", "two", "/clear", "three"
    outcome = chat("--max-context", 256, stdin=Keyboard(monkeypatch, *typed))
    notes = '<file name="my notes">\nNotes\n</file>\n\n'
    assert (asked[1][::2], asked[2]) == (["one", notes + "two"], [notes + "three"])
    assert all(line in outcome.err for line in ("long 300 (100%)", "cannot read missing", "in the chat already"))


def test_a_resumed_chat_goes_on_as_if_it_had_never_ended_and_from_its_pages(kvfold, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tiny.parent)
    first = f"{TEXT}\n/save {tmp_path}/chat.json\ntwo\n".encode()
    whole = kvfold("chat", "-m", tiny.name, "--kv", "int4", "--system", "S", "--max-tokens", 6, stdin=first)
    monkeypatch.chdir(tmp_path)
    resumed = kvfold("chat", "--resume", "chat.json", "--max-tokens", 6, stdin=b"two\n/save\n/clear\n/save\n")
    assert whole.out.endswith("\n" + resumed.out)
    assert re.search(r"\(\d+ cached\).*int4 cache", resumed.err)
    assert [len(json.loads(file.read_text())["messages"]) for file in sorted(tmp_path.glob("chat*.json"))] == [1, 5]
    other = kvfold("chat", "--resume", "chat.json", "--kv", "int8", "--max-tokens", 1, stdin=b"three")
    assert "int8 cache" in other.err
    assert "cached" not in other.err


@pytest.mark.parametrize("other", [(), ("-m", "copy")])
def test_a_chat_that_stores_nothing_still_stores_nothing_when_it_is_resumed(chat, kvfold, tiny, tmp_path, other):
    shutil.copytree(tiny, tmp_path / "copy")
    chat(stdin=f"{TEXT}\n/save chat.json\n".encode())
    assert kvfold("chat", "--resume", "chat.json", "--max-tokens", 6, *other, stdin=b"two").status == 0
    assert not list(tmp_path.rglob("*.page"))
    kvfold("chat", "--resume", "chat.json", "--max-tokens", 6, "--kv-dir", "mine", stdin=b"two\n/save")
    kvfold("chat", "--resume", "chat.json", "--max-tokens", 6, stdin=TEXT.encode())
    assert {page.relative_to(tmp_path).parts[0] for page in tmp_path.rglob("*.page")} == {"mine"}


def test_saving_over_a_different_chat_asks_first(chat, tmp_path, monkeypatch):
    def saved():
        return [message["content"] for message in json.loads((tmp_path / "a.json").read_text())["messages"][::2]]

    chat(stdin=b"one\n/save a.json\ntwo\n/save ./a.json")
    assert "holds a different chat" in chat(stdin=b"other\n/save a.json").err
    assert "Replace it?" in chat(stdin=Keyboard(monkeypatch, "other", "/save a.json", "")).err
    assert saved() == ["one", "two"]
    chat(stdin=Keyboard(monkeypatch, "other", "/save a.json", "y"))
    assert saved() == ["other"]


def test_a_chat_keeps_its_date_and_run_says_when_the_date_cost_it_the_cache(kvfold, tmp_path, monkeypatch):
    class Tomorrow(datetime):
        @classmethod
        def now(cls):
            return datetime.now() + timedelta(1)

    monkeypatch.chdir(tmp_path)
    save_tiny_tokenizer(save_tiny_model(tmp_path / "m"), "{{ strftime_now('%d %B') }}" + CHAT_TEMPLATE)
    (tmp_path / "doc").write_text(TEXT.upper() * 3)
    run = "run", "Why?", "-m", "m", "--max-tokens", 6, "--file", "doc"
    kvfold("chat", "-m", "m", "--max-tokens", 6, stdin=f"{TEXT}\n/save chat.json".encode())
    assert "holds the date" not in kvfold(*run).err
    for module in ("models.text.template", "cli.run", "conversation.turns"):
        monkeypatch.setattr(sys.modules[f"kvfold.{module}"], "datetime", Tomorrow)
    assert "cached)" in kvfold("chat", "--resume", "chat.json", "--max-tokens", 6, stdin=b"two").err
    assert ["holds the date" in kvfold(*run).err for _ in range(2)] == [True, False]


def test_thinking_is_switched_by_flags_and_by_a_command_and_is_saved(kvfold, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = {"@on": ["<think>a", " b1", " c1", "</think>Thought."], "@off": ["Quick."], "\n\n": ["Hurried."]}
    save_scripted_model(tmp_path / "m", lines, "{{ '@off' if enable_thinking is false else '@on' }}")

    def said(*args, stdin=b""):
        return kvfold(*args, "-m", "m", "--temperature", 0, stdin=stdin).out.split()

    flags = (), ("--think",), ("--no-think",), ("--thinking-budget", 1)
    assert [said("run", "hi", *each) for each in flags] == [["Thought."], ["Thought."], ["Quick."], ["Hurried."]]
    script = b"a\n/think\nb\n/think high\nc\n/think off\n/save chat.json"
    assert said("chat", stdin=script) == ["Thought.", "Quick.", "Thought."]
    assert said("chat", "--resume", "chat.json", stdin=b"d") == ["Quick."]
    assert said("chat", "--resume", "chat.json", "--think", stdin=b"d") == ["Thought."]
    cut = kvfold("run", "hi", "-m", "m", "--temperature", 0, "--max-tokens", 2)
    assert (cut.status, cut.out.strip()) == (1, "")
    assert "no answer: the reply reached --max-tokens first, while the model was thinking" in cut.err
