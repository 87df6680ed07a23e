import sys

import pytest

from kvfold.cli.reply import show
from kvfold.cli.terminal import note, progress_bars
from kvfold.engine import Chunk


@pytest.mark.parametrize("terminal", [True, False])
def test_bars_go_only_to_a_terminal_and_give_the_cursor_back(capsys, monkeypatch, terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("TERM", "xterm")
    with progress_bars() as progress:
        progress("[bold]prefill", 1, 4)
    out, err = capsys.readouterr()
    assert out == ""
    assert ("[bold]prefill" in err and "25%" in err and "\x1b[?25h" in err) if terminal else err == ""


@pytest.mark.parametrize(("terminal", "shown"), [(True, "a\\x1b[2J\tb\n"), (False, "a\x1b[2J\tb\n")])
def test_a_reply_cannot_drive_the_terminal_but_is_piped_as_it_is(capsys, monkeypatch, terminal, shown):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    show((chunk for chunk in [Chunk("", [5], completion=object(), content="a\x1b[2J\tb")]), [], markdown=False)
    assert capsys.readouterr().out == shown


@pytest.mark.parametrize(("terminal", "shown"), [(True, "\x1b[2mwhy\x1b[0m\n\nyes\n"), (False, "yes\n")])
def test_a_thought_is_dimmed_and_never_piped(capsys, monkeypatch, terminal, shown):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    chunks = [Chunk("<think>why", [5], reasoning="why"), Chunk("</think>yes", [6], completion=object(), content="yes")]
    show((chunk for chunk in chunks), [], markdown=False)
    assert capsys.readouterr().out == shown


@pytest.mark.parametrize("terminal", [True, False])
def test_markdown_is_drawn_only_on_a_terminal(capsys, monkeypatch, terminal):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    show((chunk for chunk in [Chunk("", [5], completion=object(), content="**yes**")]), [])
    out = capsys.readouterr().out
    assert "\x1b[1myes" in out and "*" not in out if terminal else out == "**yes**\n"


def test_the_bytes_of_a_name_that_is_not_utf8_are_spelled_out(capsys):
    note("caf\udce9.txt")
    assert capsys.readouterr().err == "caf\\xe9.txt\n"
