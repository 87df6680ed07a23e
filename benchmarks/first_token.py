"""Seconds from the command `kvfold run` to its first text on a terminal, with the model already on disk.

python -m benchmarks.first_token [--model NAME] [OTHER OPTIONS OF kvfold run]
python -m benchmarks.first_token --model FILE.gguf --threads 2 --peer "llama.cpp/build/bin/llama-completion -c 4096"

The engines take turns, and get the same messages through the file's own template. kvfold's disk cache is on but empty,
unless --cached keeps it from run to run, as a user's is. kvfold does not show the tag that opens a thought, so a model
that thinks has to make a few more tokens there than in llama.cpp.
"""

import argparse
import os
import pty
import re
import shlex
import subprocess
import sys
import tempfile
from contextlib import suppress
from statistics import median
from time import perf_counter, sleep

from kvfold.cli.options import DEFAULT_MODEL

PROMPT, TOKENS = "Why is the sky blue?", "4"
_INVISIBLE = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]|\s")


def first_text(command: list[str]) -> float:
    """Standard output is a terminal, because a pipe gets no thoughts."""
    screen, terminal = pty.openpty()
    seconds, shown, start = None, b"", perf_counter()
    with tempfile.TemporaryFile() as log, open(screen, "rb", buffering=0) as output:
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=terminal, stderr=log):
            os.close(terminal)
            with suppress(OSError):  # which is how Linux says that the terminal was closed
                while piece := output.read(4096):
                    shown += piece
                    if seconds is None and _INVISIBLE.sub(b"", shown):
                        seconds = perf_counter() - start
        if seconds is None:
            log.seek(0)
            raise SystemExit(f"{shlex.join(command)} wrote no text:\n{log.read().decode(errors='replace')}")
    return seconds


def ours(options: argparse.Namespace, others: list[str], pages: str) -> list[str]:
    command = [sys.executable, "-m", "kvfold", "run", PROMPT, "--max-tokens", TOKENS, "--model", options.model]
    command += [] if "--no-kv-dir" in others else ["--kv-dir", pages]
    return [*command, *_given({"--threads": options.threads, "--system": options.system}), *others]


def peers(options: argparse.Namespace) -> list[str]:
    command = [*shlex.split(options.peer), "-m", options.model, "-p", PROMPT, "-n", TOKENS]
    return [*command, "--jinja", "-st", "--no-display-prompt", *_given({"-t": options.threads, "-sys": options.system})]


def _given(flags: dict[str, str | None]) -> list[str]:
    return [word for flag, value in flags.items() if value is not None for word in (flag, value)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--model", "-m", default=DEFAULT_MODEL)
    parser.add_argument("--threads")
    parser.add_argument("--system", help="a system message")
    parser.add_argument("--peer", help="llama.cpp's llama-completion, with any options of its own")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cached", action="store_true", help="keep kvfold's disk cache from run to run")
    parser.add_argument("--pause", type=float, default=0, help="seconds of rest before each run")
    options, others = parser.parse_known_args()

    runs: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as folder:
        for number in range(options.rounds + 1):
            commands = {"kvfold": ours(options, others, f"{folder}/{0 if options.cached else number}")}
            for name, command in (commands | ({"peer": peers(options)} if options.peer else {})).items():
                sleep(options.pause)
                runs.setdefault(name, []).append(first_text(command))
    for name, (first, *later) in runs.items():
        each = ", ".join(f"{seconds:.2f}" for seconds in later)
        print(f"{name}: {median(later):.2f} s, the median of {each}; the run before them took {first:.2f} s")
    if options.peer:
        print(f"kvfold takes {median(runs['kvfold'][1:]) / median(runs['peer'][1:]):.2f} times as long")


if __name__ == "__main__":
    main()
