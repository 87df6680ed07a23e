"""The command line: a file for each command. Commands import PyTorch inside their bodies, so that help is instant."""

import io
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from kvfold import __version__
from kvfold.cli.bench import bench
from kvfold.cli.cache import cache
from kvfold.cli.chat import chat
from kvfold.cli.convert import convert
from kvfold.cli.eval import eval_
from kvfold.cli.flags import with_flags
from kvfold.cli.info import info
from kvfold.cli.models import models
from kvfold.cli.options import expand_groups
from kvfold.cli.plan import plan
from kvfold.cli.pull import pull
from kvfold.cli.run import run
from kvfold.cli.serve import serve
from kvfold.cli.terminal import note
from kvfold.errors import KvfoldError

COMMANDS = (run, chat, serve, pull, models, eval_, bench, plan, convert, cache, info)

app = typer.Typer(
    help="Run language models at long context, from a low-bit paged KV cache.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # it would print local variables, and those hold prompts and keys
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in COMMANDS:
    app.command(command.__name__.removesuffix("_"))(expand_groups(command))


def _show_version(asked: bool) -> None:
    if asked:
        print(f"kvfold {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", metavar="", help="Show the version.", callback=_show_version)] = False,
) -> None:
    pass


def main(args: Sequence[str] | None = None) -> None:
    """Run a command and exit: with 1 for bad input, 2 for bad usage and 130 for Ctrl-C."""
    sys.stdin = sys.stdin or io.TextIOWrapper(io.BufferedReader(io.BytesIO()))  # Python leaves None if it is closed
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a reply must survive a locale that cannot spell it
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
        try:
            app(args, prog_name="kvfold")
        except (KvfoldError, OSError) as error:
            note(f"error: {with_flags(error)}")
            sys.exit(1)
