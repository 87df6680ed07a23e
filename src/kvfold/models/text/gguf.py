"""The tokenizer in a GGUF's metadata, as the files that a model's folder would hold."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import Any

from kvfold.errors import Detail, KvfoldError
from kvfold.models.config import Config
from kvfold.models.text.splitting import SPLITTING_RULES
from kvfold.models.text.unwritten import UnwrittenFiles

_SPACE = "\u2581"
_NAMED = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
# A file has room for one EOS and two ends of a turn, and converters often fill in only the first.
_ENDINGS = {
    *("<|endoftext|>", "<|im_end|>", "<|end|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"),
    *("<|return|>", "<|call|>", "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
}
_MARKER = re.compile(r"<[^<>\s]*[a-zA-Z][^<>\s]*>|\[/?[A-Z_]{2,}\]")  # such as <start_of_turn> and [INST]
_BARRED = re.compile(r"<[|\uff5c].+[|\uff5c]>")  # such as <|user|>, which a template may put together from its role
_REPLY_TAG = re.compile("think|tool|call|function|param|arg_|channel")  # which must stay in a reply's text
Json = dict[str, Any]
_Merges = list[tuple[str, ...]]


class _Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


_ADDED = (_Kind.UNKNOWN, _Kind.CONTROL, _Kind.USER_DEFINED)  # matched whole, before a text is split


def tokenizer_files(
    metadata: Mapping[str, Any],
    prefix_space: bool = True,
    choose_template: Callable[[str | None, str | None], str | None] | None = None,
) -> Mapping[str, bytes]:
    """tokenizer.json and tokenizer_config.json, or nothing if the file has no tokenizer.

    `choose_template` is given the file's own, and the BOS that starts each text.
    """
    fields = Config(metadata, None, "the GGUF")
    model = fields.choice("tokenizer.ggml.model", "none", "no_vocab", "gpt2", "llama", "gemma4")
    if model in ("none", "no_vocab"):
        return {}
    tokens, kinds = _tokens(fields)
    vocab = {token: index for index, token in enumerate(tokens)}
    if model == "gpt2":
        rules, adds_bos = _byte_level(fields)
    else:
        merges = _stated_merges(fields) if model == "gemma4" else _merges_by_score(fields, tokens, kinds, vocab)
        rules, adds_bos = _sentencepiece(fields, vocab, merges, spaced=prefix_space and model == "llama"), True
    rules["model"] |= {"type": "BPE", "vocab": vocab}

    strips = "<|placeholder1|>" in vocab  # Phi-3's markers take the white space after them, which no GGUF records
    rules["added_tokens"] = [
        {"id": index, "content": token, "special": kind != _Kind.USER_DEFINED}
        | {"rstrip": strips and token not in ("<unk>", "<s>", "<|endoftext|>")}
        | dict.fromkeys(("lstrip", "single_word", "normalized"), False)
        for index, (token, kind) in enumerate(zip(tokens, kinds, strict=True))
        if kind in _ADDED
    ]
    config: Json = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        # Gemma 4 is lost without BOS, and its early files say that it takes none.
        "add_bos_token": model == "gemma4" or fields.flag("tokenizer.ggml.add_bos_token", adds_bos),
        "chat_template": _templates(fields),
    }
    for theirs, ours in _NAMED.items():
        if (index := token_id(fields, theirs, len(tokens))) is not None:
            config[ours] = tokens[index]
    if fields.has(f"{metadata.get('general.architecture')}.pooling_type"):
        rules["post_processor"] = _framing(vocab, config, fields.flag("tokenizer.ggml.add_eos_token", True))
    if choose_template is not None:
        own = own if isinstance(own := fields.fields.get("tokenizer.chat_template"), str) else None
        if (chosen := choose_template(own, config.get("bos_token") if config["add_bos_token"] else None)) != own:
            config["chat_template"] = chosen
    return UnwrittenFiles(rules, config)


def _framing(vocab: Mapping[str, int], config: Json, adds_eos: bool) -> Json:
    """The markers around a text that is embedded. The vector is often the EOS's own."""
    before, after = (
        config.get(name) if adds else None
        for name, adds in (("bos_token", config["add_bos_token"]), ("eos_token", adds_eos))
    )
    single = [{"SpecialToken": {"id": each, "type_id": 0}} for each in (before, after) if each]
    single.insert(bool(before), {"Sequence": {"id": "A", "type_id": 0}})
    markers = {each: {"id": each, "ids": [vocab[each]], "tokens": [each]} for each in (before, after) if each}
    return {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": markers}


def stop_ids(metadata: Mapping[str, Any]) -> list[int]:
    """The tokens that end a reply."""
    fields = Config(metadata, None, "the GGUF")
    tokens = _tokens(fields)[0] if fields.has("tokenizer.ggml.tokens") else []
    ends = {token: index for index, token in enumerate(tokens) if token in _ENDINGS}
    if "<|return|>" in ends:  # in the harmony format, a reply is several messages, each with an end
        ends.pop("<|end|>", None)
    stated = (token_id(fields, name, len(tokens) or 2**31) for name in ("eos", "eot", "eom"))
    return sorted(
        {
            *ends.values(),
            *(index for index in stated if index is not None),
            *fields.indices("tokenizer.ggml.eos_token_ids"),
        }
    )


def array(fields: Config, name: str, kind: type, length: int | None = None) -> list[Any]:
    values = fields.fields.get(f"tokenizer.ggml.{name}")
    if not isinstance(values, list) or set(map(type, values)) - {kind} or length not in (None, len(values)):
        count = "" if length is None else f"{length:,} "
        raise KvfoldError(f"the GGUF's tokenizer.ggml.{name} is not a list of {count}values of type {kind.__name__}")
    return values


def _tokens(fields: Config) -> tuple[list[str], list[int]]:
    """Without those that only pad the vocabulary to the size of the head."""
    tokens = array(fields, "tokens", str)
    kinds = _repaired_kinds(fields, tokens)
    count = next((end for end in range(len(kinds), 0, -1) if kinds[end - 1] != _Kind.UNUSED), 0)
    if len(distinct := set(tokens[:count])) == count and "" not in distinct:
        return tokens[:count], kinds[:count]
    first: dict[str, int] = {}
    # A repeated or empty token can never be written, but must keep its place.
    unique = [
        token if token and first.setdefault(token, index) == index else f"[PAD{index}]"
        for index, token in enumerate(tokens[:count])
    ]
    return unique, kinds[:count]


def _repaired_kinds(fields: Config, tokens: Sequence[str]) -> list[int]:
    """Converters often type a fine-tune's markers as ordinary text, which would be split up and never end a reply."""
    kinds = list(array(fields, "token_type", int, len(tokens)))
    stated = (token_id(fields, name, len(tokens)) for name in ("bos", "eos", "eot", "eom"))
    texts = [str(each["template"]) for each in _templates(fields) or ()]
    texts += [tokens[index] for index in stated if index is not None]
    written = {marker for text in texts for marker in _MARKER.findall(text)}
    for index in [index for index, token in enumerate(tokens) if token[:1] in "<["]:  # as every marker starts
        token, kind = tokens[index], kinds[index]
        if token in _ENDINGS:
            kinds[index] = _Kind.CONTROL
        elif kind not in _ADDED and (token in written or (kind == _Kind.NORMAL and _BARRED.fullmatch(token))):
            kinds[index] = _Kind.USER_DEFINED if _REPLY_TAG.search(token) else _Kind.CONTROL
    return kinds


def token_id(fields: Config, name: str, count: int) -> int | None:
    """Converters write -1, as an unsigned number, for a token that a model lacks."""
    indices = fields.indices(f"tokenizer.ggml.{name}_token_id")
    return indices[0] if indices and 0 <= indices[0] < count else None


def _templates(fields: Config) -> list[Json] | None:
    names = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    return [{"name": name, "template": fields.fields[key]} for name, key in names.items() if fields.has(key)] or None


def _stated_merges(fields: Config) -> _Merges:
    return [tuple(merge.split(" ")) for merge in array(fields, "merges", str)]


def _merges_by_score(fields: Config, tokens: Sequence[str], kinds: Sequence[int], vocab: Mapping[str, int]) -> _Merges:
    """SentencePiece joins the two neighbours that make the best token. As a list, that is every way to cut each."""
    scores = array(fields, "scores", float, len(fields.fields["tokenizer.ggml.tokens"]))
    normal = (index for index, kind in enumerate(kinds) if kind == _Kind.NORMAL)
    return [
        (token[:cut], token[cut:])
        for token in (tokens[index] for index in sorted(normal, key=lambda index: -scores[index]))
        for cut in range(min(len(token), 256) - 1, 0, -1)  # the bound keeps a giant token from taking quadratic time
        if token[:cut] in vocab and token[cut:] in vocab
    ]


def _byte_level(fields: Config) -> tuple[Json, bool]:
    if (name := fields.fields.get("tokenizer.ggml.pre", "default")) == "default":
        message = "the GGUF does not say how its model splits text, so it is split as Ollama and llama.cpp would"
        warnings.warn(message, stacklevel=1)
    if not isinstance(name, str) or name not in SPLITTING_RULES:
        reason = "kvfold does not know that way to split text, and a guess would give the wrong tokens"
        raise fields.error("tokenizer.ggml.pre", reason, Detail(f". It knows {', '.join(SPLITTING_RULES)}"))
    rule = SPLITTING_RULES[name]
    splits = [
        {"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated", "invert": False} for each in rule.patterns
    ]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    rules = {
        "normalizer": {"type": "NFC"} if rule.composes else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
        "decoder": to_bytes,
        "model": {"merges": _stated_merges(fields), "ignore_merges": rule.whole_words},
    }
    return rules, rule.adds_bos


def _sentencepiece(fields: Config, vocab: Mapping[str, int], merges: _Merges, *, spaced: bool) -> Json:
    def replacing(old: str, new: str) -> Json:
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    normalizers, decoders = (
        [replacing(" ", _SPACE)],
        [replacing(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}],
    )
    rules: Json = {"model": {"merges": merges, "byte_fallback": True}}
    if fields.flag("tokenizer.ggml.add_space_prefix", spaced):
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        if "[INST]" in vocab:  # Mistral's put a space before the text, and the others after each special token too
            rules["pre_tokenizer"] = {
                "type": "Metaspace",
                "replacement": _SPACE,
                "prepend_scheme": "first",
                "split": False,
            }
        else:
            normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
    return rules | {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }
