"""The tokenizers in encoders' GGUFs: BERT's WordPiece, and XLM-R's unigram model."""

import base64
import re
from collections.abc import Mapping
from typing import Any

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from kvfold.errors import KvfoldError
from kvfold.models.config import Config
from kvfold.models.text.gguf import array, token_id

_SPACE = "\u2581"
_UNKNOWN, _CONTROL = 2, 3


def encoder_tokenizer_files(metadata: Mapping[str, Any]) -> Mapping[str, bytes]:
    fields = Config(metadata, None, "the GGUF")
    tokens = array(fields, "tokens", str)
    kinds = array(fields, "token_type", int, len(tokens))

    def marker(*names: str) -> tuple[str, int]:
        index = next((found for name in names if (found := token_id(fields, name, len(tokens))) is not None), None)
        if index is None:
            raise fields.lacks(f"tokenizer.ggml.{names[0]}_token_id")
        return tokens[index], index

    first, last, unknown = marker("cls", "bos"), marker("seperator", "eos"), marker("unknown")  # as GGUF spells it
    try:
        if fields.choice("tokenizer.ggml.model", "bert", "t5") == "bert":
            tokenizer = _wordpiece(fields, tokens, kinds, unknown[0])
            tokenizer.post_processor = processors.BertProcessing(last, first)
        else:
            tokenizer = _unigram(fields, tokens, unknown[1])
            tokenizer.post_processor = processors.RobertaProcessing(last, first, trim_offsets=False)
    except KvfoldError:
        raise
    except Exception as error:  # the library raises plain `Exception`
        raise KvfoldError(f"its tokenizer is damaged: {error}") from error
    tokenizer.add_special_tokens(
        [token for token, kind in zip(tokens, kinds, strict=True) if kind in (_UNKNOWN, _CONTROL)]
    )
    return {"tokenizer.json": tokenizer.to_str().encode()}


def _wordpiece(fields: Config, tokens: list[str], kinds: list[int], unknown: str) -> Tokenizer:
    """The converter marks the start of a word, where WordPiece marks the rest. Old files don't say if case matters."""

    def restored(token: str, kind: int) -> str:
        if kind in (_UNKNOWN, _CONTROL) or re.fullmatch(r"\[\w+\]", token):
            return token
        return token[1:] if token.startswith(_SPACE) else f"##{token}"

    vocab = {restored(token, kind): index for index, (token, kind) in enumerate(zip(tokens, kinds, strict=True))}
    tokenizer = Tokenizer(models.WordPiece(vocab, unk_token=unknown))
    lower_case = fields.flag("tokenizer.ggml.normalizer.lowercase", "A" not in vocab)
    strips = fields.flag("tokenizer.ggml.normalizer.strip_accents", lower_case)
    tokenizer.normalizer = normalizers.BertNormalizer(strip_accents=strips, lowercase=lower_case)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer


def _unigram(fields: Config, tokens: list[str], unknown: int) -> Tokenizer:
    """The flags for white space are not read, since converters take them from fields that mean something else."""
    scores = array(fields, "scores", float, len(tokens))
    tokenizer = Tokenizer(models.Unigram(list(zip(tokens, scores, strict=True)), unknown))
    if rules := fields.fields.get("tokenizer.ggml.precompiled_charsmap"):
        is_text = isinstance(rules[0], str)  # as one of Ollama's converters wrote it
        charsmap = base64.b64decode("".join(rules)) if is_text else bytes(each % 256 for each in rules)
        tokenizer.normalizer = normalizers.Precompiled(charsmap)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    return tokenizer
