import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kvfold import KvfoldError
from kvfold.cli.documents import read_documents
from kvfold.models import Tokenizer
from tests.cli.pdfs import PICTURE, lines, pdf


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def names(*sources):
    return [document.name for document in read_documents(sources)]


def test_a_pdf_is_read_whatever_its_name_and_from_a_pipe(kvfold, tiny, asked):
    write({"paper": pdf(lines("Café au lait at the light-", "house", "door"), lines("Page three"))})
    text = "Café au lait at the light-house\ndoor\n\nPage three"
    assert read_documents(["paper"])[0].for_model() == f'<file name="paper">\n{text}\n</file>'
    kvfold("run", "Why?", "-m", tiny, "--max-tokens", 1, "--file", "-", stdin=Path("paper").read_bytes())
    assert text in asked[0][0]


def test_a_folder_gives_its_text_in_order_and_counts_the_rest(capsys):
    write({".git/HEAD": "", ".gitignore": "*.log\nbuild/", "docs/sub/.gitignore": "/b.txt\n!keep.log"})
    write(dict.fromkeys(["docs/z.md", "docs/b.txt", "docs/sub/keep.log", "docs/sub/b.txt", "docs/x.log"], "Text"))
    write({"docs/a.pdf": pdf(lines("Text")), "docs/build/out": "Text", "docs/.env": "KEY=1", "docs/empty": "\n"})
    write({"docs/logo.png": b"\x89PNG\0", "docs/scan.pdf": pdf(PICTURE), "docs/old.txt": "Text".encode("utf-16")})
    os.mkfifo("docs/pipe")
    os.symlink("..", "docs/up")
    assert names("docs") == ["docs/a.pdf", "docs/b.txt", "docs/sub/keep.log", "docs/z.md"]
    old, scan, summary = capsys.readouterr().err.splitlines()
    assert ("old.txt is not UTF-8" in old, "scan.pdf is a scanned" in scan) == (True, True)
    assert summary == (
        "[docs: read 4 files; skipped 1 binary file, 1 empty file, 2 git-ignored files, 1 git-ignored folder, "
        "2 hidden files, 1 link, 1 special file, 2 unreadable files]"
    )
    assert names("docs/x.log") == ["docs/x.log"]  # what is named is read


@pytest.mark.parametrize("source", ["repo", "repo/**", "repo/**/*", "repo/*", "repo/**/*.yaml", "*/**/*.yaml", "r*"])
def test_folders_and_globs_leave_out_the_same_files(source):
    write({"repo/.git/info/exclude": "mine.yaml", "repo/.gitignore": "secrets.yaml\nbuild/\n!\n\\"})
    hidden = ["secrets.yaml", "mine.yaml", "sub/secrets.yaml", "build/a.yaml", ".a.yaml", ".config/a.yaml"]
    write(dict.fromkeys([*(f"repo/{name}" for name in hidden), ".outside/key.yaml"], "Secret"))
    write({"repo/a.yaml": "Text", "repo/sub/b.yaml": "Text"})
    links = {"key.yaml": "../.outside/key.yaml", "out": "../.outside", "alias.yaml": "secrets.yaml"}
    for name, target in (links | {"sub/up": "..", "sub/again": "..", "loop.yaml": "loop.yaml"}).items():
        os.symlink(target, f"repo/{name}")
    assert names(source) == ["repo/a.yaml", "repo/sub/b.yaml"]


@pytest.mark.skipif(not shutil.which("git"), reason="git is the oracle")
@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        ("*\n!*/\n!*.o", ""),
        ("x\n*.o", "!a"),
        ("a/**\n!a/k", ""),
        ("a/*\n!a/a/", "/x"),
        ("/x\nk/\nb/", "!k"),
        ("**/a/x\nb/**/k", "**"),
        ("#k\n\\#k\nx  \r\n[^a-x].o", "end\\ "),
    ],
)
def test_what_is_ignored_is_what_git_ignores(outer, inner):
    files = [f"{folder}{name}" for folder in ("", "a/", "a/a/", "b/c.o/") for name in ("x", "y.o", "k", "#k", "end ")]
    write(dict.fromkeys(files, "Text") | {".gitignore": outer, "a/.gitignore": inner})
    subprocess.run(["git", "init", "-q"], check=True)
    listed = subprocess.check_output(["git", "ls-files", "-z", "--others", "--exclude-standard"], text=True)
    assert set(names(".")) == set(listed.split("\0")) & set(files)


def test_the_users_own_rules_for_git_count(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("HOME", str(tmp_path))
    write({"config/git/ignore": "*.pem", "docs/a.pem": "Secret", "docs/a": "Text"})
    assert names("docs") == ["docs/a"]


def test_what_is_named_is_read_though_it_is_hidden_ignored_or_a_link():
    write({".git/HEAD": "", ".gitignore": "build/\n*.o", "build/a": "A", "build/a.o": "O", "docs/.rc": "RC"})
    os.symlink("build", "link")
    assert names("build") == names("build/*") == ["build/a"]
    assert names("link", "build") == ["link/a"]
    assert names("**/.r*") == ["docs/.rc"]


def test_a_glob_matches_only_at_its_own_depth():
    write(dict.fromkeys(["a.md", "x/b.md", "x/y/c.md", "[id]/d.md"], "Text"))
    assert [names("*.md"), names("?/*.md"), names("**/y/*")] == [["a.md"], ["x/b.md"], ["x/y/c.md"]]
    assert names("[id]/*.md") == ["[id]/d.md"]


@pytest.mark.skipif(sys.platform != "linux", reason="macOS allows no such names")
def test_names_that_are_not_utf8_are_read_and_ignored_like_any_other():
    write(dict.fromkeys(["d/caf\udce8", "d/caf\udce9", "d/caf\udce9.log", "d/\udcff/a"], "Text"))
    write({"d/.gitignore": "*.log"})
    assert names("d") == names("d/*") == [r"d/caf\xe8", r"d/caf\xe9", r"d/\xff/a"]


@pytest.mark.parametrize(("name", "kind"), [("photo.bmp", "an image (image/bmp)"), ("photo", "a binary file")])
def test_a_file_that_is_not_text_is_called_what_it_is(kvfold, name, kind):
    write({name: b"BM\x36\0\0\0\0\0"})
    kvfold("run", "Why?", "--file", name).assert_refused(f"{name} is {kind}")


def test_outside_a_repository_only_the_folders_own_rules_count():
    write({".gitignore": "*", "docs/.gitignore": "b", "docs/a": "Text", "docs/b": "Text"})
    assert names("docs") == ["docs/a"]


def test_the_prompt_is_the_same_however_the_files_are_named(tmp_path):
    write({"docs/b.md": "B", "docs/a/c.md": "C", "docs/a.md": "A"})
    ways = [["./docs/"], [str(tmp_path / "docs")], ["docs/**/*.md"], ["docs/**"], ["d*"], ["docs", "docs/*.md"]]
    expected = read_documents(["docs/a/c.md", "docs/a.md", "docs/b.md"])
    assert [read_documents(way) for way in ways] == [expected] * len(ways)
    assert names("docs", "docs/a.md") == ["docs/a/c.md", "docs/b.md", "docs/a.md"]


def test_a_file_whose_name_looks_like_a_glob_is_read():
    write({"a[1].txt": "Text", "a1.txt": "Other"})
    assert names("a[1].txt") == ["a[1].txt"]
    assert names("a[0-9].txt") == ["a1.txt"]


@pytest.mark.parametrize(
    ("source", "cause"), [("*.md", "no file matches"), ("images", "skipped 1 binary file"), ("", "--file is empty")]
)
def test_nothing_to_read_is_an_error(kvfold, source, cause):
    write({"images/logo.png": b"\0"})
    kvfold("run", "Why?", "--file", source).assert_refused(cause)


@pytest.mark.parametrize("command", [("run", "Why?"), ("chat",)])
def test_too_much_text_is_refused_with_each_share_before_the_weights_are_read(kvfold, tiny, monkeypatch, command):
    write({"a": "~" * 1000, "b": "~" * 3000})
    monkeypatch.delattr("kvfold.engine.llm.load_model")
    outcome = kvfold(*command, "-m", tiny, "-f", "a", "-f", "b")
    outcome.assert_refused("have 4,000 tokens, and the context is 2,048: b 3,000 (75%), a 1,000 (25%)")


def test_shares_are_given_when_it_is_the_question_that_does_not_fit(kvfold, tiny):
    write({"a": "~" * 2040})
    kvfold("run", "Why?", "-m", tiny, "-f", "a").assert_refused("the context is 2048", "a 2,040 (100%)")


def test_a_huge_folder_is_not_tokenized_whole(kvfold, tiny, monkeypatch):
    write({f"{number:02}": "~" * 200_000 for number in range(20)})
    lengths, encode = [], Tokenizer.encode
    monkeypatch.setattr("kvfold.cli.fit._QUICK_CHARACTERS", 0)
    monkeypatch.setattr(
        Tokenizer, "encode", lambda *args, **more: lengths.append(len(args[1])) or encode(*args, **more)
    )
    outcome = kvfold("run", "Why?", "-m", tiny, "-f", "??")
    assert re.search(r"about 4,000,000 tokens.* 00 200,000 \(5%\).*other 10 files 2,000,000 \(50%\)", outcome.err)
    assert sum(lengths) < 20_000


def test_the_limit_on_characters_is_for_all_the_files_together(monkeypatch):
    write({"a": "123", "b": "123"})
    monkeypatch.setattr("kvfold.cli.documents.MAX_CHARACTERS", 5)
    with pytest.raises(KvfoldError, match=r"limit of 5 characters: a 3 \(50%\)"):
        read_documents(["."])
