"""Text to token ids and token ids to bytes, by the `tokenizers` library or by SentencePiece."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from typing import Protocol, overload

import tokenizers

from kvfold.errors import KvfoldError
from kvfold.models.config import Config

_SPACE = "\u2581"  # how SentencePiece, and vocabularies converted from it, write a space
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")


class Vocabulary(Protocol):
    @property
    def size(self) -> int: ...

    @property
    def special_ids(self) -> frozenset[int]: ...

    @property
    def adds_prefix_space(self) -> bool: ...

    @property
    def added_tokens(self) -> Collection[str]:
        """Those that are matched whole, before the rest of a text is split."""

    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    def spell(self, text: str) -> list[int]:
        """Encode without matching added tokens."""

    def find(self, token: str) -> int | None: ...

    def token_bytes(self, token_id: int) -> bytes: ...


class TokenBytes(Sequence[bytes]):
    """What each id stands for. A reply needs few of them, so each is worked out when it is first asked for."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._spell, self._ids = vocabulary.token_bytes, range(vocabulary.size)
        self._known: list[bytes | None] = [None] * vocabulary.size

    def __len__(self) -> int:
        return len(self._ids)

    def __iter__(self) -> Iterator[bytes]:
        return map(self._one, self._ids)

    @overload
    def __getitem__(self, index: int) -> bytes: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[bytes]: ...
    def __getitem__(self, index: int | slice) -> bytes | Sequence[bytes]:
        return tuple(map(self._one, self._ids[index])) if isinstance(index, slice) else self._one(index)

    def _one(self, index: int) -> bytes:
        if (found := self._known[index]) is None:
            found = self._known[index] = self._spell(self._ids[index])
        return found


def in_the_middle(text: str, encode: Callable[[str], list[int]]) -> list[int]:
    """Encode text as if after a line break, so that SentencePiece adds no space."""
    newline, found = encode("\n"), encode("\n" + text)
    return found[len(newline) :] if found[: len(newline)] == newline else encode(text)


class FastVocabulary:
    """A tokenizer.json."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, config: Config, named_tokens: Sequence[str]) -> None:
        # A file saved after training may carry these, and a prompt must never be cut or padded.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        for _, fields in sorted(_added_tokens(config).items()):
            if (content := fields.fields["content"]) not in known:
                flags = {name: fields.flag(name) for name in ("lstrip", "rstrip", "normalized", "special")}
                tokenizer.add_tokens([tokenizers.AddedToken(content, **flags)])
                known.add(content)
        tokenizer.add_special_tokens([token for token in named_tokens if token not in known])

        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        self.added_tokens = [token.content for token in self._added.values()]
        self.special_ids = frozenset(
            token_id for token_id, token in self._added.items() if token.special or token.content in named_tokens
        )
        self.size = max(tokenizer.get_vocab_size(with_added_tokens=False), max(self._added, default=0) + 1)
        decoder = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {"type": None}
        steps = {step["type"]: step for step in decoder.get("decoders", [decoder])}
        if not steps.keys() & {"ByteLevel", "Metaspace", "Replace"}:
            raise KvfoldError(
                f"the tokenizer's decoder is {decoder['type']}: kvfold reads byte-level and SentencePiece ones"
            )
        self._byte_level = "ByteLevel" in steps
        self.adds_prefix_space = (
            "Strip" in steps or steps.get("Metaspace", {}).get("prepend_scheme", "never") != "never"
        )

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch call releases the GIL, so a long prompt does not stall a running engine, and skips the offsets.
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def spell(self, text: str) -> list[int]:
        normalizer, splitter = self._tokenizer.normalizer, self._tokenizer.pre_tokenizer
        text = text if normalizer is None else normalizer.normalize_str(text)
        words = [text] if splitter is None else [word for word, _ in splitter.pre_tokenize_str(text)]
        return [token.id for word in words for token in self._tokenizer.model.tokenize(word)]

    def find(self, token: str) -> int | None:
        token_id: int | None = self._tokenizer.token_to_id(token)
        return token_id

    def token_bytes(self, token_id: int) -> bytes:
        piece: str = self._tokenizer.id_to_token(token_id) or ""
        if token_id in self.special_ids:
            return piece.encode()
        if not self._byte_level:
            return _piece_bytes(piece)
        try:
            return piece.translate(self._byte_of_character).encode("latin-1")
        except UnicodeEncodeError:  # an added token, written as plain text
            return piece.encode()

    @cached_property
    def _byte_of_character(self) -> dict[int, int]:
        """Printable Latin-1 bytes stand for themselves, and the others take the characters from 256 on, in order."""
        hidden = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
        return dict(enumerate(hidden, start=256)) | dict.fromkeys(hidden, 0xFFFF)


class SentencePieceVocabulary:
    """A tokenizer.model, run by SentencePiece itself."""

    def __init__(self, model: bytes, config: Config, named_tokens: Sequence[str]) -> None:
        from sentencepiece import SentencePieceProcessor

        self._pieces = pieces = SentencePieceProcessor()
        try:
            pieces.LoadFromSerializedProto(model)
        except RuntimeError as error:
            raise KvfoldError(f"cannot read tokenizer.model: {error}") from error
        added = _added_tokens(config)
        self._added = {token_id: fields.fields["content"] for token_id, fields in added.items()}
        self._whole = {content: token_id for token_id, content in self._added.items()}  # matched before SentencePiece
        special = {token_id for token_id, fields in added.items() if fields.flag("special")}
        special |= {token_id for token_id in (pieces.unk_id(), pieces.bos_id(), pieces.eos_id()) if token_id >= 0}
        special |= {token_id for token_id in map(self.find, named_tokens) if token_id is not None}
        self._whole |= {pieces.id_to_piece(token_id): token_id for token_id in special - self._added.keys()}
        self._splitter = re.compile(f"({'|'.join(map(re.escape, sorted(self._whole, key=len, reverse=True)))})")
        self._before = [pieces.bos_id()] if config.flag("add_bos_token", True) and pieces.bos_id() >= 0 else []
        self._after = [pieces.eos_id()] if config.flag("add_eos_token") and pieces.eos_id() >= 0 else []
        self.added_tokens = list(self._whole)
        self.special_ids = frozenset(special)
        self.size: int = max(len(pieces), max(self._added, default=0) + 1)
        self.adds_prefix_space: bool = pieces.encode("a", out_type=str)[0].startswith(_SPACE)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        ids: list[int] = []
        for index, run in enumerate(self._splitter.split(text)):
            ids += [self._whole[run]] if index % 2 else self._pieces.encode(run)
        return self._before + ids + self._after if add_special_tokens else ids

    def spell(self, text: str) -> list[int]:
        return list(self._pieces.encode(text))

    def find(self, token: str) -> int | None:
        token_id: int = self._pieces.piece_to_id(token)
        return token_id if self._pieces.id_to_piece(token_id) == token else self._whole.get(token)

    def token_bytes(self, token_id: int) -> bytes:
        if token_id in self._added or token_id >= len(self._pieces):
            return str(self._added.get(token_id, "")).encode()
        return _piece_bytes(self._pieces.id_to_piece(token_id))


def _piece_bytes(piece: str) -> bytes:
    byte = _BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace(_SPACE, " ").encode()


def _added_tokens(config: Config) -> dict[int, Config]:
    section = config.section("added_tokens_decoder")
    added = {}
    for key in section.fields:
        token = section.section(key)
        if not key.isdecimal() or not isinstance(token.fields.get("content"), str) or not token.fields["content"]:
            raise section.error(key, "it must give a token's id and its content")
        added[int(key)] = token
    return added
