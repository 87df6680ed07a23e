"""A chat as a JSON file. docs/reference/storage.md gives the format."""

import base64
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from kvfold.conversation.document import Document, opening
from kvfold.conversation.text import read_text
from kvfold.conversation.turns import Conversation, Turn
from kvfold.errors import File, KvfoldError
from kvfold.images import Image

VERSION = 2
# The options that decide which pages a chat's are, which of its turns fit, and where its pages may be stored.
MODEL_OPTIONS = {"model": str, "revision": str, "weights": str, "kv": str, "max_context": int}
OPTIONS = MODEL_OPTIONS | {"kv_dir": str, "no_kv_dir": bool, "think": bool, "effort": str, "thinking_budget": int}
_KINDS = {str: "a string", int: "a whole number", bool: "true or false", list: "a list", dict: "an object"}


def save_chat(path: Path, conversation: Conversation, options: Mapping[str, Any]) -> None:
    """It replaces only another saved chat, and only once it is whole."""
    chat_at(path)
    messages = opening(conversation.system)
    for turn in conversation.turns:
        messages += [{"role": "user", "content": turn.asked}, {"role": "assistant", "content": turn.reply}]
    fields = {
        "version": VERSION,
        "began": conversation.began.isoformat(timespec="seconds"),
        "options": {name: options[name] for name in OPTIONS if options.get(name) is not None},
        "messages": messages,
        "dropped_turns": conversation.dropped,
        "documents": [{"turn": turn, **_fields(document)} for turn, document in conversation.documents],
    }
    data = (json.dumps(fields, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")
    target, partial = Path(os.path.realpath(path)), None
    try:
        with NamedTemporaryFile(dir=target.parent, suffix=".partial", delete=False) as file:  # of mode 600
            partial = Path(file.name)
            file.write(data)
        partial.replace(target)
    except OSError as error:
        raise KvfoldError("cannot write ", File(path), f": {error.strerror}") from error
    finally:
        if partial is not None:
            partial.unlink(missing_ok=True)


def _fields(document: Document) -> dict[str, Any]:
    image = {"image": base64.b64encode(document.image.data).decode()} if document.image else {}
    return {"name": document.name, "text": document.text, "named": document.named, **image}


def load_chat(path: Path) -> tuple[Conversation, dict[str, Any]]:
    """The chat, and the options that it was held with."""
    text = read_text(path)
    try:
        fields = json.loads(text)
        json.dumps(fields, ensure_ascii=False).encode()  # JSON can spell half a character, which no model reads
        if (version := _get(fields, "version", int)) not in range(1, VERSION + 1):
            raise KvfoldError(File(path), f" is a chat of version {version}, and this kvfold reads up to {VERSION}")
        saved, conversation = _get(fields, "options", dict, {}), read_conversation(fields)
        written = datetime.fromtimestamp(path.stat().st_mtime).isoformat()  # the best guess, for version 1
        conversation.began = datetime.fromisoformat(_get(fields, "began", str, written))
        return conversation, {name: _get(saved, name, kind) for name, kind in OPTIONS.items() if name in saved}
    except (ValueError, RecursionError) as error:
        raise KvfoldError(File(path), f" is not a saved chat: {error}") from error


def read_conversation(fields: dict[str, Any]) -> Conversation:
    messages = _get(fields, "messages", list)
    roles = [_get(message, "role", str, where=f"messages[{index}]") for index, message in enumerate(messages)]
    texts = [_get(message, "content", str, where=f"messages[{index}]") for index, message in enumerate(messages)]
    first = int(roles[:1] == ["system"])
    for index, role in enumerate(roles[first:], first):
        if role != (expected := ("user", "assistant")[(index - first) % 2]):
            raise ValueError(f"messages[{index}] must have the role {expected!r}, not {role!r}")
    if roles[-1:] == ["user"]:
        raise ValueError("its last message has no reply")
    turns = [*map(Turn, texts[first::2], texts[first + 1 :: 2])]

    def turn(holder: object, name: str, where: str) -> int:
        return max(0, min(int(_get(holder, name, int, 0, where)), len(turns)))  # the user may have removed some

    documents = []
    for index, each in enumerate(_get(fields, "documents", list, [])):
        where = f"documents[{index}]"
        name, text = (_get(each, field, str, where=where) for field in ("name", "text"))
        image = Image.from_base64(data) if (data := _get(each, "image", str, "", where)) else None
        documents.append(
            (turn(each, "turn", where), Document(name, text, _get(each, "named", bool, True, where), image))
        )
    return Conversation(texts[0] if first else None, turns, documents, turn(fields, "dropped_turns", "it"))


def _get(holder: object, name: str, kind: type, default: object = None, where: str = "it") -> Any:
    value = holder.get(name, default) if isinstance(holder, dict) else None
    if type(value) is not kind:
        raise ValueError(f'{where} must have {_KINDS[kind]} as "{name}"')
    return value


def chat_at(path: Path) -> Conversation | None:
    """The chat that saving to a path would replace. Any other kind of file there is an error."""
    if not os.path.exists(path):
        return None
    with suppress(KvfoldError):
        if path.is_file():
            return load_chat(path)[0]
    raise KvfoldError(File(path), " exists and is not a saved chat: choose another name")
