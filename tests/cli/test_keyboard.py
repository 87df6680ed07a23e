"""The chat in a real pseudo-terminal."""

import json
import os
import signal
import sys
import time
from contextlib import closing, suppress

import pexpect
import pytest
from prompt_toolkit.completion import CompleteEvent
from prompt_toolkit.document import Document

from kvfold.cli.keyboard import CommandCompleter
from kvfold.cli.session import COMMANDS, WITH_PATHS
from tests.cli.screen import COLUMNS, LINES, Screen
from tests.tiny_models import TEXT, save_tiny_model

ENTER, TAB, UP, ALT_ENTER, CTRL_C, CTRL_D = "\r", "\t", "\x1b[A", "\x1b\r", "\x03", "\x04"
PATIENCE = 120  # seconds, for a busy machine


def pasted(text):
    return "\x1b[200~" + text.replace("\n", "\r") + "\x1b[201~"


class Terminal:
    def __init__(self, folder, *args, **env):
        self.child = pexpect.spawn(
            sys.executable,
            ["-m", "kvfold", "chat", *map(str, args)],
            cwd=folder,
            env=os.environ | {"TERM": "xterm", "PYTHONUTF8": "1", "XDG_CACHE_HOME": str(folder / "cache")} | env,
            encoding="utf-8",
            dimensions=(LINES, COLUMNS),
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background test run ignores it
        )
        self.screen, self.output = Screen(), ""
        self.screen.write_process_input = self.child.send  # the prompt asks where the cursor is

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, self.text()
            with suppress(pexpect.TIMEOUT):
                self.output += (data := self.child.read_nonblocking(1 << 16, 1))
                self.screen.feed(data)

    def text(self):
        return "\n".join(self.screen.shown())

    def type(self, keys, then="", prompt=">"):
        """Wait for one more `then` on the screen, and for a last line that is `prompt`."""
        before = self.text().count(then)
        self.child.send(keys)
        self.until(lambda: (not then or self.text().count(then) > before) and self.screen.shown()[-1] == prompt)

    def leave(self, keys):
        self.child.send(keys)
        self.child.expect(pexpect.EOF, PATIENCE)
        self.output += self.child.before
        return self.child.wait()

    def close(self):
        self.child.close(force=True)


def test_a_chat_is_typed_pasted_saved_and_resumed(tmp_path):
    model = save_tiny_model(tmp_path / "model", max_position_embeddings=10**6, eos_token_id=None)
    (model / "chat_template.jinja").write_text("{% for message in messages %}{{ message.content }}\n{% endfor %}")
    (model / "tokenizer_config.json").write_text("{}")  # with no EOS, only --max-tokens or Ctrl-C ends a reply
    (tmp_path / "notes.txt").write_text(TEXT)
    with closing(Terminal(tmp_path, "-m", model, "--threads", 1, "--max-tokens", 4)) as terminal:
        terminal.until(lambda: "\x1b[?2004h" in terminal.output)
        terminal.type(pasted("  early\n/exit\n\npaste"), prompt="  paste")  # while the model loads
        terminal.type(ENTER, "tokens/s")
        terminal.type("/fi" + TAB, prompt="> /file")
        terminal.type("no" + TAB, prompt="> /file notes.txt")
        terminal.type(ENTER, "added notes.txt")
        terminal.type("one" + ALT_ENTER + "two" + ENTER, "tokens/s")
        terminal.type("cleared", prompt="> cleared")
        terminal.type(CTRL_C)
        terminal.type(UP, prompt="> cleared")
        terminal.type(ENTER, "tokens/s")
        terminal.type("/save no/chat" + ENTER, "cannot write", prompt="> /save no/chat")
        terminal.type("\b" * 7 + "chat.json" + ENTER, "--resume chat.json")
        assert terminal.leave(CTRL_D) == 0
        assert terminal.output.rfind("\x1b[?2004l") > terminal.output.rfind("\x1b[?2004h")
    messages = json.loads((tmp_path / "chat.json").read_text())["messages"]
    assert [message["content"] for message in messages[::2]] == ["  early\n/exit\n\npaste", "one\ntwo", "cleared"]

    with closing(Terminal(tmp_path, "--resume", "chat.json", "--threads", 1)) as terminal:
        terminal.type("", "resumed 3 turns and 1 document")
        assert "> cleared" in terminal.screen.shown()
        terminal.child.send("go on" + ENTER)
        terminal.until(lambda: len(terminal.text().partition("> go on")[2]) > 2 * COLUMNS)
        terminal.type(CTRL_C, "[stopped]")
        terminal.type("/save" + ENTER, "--resume chat.json")
        assert terminal.leave("/exit" + ENTER) == 0
    resumed = json.loads((tmp_path / "chat.json").read_text())["messages"]
    assert resumed[:7] == [*messages, {"role": "user", "content": "go on"}]
    assert resumed[7]["content"]


def test_with_no_model_named_those_that_run_are_offered(tmp_path):
    for name in ("first", "second", "broken"):
        save_tiny_model(tmp_path / ".lmstudio/models/maker" / name)
    (tmp_path / ".lmstudio/models/maker/broken/config.json").write_text('{"model_type": "unknown"}')
    places = {"HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub"), "OLLAMA_MODELS": str(tmp_path)}
    with closing(Terminal(tmp_path, "--threads", 1, "--max-tokens", 2, **places)) as terminal:
        terminal.type("", "Which model?")
        assert "2  ~/.lmstudio/models/maker/second" in terminal.text()
        assert "broken" not in terminal.text()
        for unclear in ("3", "maker"):
            terminal.type(unclear + ENTER, "Which model?")
        terminal.type("2" + ENTER, "[~/.lmstudio/models/maker/second |")
        terminal.type("Hello" + ENTER, "reply:")
        assert terminal.leave(CTRL_D) == 0


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("/c", ["/clear"]), ("/file ~/my ", ["docs/", "notes"]), ("/save ~/my n", ["otes"]), ("my ", []), ("", [])],
)
def test_commands_and_paths_complete(tmp_path, monkeypatch, typed, offered):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "my docs").mkdir()
    (tmp_path / "my notes").touch()
    completions = CommandCompleter(COMMANDS, WITH_PATHS).get_completions(Document(typed), CompleteEvent())
    assert [each.text for each in completions] == offered
