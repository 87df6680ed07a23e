from pathlib import Path

import pytest

from kvfold import KvfoldError
from kvfold.conversation.text import read_text

TEXT = "Café 长文档 🙂\n\nsecond\u2028line\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, ending):
    (tmp_path / "doc").write_bytes(TEXT.replace("\n", ending).encode(encoding))
    assert read_text(tmp_path / "doc") == TEXT


@pytest.mark.parametrize(
    "data",
    ["café".encode("cp1252"), "长文档".encode("gbk"), "hi".encode("utf-16"), "hi".encode("utf-16-le"), b"\xe9\x95"],
)
def test_other_encodings_are_refused(tmp_path, data):
    (tmp_path / "doc").write_bytes(data)
    with pytest.raises(KvfoldError, match=r"doc .* save it as UTF-8"):
        read_text(tmp_path / "doc")


@pytest.mark.parametrize(("name", "cause"), [("missing", "No such file"), ("", "directory")])
def test_an_unreadable_path_is_named(tmp_path, name, cause):
    with pytest.raises(KvfoldError, match=f"{tmp_path / name}: .*{cause}"):
        read_text(tmp_path / name)


def test_the_limit_is_exact_and_ends_an_endless_file(tmp_path, monkeypatch):
    monkeypatch.setattr("kvfold.conversation.text.MAX_CHARACTERS", 5)
    (tmp_path / "doc").write_text("12345")
    assert read_text(tmp_path / "doc") == "12345"
    (tmp_path / "doc").write_text("123456")
    with pytest.raises(KvfoldError, match="limit of 5"):
        read_text(tmp_path / "doc")
    with pytest.raises(KvfoldError, match="NUL"):
        read_text(Path("/dev/zero"))
