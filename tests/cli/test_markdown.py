import io
import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from kvfold.cli import markdown
from tests.cli.screen import COLUMNS, LINES, Screen


@pytest.fixture(autouse=True)
def _every_frame(monkeypatch):
    monkeypatch.setattr(markdown, "_FRAME_SECONDS", 0)
    monkeypatch.setattr(markdown, "_WAIT_PER_DRAW", 0)
    monkeypatch.setenv("TERM", "xterm")


def written(text, step, *, finish=True):
    file = io.StringIO()
    stream = markdown.MarkdownStream(Console(file=file, force_terminal=True, width=COLUMNS, height=LINES))
    for start in range(0, len(text), step):
        stream.write(text[start : start + step])
    before = file.getvalue()
    stream.finish()
    return file.getvalue() if finish else before


def seen(text, step, **options):
    screen = Screen()
    screen.feed(written(text, step, **options).replace("\n", "\r\n"))
    return screen.shown()


@pytest.mark.parametrize("step", [1, 7, 1000])
def test_a_reply_looks_the_same_however_it_arrives(step):
    text = "## Plan\nOne **bold**\nline.\n\n1. a\n\n1. b\n\n```py\nif x:\n\n    y()\n```\nSee [it](http://a.b)."
    expected = "Plan\n\nOne bold\nline.\n\n 1. a\n 1. b\n\nif x:\n\n    y()\n\nSee it (http://a.b)."
    assert seen(text, step) == expected.split("\n")


def test_half_a_line_is_shown_at_once():
    assert seen("Done.\n\nHalf a", 3, finish=False) == ["Done.", "", "Half a"]


@pytest.mark.parametrize(
    ("opening", "piece"),
    [
        ("```\n", "**w{}**\n"),
        ("", "- w{}\n"),
        ("- a\n  ```\n", "  **w{}**\n"),
        ("| a |\n| - |\n", "| w{} |\n"),
        ("", "w{}\n"),
        ("Title\n\n", "w{} " + "and " * 20),
    ],
)
def test_a_long_block_is_shown_once_and_never_drawn_whole(monkeypatch, opening, piece):
    drawn, lines = [], markdown.MarkdownStream._lines
    monkeypatch.setattr(markdown.MarkdownStream, "_lines", lambda self, text: drawn.append(text) or lines(self, text))
    text = opening + "".join(map(piece.format, range(150)))
    shown = "\n".join(seen(text, len(text) // 12))
    assert re.findall(r"w(\d+)", shown) == [*map(str, range(150))]
    assert (shown.count("**"), shown.count("|")) == (text.count("**"), 0)
    assert max(map(len, drawn)) < len(text) / 2


LOOKALIKES = [
    *("List<String> </kbd>", "<div>a</div>", "[red]a[/red] [/b] :smile:", "[1]: http://a.b", "&amp; &#65;"),
    *("2*3*4 = 24", "2**3**4", "(a+b)*(c+d)*(e)", "a * b * c", "长*宽*高", "COUNT(*) or COUNT(*)"),
    *(
        "src/**/*.py",
        "*.py,*.js",
        '"*" or "*"',
        "__init__",
        "x_{i} y_{j}",
        "f(*args) *.py,*.js",
        "a~~b~~c",
        "handlers[0](event)",
    ),
    *(r"C:\*.txt", r"\\host\_share", r"\(x\)", ">= 3", ">>> x"),
]


@pytest.mark.parametrize("text", [*LOOKALIKES, "f(*args, **more)"])
def test_text_that_looks_like_markup_is_shown(text):
    assert seen(text, 4) == [text]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("***a*** (**b**), *c*: **2*3*4**. **`d`** 是**重点**。", "a (b), c: 2*3*4. d 是重点。"),
        ("1945. War ends\n1950. Korea", " 1945. War ends\n 1950. Korea"),
        ("9) a\n10)\n007) c", "   9) a\n  10)\n 007) c"),
        ("12\n+ 5\n- 3\n=", "12\n\n + 5\n\n - 3\n   ="),
        ('[a](http://a.b "title")', '[a](http://a.b "title")'),
        ("```print(1)\n```", "```print(1)\n```"),
    ],
)
def test_markup_is_drawn_and_the_rest_is_kept(text, expected):
    assert seen(text, 1000) == expected.split("\n")


@pytest.mark.parametrize(
    ("row", "cells"),
    [
        ("| `x|y` | z |", ["x|y", "z"]),
        (r"| `x\|y` | z |", ["x|y", "z"]),
        (r"x\|y | z\|", ["x|y", "z|"]),
        ("| x | P(y|z) | w |", ["x", "P(y|z)", "|", "w"]),
    ],
)
def test_a_table_loses_no_cell(row, cells):
    assert seen(f"| a | b |\n| - | - |\n{row}\n", 1000)[-1].split() == cells


def drawn(text, width):
    stream = markdown.MarkdownStream(Console(file=io.StringIO(), width=width))
    return "".join(line.plain for line in stream._lines(text) if line.cell_len <= width)


@st.composite
def answers(draw):
    """Markdown, and the text that is left of it without its real markup."""
    texts = []

    def phrase():
        words = draw(st.lists(st.sampled_from([*LOOKALIKES[:-2], "1945.", "-", "+", "#1", "é"]), max_size=3))
        texts.append(text := " ".join(["a", *words, "z"]))
        return draw(st.sampled_from(["{}", "**{}**", "*{}*", "`{}`"])).format(text)

    forms = ["{}", "## {}", "> {}", "- {}\n  - {}", "| {} | {} |\n|-|-|\n| {} | {} | {} |", "```py\n{}\n```", "7. {}"]
    blocks = draw(st.lists(st.sampled_from(forms), min_size=1, max_size=3))
    return "\n\n".join(form.format(*(phrase() for _ in range(form.count("{}")))) for form in blocks), "".join(texts)


@settings(max_examples=100, deadline=None)
@given(answers(), st.sampled_from([12, 80]))
def test_drawing_loses_nothing_but_markup(answer, width):
    source, text = answer
    assert not Counter(text.replace(" ", "")) - Counter(drawn(source, width))


PIECES = [
    *'*`#>|-+=_~[]()<>!&;\\"\n\n\t 1é长',
    "**",
    "```\n",
    "> " * 9,
    "- " * 9,
    "1. ",
    "|-|-|\n",
    "](http://",
    "\n\n",
]


@settings(max_examples=150, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join), st.integers(1, 40))
def test_no_text_however_odd_loses_a_character_that_cannot_be_markup(source, step):
    kept = Counter(each for each in source if each in '+=()<!&;"1é长.htp/')
    assert not kept - Counter("".join(seen(source, step)))


def test_a_table_of_more_columns_than_fit_is_whole():
    assert drawn("|é" * 60 + "|\n" + "|-" * 60 + "|", COLUMNS).count("é") == 60


def test_a_long_word_in_a_table_is_whole():
    assert "".join(seen(f"| a | b |\n| - | - |\n| {'x' * 200} | c |\n", 1000)).count("x") == 200


@pytest.mark.parametrize("form", ["{}", "`{}`", "```{0}\n{0}\n```", "[{0}](http://a.b/{0})", "<http://a.b/{}>"])
def test_a_reply_cannot_drive_the_terminal(form):
    out = written(form.format("\x1b]0;a\x07\x9b&#27;]&#12;%1b]"), 1000)
    assert "\\x1b]0;a" in out
    assert not re.search("\x1b]|[\x07\x0c\x9b]", out)
