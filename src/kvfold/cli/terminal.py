"""What commands show besides their results. It all goes to standard error, so that results can be piped."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from kvfold.cache.sizes import format_size

# Control characters in a model's reply or a file's name could drive the terminal. Tab and newline are text.
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\t\n"}
_CONTROLS |= {0xDC00 + byte: f"\\x{byte:02x}" for byte in range(128, 256)}  # the bytes of a name that is not UTF-8
_MOST_SHARES = 10


def printable(text: str) -> str:
    """The text, with control characters spelled out."""
    return text.translate(_CONTROLS)


def dimmed(text: str) -> str:
    """The text for a terminal, in a faint colour unless the user has turned colours off."""
    from rich.console import Console
    from rich.style import Style

    console = Console()
    return printable(text) if console.no_color or console.is_dumb_terminal else Style(dim=True).render(printable(text))


def note(message: str) -> None:
    """Write one line."""
    print(printable(" ".join(message.splitlines())), file=sys.stderr, flush=True)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def shares(sizes: Iterable[tuple[str, int]]) -> str:
    """Each name with its size and its share of the whole, the largest first."""
    ranked = sorted(sizes, key=lambda each: -each[1])
    total = max(1, sum(count for _, count in ranked))
    if len(rest := ranked[_MOST_SHARES:]) > 1:
        ranked[_MOST_SHARES:] = [(f"the other {len(rest):,} files", sum(count for _, count in rest))]
    return ", ".join(f"{name} {count:,} ({count / total:.0%})" for name, count in ranked)


@contextmanager
def progress_bars() -> Iterator[Callable[[str, int, int], None]]:
    """Give a callback `(stage, done, total)` that draws a bar for each unfinished stage, if there is a terminal."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn

    stage, amount = (TextColumn(f"{{task.{field}}}", markup=False) for field in ("description", "fields[amount]"))
    columns = stage, BarColumn(), TaskProgressColumn(), amount, TimeRemainingColumn()
    console = Console(stderr=True)
    bars = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    tasks: dict[str, TaskID] = {}

    def report(stage: str, done: int, total: int) -> None:
        if done < total and console.is_terminal:
            if stage not in tasks:
                tasks[stage] = bars.add_task(printable(stage), total=total, completed=done, amount="")
                bars.start()
            speed = next(task.speed for task in bars.tasks if task.id == tasks[stage])
            amount = f"{format_size(done)} of {format_size(total)}" + (f" at {format_size(speed)}/s" if speed else "")
            bars.update(tasks[stage], completed=done, total=total, amount=amount if stage == "download" else "")
        elif stage in tasks:
            bars.remove_task(tasks.pop(stage))
            if not tasks:
                bars.stop()  # frees the line for whatever the command prints next

    try:
        yield report
    finally:
        if tasks:
            bars.stop()
