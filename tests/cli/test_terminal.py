import sys

import pytest

from kvfold.cli.reply import show
from kvfold.cli.terminal import progress_bars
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
    show((chunk for chunk in [Chunk("a\x1b[2J\tb", [5], completion=object())]), [])
    assert capsys.readouterr().out == shown
