"""Tokenizing the texts that an encoder reads, each of which must fit whole or be cut on request."""

from collections.abc import Sequence
from typing import NamedTuple

from tokenizers import Encoding, Tokenizer

from kvfold.errors import ContextLengthError, KvfoldError

_CHARACTERS_A_TOKEN = 16  # a text that is longer than this allows is first tokenized only in part
_TOKENS_A_CUT = 128  # more than cutting a text short can change


class Passage(NamedTuple):
    ids: list[int]
    types: list[int]
    prompt_tokens: int = 0


class PassageReader:
    """Safe to use from many threads."""

    def __init__(self, tokenizer: Tokenizer, max_length: int, vocab: int, *, lower_case: bool = False) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer, self.max_length, self._lower_case = tokenizer, max_length, lower_case
        if (size := tokenizer.get_vocab_size()) > vocab:
            raise KvfoldError(f"its tokenizer has {size:,} tokens, and the model only {vocab:,}")
        if max_length <= tokenizer.num_special_tokens_to_add(is_pair=True):
            raise KvfoldError(f"a context of {max_length} has no room for text beside the model's own markers")

    def read(
        self, texts: Sequence[str], *, prompt: str = "", query: str | None = None, truncate: bool = False
    ) -> list[Passage]:
        """Each text, after the `prompt`, or as a pair with the `query`. A pair is cut in its longer part first."""
        tokenizer, passages = self._tokenizer, []
        room = self.max_length - tokenizer.num_special_tokens_to_add(is_pair=query is not None)
        asked = None if query is None else self._encode([query])[0]
        prompt_tokens = len(tokenizer.encode(prompt.lower() if self._lower_case else prompt)) - 1 if prompt else 0
        for index, (text, is_whole) in enumerate(self._encode([prompt + text for text in texts])):
            parts = [text] if asked is None else [asked[0], text]
            if (excess := sum(map(len, parts)) - room) > 0:
                if not truncate:
                    raise self._too_long(index, excess, is_whole and (asked is None or asked[1]), asked is not None)
                kept = 0 if asked is None else min(len(asked[0]), max(room - len(text), room // 2))
                parts = [_cut(text, room)] if asked is None else [_cut(asked[0], kept), _cut(text, room - kept)]
            whole = tokenizer.post_process(parts[0], None if asked is None else parts[1])
            if not len(whole):
                raise KvfoldError(f"text {index} has no tokens")
            passages.append(Passage(whole.ids, whole.type_ids, prompt_tokens))
        return passages

    def _encode(self, texts: list[str]) -> list[tuple[Encoding, bool]]:
        """Each text's tokens, and whether they are all there. One that is far too long is not read to its end."""
        texts = [text.lower() for text in texts] if self._lower_case else texts
        enough = self.max_length + _TOKENS_A_CUT
        first = _CHARACTERS_A_TOKEN * enough
        results = []
        for text, encoding in zip(texts, self._tokens([text[:first] for text in texts]), strict=True):
            end = first
            while end < len(text) and len(encoding) <= enough:
                (encoding,) = self._tokens([text[: (end := 4 * end)]])
            is_whole = end >= len(text)
            results.append((encoding if is_whole else _cut(encoding, len(encoding) - _TOKENS_A_CUT), is_whole))
        return results

    def _tokens(self, texts: list[str]) -> list[Encoding]:
        try:
            "".join(texts).encode()
        except UnicodeEncodeError as error:
            raise KvfoldError("a text is not valid Unicode: it has a lone surrogate") from error
        encodings: list[Encoding] = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return encodings

    def _too_long(self, index: int, excess: int, is_exact: bool, paired: bool) -> ContextLengthError:
        length = self.max_length + excess
        what = f"document {index} and the query have" if paired else f"text {index} has"
        message = f"{what} {'' if is_exact else 'at least '}{length} tokens, and the model reads {self.max_length}"
        return ContextLengthError(f"{message}: split it, or set truncate", lengths=(length, self.max_length))


def _cut(encoding: Encoding, length: int) -> Encoding:
    """A copy, since a query is cut anew for each document."""
    copy: Encoding = Encoding.merge([encoding])
    copy.truncate(length)
    return copy
