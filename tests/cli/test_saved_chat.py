import json
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import pytest

from kvfold import KvfoldError
from kvfold.conversation.saved import load_chat, save_chat

GOLDEN = Path(__file__).with_name("golden") / "chat.json"
GOLDEN_2 = GOLDEN.with_name("chat_2.json")


def test_version_1_opens():
    conversation, options = load_chat(GOLDEN)
    assert options == {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "kv": "k8v4", "max_context": 1024}
    assert [message["content"] for message in conversation.messages("Why?")] == [
        "Be brief.",
        'Zoë kept the light.\n\n<file name="log.pdf">\nJanuary: no ships.\n</file>\n\nAnd in winter?\nSee the log.',
        "No ships came.",
        "Why?",
    ]
    assert conversation.began == datetime.fromtimestamp(GOLDEN.stat().st_mtime)


def test_version_2_opens_and_is_written_as_it_was(tmp_path):
    conversation, options = load_chat(GOLDEN_2)
    first, first_options = load_chat(GOLDEN)
    assert conversation == replace(first, began=datetime(2026, 3, 4, 5, 6, 7))
    assert options == first_options | {"no_kv_dir": True, "think": False, "thinking_budget": 200}
    save_chat(tmp_path / "chat.json", conversation, options)
    assert (tmp_path / "chat.json").read_bytes() == GOLDEN_2.read_bytes()
    assert (tmp_path / "chat.json").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 3}, "version 3"),
        ({"began": "Monday"}, "Monday"),
        ({"version": None}, '"version"'),
        ({"messages": [{"role": "user", "content": 5}]}, r'messages\[0\] must have a string as "content"'),
        ({"messages": [{"role": "tool", "content": ""}]}, "not 'tool'"),
        ({"messages": [{"role": "user", "content": "Hi"}]}, "no reply"),
        ({"messages": [{"role": "system", "content": "\ud800"}]}, "surrogate"),
        ({"options": {"max_context": "all"}}, '"max_context"'),
        ({"documents": ["text"]}, r"documents\[0\]"),
    ],
)
def test_a_fault_is_named(tmp_path, change, cause):
    (tmp_path / "chat.json").write_text(json.dumps(json.loads(GOLDEN.read_bytes()) | change))
    with pytest.raises(KvfoldError, match=cause):
        load_chat(tmp_path / "chat.json")


def test_documents_outlive_turns_that_were_removed_by_hand(tmp_path):
    (tmp_path / "chat.json").write_text(json.dumps(json.loads(GOLDEN.read_bytes()) | {"messages": []}))
    (message,) = load_chat(tmp_path / "chat.json")[0].messages("Why?")
    assert "January" in message["content"]


def test_no_other_file_is_written_over_and_a_failure_leaves_the_last_save(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    conversation, options = load_chat(GOLDEN_2)
    (tmp_path / "report.txt").write_text("Mine")
    with pytest.raises(KvfoldError, match="is not a saved chat"):
        save_chat(tmp_path / "report.txt", conversation, options)
    save_chat(tmp_path / "chat.json", conversation, options)
    monkeypatch.setattr(Path, "replace", fail)
    with pytest.raises(KvfoldError, match="No space"):
        save_chat(tmp_path / "chat.json", conversation, {})
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {
        "report.txt": b"Mine",
        "chat.json": GOLDEN_2.read_bytes(),
    }
