"""A tokenizer's files while they are still Python objects."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer
from tokenizers.models import BPE


class UnwrittenFiles(Mapping[str, bytes]):
    """The tokenizer.json and tokenizer_config.json of a BPE tokenizer. Each is written only if it is asked for."""

    def __init__(self, rules: Mapping[str, Any], config: Mapping[str, Any]) -> None:
        self._rules, self._files = rules, {"tokenizer.json": rules, "tokenizer_config.json": config}

    def __getitem__(self, name: str) -> bytes:
        return json.dumps(self._files[name]).encode()

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def tokenizer(self) -> Tokenizer:
        """What tokenizer.json describes, without the time that its vocabulary would take to write and to parse."""
        empty = {"model": {"type": "BPE", "vocab": {}, "merges": []}, "added_tokens": []}
        tokenizer: Tokenizer = Tokenizer.from_str(json.dumps({**self._rules, **empty}))
        tokenizer.model = BPE(**_without("type", self._rules["model"]))
        tokenizer.add_tokens([AddedToken(**_without("id", token)) for token in self._rules["added_tokens"]])
        return tokenizer


def _without(name: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key != name}
