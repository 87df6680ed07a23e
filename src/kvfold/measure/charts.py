"""The charts of `eval` and `bench`."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from kvfold.errors import KvfoldError
from kvfold.extras import needs_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from kvfold.measure.accuracy import Accuracy
    from kvfold.measure.speed import Speed

_SUFFIXES = ".png", ".svg", ".pdf"
_STYLE = {
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 11,
    "grid.color": "#e6e6e6",
    "legend.fontsize": 9,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "kvfold",  # the same figures give the same file
    "text.parse_math": False,  # a model's name may hold dollar signs
}


def check_chart(path: Path) -> None:
    """Refuse now what `chart` would refuse after minutes of measuring."""
    if path.suffix.lower() not in _SUFFIXES:
        raise KvfoldError(f"cannot draw {path}: its name must end in one of {', '.join(_SUFFIXES)}")
    if not path.parent.is_dir():
        raise KvfoldError(f"cannot draw {path}: there is no folder {path.parent}")
    with needs_extra("plot"):
        import matplotlib  # noqa: F401


@contextmanager
def chart(path: Path, panels: int = 1, title: str = "") -> Iterator[list["Axes"]]:
    """Give a row of panels to draw on, and save them."""
    check_chart(path)
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(3 + 5 * panels, 4.8), dpi=130, layout="constrained")
        if title:
            figure.suptitle(title)
        yield list(figure.subplots(1, panels, squeeze=False)[0])
        figure.savefig(path, metadata={"Date": None} if path.suffix.lower() == ".svg" else None)


def draw_accuracy(rows: list["Accuracy"], title: str, path: Path) -> None:
    """Each candidate's KL, and beside it the passkeys that it and the reference (the first row) found."""
    places = range(len(rows))
    with chart(path, 2 if rows[0].passkeys else 1, title) as panels:
        labels = [f"{row.weights} weights, {row.kv} cache\n{row.bytes_per_token / 1e3:,.1f} kB a token" for row in rows]
        bars = panels[0].barh(places, [row.kl for row in rows], height=0.6, color="#2b6cb0")
        panels[0].bar_label(bars, [" reference", *(f" {row.kl:.2g}" for row in rows[1:])])
        panels[0].set_yticks(places, labels, fontsize=min(9, 72 / len(rows)))
        panels[0].set(xlabel="KL from the reference (lower is better)", ylim=(len(rows) - 0.5, -0.5), xmargin=0.15)
        panels[0].grid(False, axis="y")
        for axes in panels[1:]:
            found = [list(row.passkeys.values()) for row in rows]
            axes.imshow(found, cmap="RdYlBu", vmin=-0.4, vmax=1.4, aspect="auto")
            for y, shares in enumerate(found):
                for x, share in enumerate(shares):
                    axes.text(x, y, f"{share:.0%}", ha="center", va="center")
            axes.set_xticks(range(len(found[0])), [f"{depth}%" for depth in rows[0].passkeys])
            axes.set(xlabel="passkeys found, by their depth in the prompt", yticks=[])
            axes.grid(False)


def draw_speed(rows: list["Speed"], title: str, path: Path) -> None:
    """Decode and prefill against depth, or against the batch if there is only one depth."""
    by_depth = len({row.depth for row in rows}) > 1

    def series(row: "Speed") -> str:
        return f"{row.weights} weights, {row.kv} cache, " + (f"batch {row.batch}" if by_depth else f"depth {row.depth}")

    with chart(path, 2, title) as panels:
        for label, group in groupby(sorted(rows, key=series), key=series):
            points = sorted((r.depth if by_depth else r.batch, r.decode, r.prefill) for r in group)
            places, *rates = zip(*points, strict=True)
            for axes, rate in zip(panels, rates, strict=True):
                axes.plot(places, rate, "o-", label=label, markersize=4)
        for axes, name in zip(panels, ("decode", "prefill"), strict=True):
            axes.set(title=name, xlabel="depth in tokens" if by_depth else "batch", ylabel="tokens a second")
            axes.set_ylim(0, 1.08 * axes.get_ylim()[1])
        panels[0].legend()
