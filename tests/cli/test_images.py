import json

import pytest

from kvfold import LLM
from tests.vision.tiny import asking, picture, save_seeing_model


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    save_seeing_model(folder := tmp_path_factory.mktemp("seeing"), "smolvlm")
    return "-m", folder, "--threads", 1, "--max-tokens", 6, "--temperature", 0


def test_run(kvfold, flags, tmp_path):
    (path := tmp_path / "photo").write_bytes(image := picture(0, format="JPEG"))
    expected = LLM(flags[1], threads=1).chat(asking(image, "What?"), max_tokens=6, temperature=0).content
    assert kvfold("run", *flags, "--file", path, "What?").out.strip() == expected.strip()
    kvfold("run", *flags, "--file", path, "--raw").assert_refused("needs the chat template")
    path.write_bytes(image[:300])
    kvfold("run", *flags, "--file", path, "What?").assert_refused("photo", "damaged")


def test_a_saved_chat_holds_its_images(kvfold, flags, tmp_path, asked):
    (path := tmp_path / "a.png").write_bytes(image := picture(0))
    saved = tmp_path / "chat.json"
    assert kvfold("chat", *flags, stdin=f"Hi\n/file {path}\nWhat?\n/save {saved}\n".encode()).status == 0
    path.unlink()
    assert kvfold("chat", *flags, "--resume", saved, stdin=b"Why?\n").status == 0
    assert asked[-1][2][0]["image"].data == image
    fields = json.loads(saved.read_text())
    fields["documents"][0]["image"] = "?"
    saved.write_text(json.dumps(fields))
    kvfold("chat", *flags, "--resume", saved).assert_refused("base64")
