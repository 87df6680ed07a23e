"""From a model's files to its tokenizer."""

import json
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tokenizers

from kvfold.errors import KvfoldError
from kvfold.models.config import Config, parse_json
from kvfold.models.families import tokenizer_rules
from kvfold.models.files.interface import ModelFiles
from kvfold.models.files.loader import open_files
from kvfold.models.files.source import CONFIG, GENERATION_CONFIG, VOCABULARY_FILES, Source
from kvfold.models.progress import Progress
from kvfold.models.text.template import read_templates
from kvfold.models.text.tokenizer import Tokenizer
from kvfold.models.text.unwritten import UnwrittenFiles
from kvfold.models.text.vocabulary import FastVocabulary, SentencePieceVocabulary, Vocabulary


def load_tokenizer(
    source: Source | ModelFiles, revision: str | None = None, progress: Progress | None = None
) -> Tokenizer | None:
    """The model's tokenizer, or None if it comes without one."""
    model = open_files(source, revision, progress)
    if not (files := model.tokenizer_files()):
        return None

    def fields(name: str) -> dict[str, Any]:
        return parse_json(files.get(name, b"{}"), name)

    rules = tokenizer_rules(model.config())
    older = {str(id_): {"content": token} for token, id_ in fields("added_tokens.json").items()}
    config = Config(fields("tokenizer_config.json"), "tokenizer_config.json").with_defaults(added_tokens_decoder=older)
    named = _named_tokens(fields("special_tokens_map.json")) | _named_tokens(config.fields)
    vocabulary: Vocabulary
    if rules.sentencepiece and "tokenizer.model" in files:
        named = {"bos_token": "<s>", "eos_token": "</s>"} | named
        vocabulary = SentencePieceVocabulary(files["tokenizer.model"], config, list(named.values()))
    else:
        vocabulary = FastVocabulary(read_fast(files, model.config()), config, list(named.values()))
    role_ids = None
    if rules.role_ids:
        generation = Config(model.generation_config(), GENERATION_CONFIG)
        role_ids = {role: generation.size(f"{role}_token_id", id_, least=0) for role, id_ in rules.role_ids.items()}
    templates = read_templates(files, config)
    listed = config.fields.get("chat_control_tokens") or []
    if not isinstance(listed, list) or not all(isinstance(token, str) and token for token in listed):
        raise config.error("chat_control_tokens", "it must be a list of tokens")
    wants_bos = config.flag("add_bos_token", rules.adds_bos)
    return Tokenizer(vocabulary, named, templates, role_ids, wants_bos=wants_bos, control_tokens=listed)


def _named_tokens(fields: Mapping[str, Any]) -> dict[str, str]:
    """Fields such as `eos_token`, which hold a string or, in older files, an object around one."""
    tokens = {name: value.get("content") if isinstance(value, dict) else value for name, value in fields.items()}
    return {name: token for name, token in tokens.items() if name.endswith("_token") and token and type(token) is str}


def read_fast(files: Mapping[str, bytes], config: Mapping[str, Any]) -> tokenizers.Tokenizer:
    try:
        if isinstance(files, UnwrittenFiles):
            return files.tokenizer()
        if "tokenizer.json" in files:
            return tokenizers.Tokenizer.from_str(files["tokenizer.json"].decode("utf-8-sig"))
        return _convert_older({**files, CONFIG: json.dumps(config).encode()})
    except Exception as error:  # the library raises plain `Exception`
        names = " and ".join(name for name in VOCABULARY_FILES if name in files)
        raise KvfoldError(f"cannot read the tokenizer in {names}: {error}") from error


def _convert_older(files: Mapping[str, bytes]) -> tokenizers.Tokenizer:
    """Older folders leave the rules to a class in transformers, which is worth its slow import only for them."""
    from transformers import AutoTokenizer

    with TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(content)
        older = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    converted: tokenizers.Tokenizer = older.backend_tokenizer
    return converted
