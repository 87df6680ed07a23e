import io
import sys
from dataclasses import dataclass

import pytest

from kvfold.cli import main
from kvfold.engine.chats import Chats
from tests.tiny_models import save_tiny_model


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def assert_refused(self, *causes):
        """One line that names the cause, nothing on standard output, and a status of 1."""
        assert (self.status, self.out) == (1, "")
        assert self.err.startswith("error: ")
        assert self.err.count("\n") == 1
        assert all(cause in self.err for cause in causes), self.err


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def asked(monkeypatch):
    """The contents of each conversation that reaches the model."""
    conversations, prompt = [], Chats.prompt

    def record(self, chat, **options):
        conversations.append([message["content"] for message in chat.messages])
        return prompt(self, chat, **options)

    monkeypatch.setattr(Chats, "prompt", record)
    return conversations


@pytest.fixture
def kvfold(capsys, monkeypatch, tmp_path):
    """Run a command in this process, with its own user's cache folder."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))

    def run(*args, stdin=b""):
        if isinstance(stdin, bytes):
            stdin = io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin)))
        monkeypatch.setattr(sys, "stdin", stdin)
        with pytest.raises(SystemExit) as stopped:
            main([str(arg) for arg in args])
        return Outcome(stopped.value.code, *capsys.readouterr())

    return run
