import json

import pytest
import torch

from kvfold.cache.disk import DiskStore
from kvfold.cache.names import Names
from kvfold.cli import main


@pytest.fixture
def command(tmp_path, capsys):
    for model, pages in (("org/first", 3), ("second\x1b[2J[red]", 1)):
        store = DiskStore(tmp_path, {"fingerprint": model, "weights": "int8", "kv": "int4"}, model, 10**9)
        for page in range(pages):
            store.keep(bytes([page]), torch.zeros(979, dtype=torch.uint8), 10**18)
        store.close()

    def run(*args, code=0, folder=tmp_path):
        with pytest.raises(SystemExit) as exit:
            main(["cache", *args, "--kv-dir", str(folder)])
        assert exit.value.code == code
        return "".join(capsys.readouterr())

    return run


def test_list(command):
    text = command()
    assert "org/first" in text
    assert "second\\x1b[2J[red]" in text
    assert "4 pages (4.0 kB)" in text
    assert json.loads(command("list", "--json", "--model", "org/first"))["pages"] == 3


def test_snapshots_are_counted_and_cleared_with_their_marks(command, tmp_path):
    store, names = DiskStore(tmp_path, {}, "recurrent", 10**9), Names([], "")
    for name in (names.snapshot(0, 0), names.snapshot(0, 1), names.branch(0, 0)):
        store.keep(name, torch.zeros(1, dtype=torch.uint8), 10**18)
    store.close()
    assert "recurrent" in command()
    assert json.loads(command("--json"))["snapshots"] == 2
    assert "Removed 4 pages and 2 snapshots" in command("clear")
    assert not list(tmp_path.iterdir())


def test_clear_removes_only_what_kvfold_wrote(command, tmp_path):
    own = [tmp_path / "notes.page", tmp_path / "photos" / "a.page", next(tmp_path.iterdir()) / "notes.txt"]
    for path in own:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    assert "Removed 3 pages" in command("clear", "--model", "org/first")
    assert "Removed 1 pages" in command("clear")
    assert sorted(path for path in tmp_path.rglob("*") if path.is_file()) == sorted(own)


@pytest.mark.parametrize("about", [b"", b"[1]", b"\xff\xfe\x00", b'{"model": [1]}'])
def test_a_damaged_description_does_not_hide_pages(command, tmp_path, about):
    for path in tmp_path.glob("*/about.json"):
        path.write_bytes(about)
    assert "4 pages" in command()


@pytest.mark.parametrize("about", [None, b"", b"[1]", b"{}", b'{"model": [1]}'])
def test_clearing_a_model_takes_the_pages_that_may_be_its_own(command, tmp_path, about):
    path = next(path for path in tmp_path.glob("*/about.json") if b"org/first" in path.read_bytes())
    path.unlink() if about is None else path.write_bytes(about)
    assert "0 pages" in command("--model", "org/first")
    text = command("clear", "--model", "org/first")
    assert ("Removed 3 pages" in text, "about.json was damaged" in text) == (True, True)
    assert "1 pages" in command()


def test_a_damaged_description_is_written_again(command, tmp_path):
    for path in tmp_path.glob("*/about.json"):
        path.write_bytes(b"{")
    DiskStore(tmp_path, {"fingerprint": "org/first", "weights": "int8", "kv": "int4"}, "org/first", 10**9).close()
    assert "3 pages" in command("--model", "org/first")


def test_a_first_release_namespace_that_names_a_link_is_cleared_by_its_target(command, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "link").symlink_to("model")
    path = next(path for path in tmp_path.glob("*/about.json") if b"org/first" in path.read_bytes())
    path.write_text(json.dumps({"model": str(tmp_path / "link")}))
    assert command("clear", "--model", str(tmp_path / "model")).splitlines()[-1].startswith("Removed 3 pages")


def test_a_missing_folder_is_empty_and_a_file_is_an_error(command, tmp_path):
    assert "0 pages" in command("clear", folder=tmp_path / "missing")
    (tmp_path / "file").touch()
    assert "is not a folder" in command(folder=tmp_path / "file", code=1)
