"""`kvfold chat`."""

import sys
from collections.abc import Iterator
from contextlib import suppress

from kvfold.cli.options import LlmOptions
from kvfold.cli.reply import Files, Sampling, System, closing_line, opening, question, read_documents, show
from kvfold.cli.terminal import note, progress_bars
from kvfold.cli.text import STDIN, read_text
from kvfold.errors import ContextLengthError, KvfoldError

_HELP = "Ctrl-C stops a reply, /clear starts afresh, and /exit or Ctrl-D leaves."


def chat(options: LlmOptions, sampling: Sampling, files: Files = None, system: System = None) -> None:
    """Talk with a model, a line a turn. /clear starts afresh, and /exit or Ctrl-D leaves."""
    if STDIN in (files or ()):
        raise KvfoldError("chat reads your messages from standard input, so --file cannot be -")
    documents = read_documents(files)
    interactive = sys.stdin.isatty()
    lines = _typed() if interactive else read_text(STDIN).split("\n")

    from kvfold.engine import LLM

    with progress_bars() as progress, LLM(**options.arguments(), progress=progress) as llm:
        turns: list[dict[str, str]] = []
        for line in filter(None, map(str.strip, lines)):
            if line == "/exit":
                return
            if line == "/clear":
                turns.clear()
                continue
            if interactive and line.startswith("/") and line[1:].isalpha():  # such as /help or /quit
                note(_HELP)
                continue
            asked = question(() if turns else documents, line)
            shown: list[str] = []
            try:
                stream = llm.chat([*opening(system), *turns, asked], stream=True, **sampling.arguments())
                note(closing_line(show(stream, shown), llm))
            except (KeyboardInterrupt, ContextLengthError) as error:
                if not interactive:
                    raise
                progress("prefill", 0, 0)  # takes down the bar of a prompt that was cut short
                note("[stopped]" if isinstance(error, KeyboardInterrupt) else f"error: {error}. /clear starts afresh")
            if shown:
                turns += [asked, {"role": "assistant", "content": "".join(shown)}]


def _typed() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 (importing it gives `input` line editing and a history)
    note(_HELP)
    with suppress(EOFError):
        while True:
            yield input("> " if sys.stdout.isatty() else "")
    note("")
