"""A tokenizer rebuilt from a GGUF's metadata, against the one that the metadata was made from."""

import json
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
from huggingface_hub import hf_hub_download
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kvfold import KvfoldError
from kvfold.models.text.gguf import stop_ids, tokenizer_files
from kvfold.models.text.splitting import SPLITTING_RULES
from tests.tiny_models import TEXT, save_sentencepiece

SAMPLES = [
    TEXT,
    "def f(x):\n\tif x >= 10:\r\n        return {'a': [1, 2]}  # it's DONE\n\n\n",
    "3.14159 1,000,000 20240131 ½ ²",
    "👩‍👩‍👧 🚀✅ café cafe\u0301",
    "我想在apple工作。こんにちは、안녕하세요",
    "<|im_start|>user\n  Hi <|im_end|>\n<|im_start|>",
]


def named(**fields):
    return {f"tokenizer.ggml.{name}": value for name, value in fields.items()}


def rebuilt(metadata):
    """The tokenizer that is made directly must be the one that a converted model's file holds."""
    files = tokenizer_files(metadata)
    direct = files.tokenizer()
    assert direct.to_str() == tokenizers.Tokenizer.from_str(files["tokenizer.json"].decode()).to_str()
    return direct


def byte_level(tokens, kinds, **fields):
    return named(**{"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "token_type": kinds, "merges": []} | fields)


@pytest.fixture(scope="module")
def smollm():
    text = Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")).read_text()
    saved = json.loads(text)
    tokens, added = sorted(saved["model"]["vocab"], key=saved["model"]["vocab"].get), len(saved["added_tokens"])
    metadata = byte_level(
        tokens, [3] * added + [1] * (len(tokens) - added), pre="smollm", merges=saved["model"]["merges"]
    )
    return tokenizers.Tokenizer.from_str(text), rebuilt(metadata)


@settings(max_examples=100)
@given(st.lists(st.sampled_from(SAMPLES) | st.text() | st.text(" \n1a'"), max_size=4).map("".join))
@example("".join(SAMPLES))
def test_smollm2_gets_the_same_ids(smollm, text):
    original, ours = smollm
    assert ours.encode(text).ids == original.encode(text).ids


@pytest.mark.parametrize("spaced", [False, True])
def test_sentencepiece_scores_give_the_same_ids(tmp_path, spaced):
    save_sentencepiece(tmp_path, prefix_space=spaced)
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    ids = list(range(len(pieces)))
    kinds = [2 if pieces.is_unknown(i) else 3 if pieces.is_control(i) else 6 if pieces.is_byte(i) else 1 for i in ids]
    ours = rebuilt(
        named(
            model="llama",
            tokens=pieces.id_to_piece(ids),
            scores=pieces.get_score(ids),
            token_type=kinds,
            add_space_prefix=spaced,
        )
    )
    for text in SAMPLES:
        assert ours.encode(text).ids == pieces.encode(text)
        assert ours.decode(pieces.encode(text)) == text


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", "I|'|M| camelCase| 12345|!|\n"),
        ("smollm", "I|'|M| camelCase| |1|2|3|4|5|!|\n"),
        ("llama-bpe", "I|'M| camelCase| |123|45|!\n"),
        ("qwen2", "I|'M| camelCase| |1|2|3|4|5|!\n"),
        ("tekken", "I|'M| camel|Case| |1|2|3|4|5|!\n"),
        ("gpt-4o", "I'M| camel|Case| |123|45|!\n"),
        ("deepseek-v3", "I|'M| camelCase| |123|45|!\n"),
    ],
)
def test_each_rule_cuts_where_it_should(name, words):
    text = words.replace("|", "")
    cuts = rebuilt(byte_level(["a"], [1], pre=name)).pre_tokenizer.pre_tokenize_str(text)
    assert "|".join(text[start:end] for _, (start, end) in cuts) == words


@pytest.mark.parametrize("name", SPLITTING_RULES)
def test_no_rule_loses_text(name):
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    ours, text = rebuilt(byte_level(alphabet, [1] * 256, pre=name)), "".join(SAMPLES).replace("\u0301", "")
    assert ours.decode(ours.encode(text).ids) == text


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"pre": "new"}, 'pre="new".*smollm'),
        ({"pre": None}, "pre=null"),
        ({"model": "bert"}, "bert"),
        ({"token_type": [1]}, "token_type is not a list of 2 "),
        ({"merges": None}, "merges"),
    ],
)
def test_what_is_unknown_or_damaged_is_named(fields, message):
    with pytest.raises(KvfoldError, match=message):
        tokenizer_files(byte_level(["a", "b"], [1, 1], **fields))


def test_padding_and_repeats_move_no_id():
    ours = rebuilt(byte_level(["a", "a", "<x>", "b", "[PAD4]"], [1, 1, 4, 1, 5]))
    assert (ours.encode("b<x>a").ids, ours.get_vocab_size()) == ([3, 2, 0], 4)


def test_stop_tokens_are_those_stated_and_those_that_end_a_turn():
    tokens = ["</s>", "<|end|>", "<|im_end|>", "<|user|>", "<|return|>"]
    stated = {"eos_token_id": 0, "eot_token_id": 3, "eom_token_id": 2**32 - 1}
    assert stop_ids(byte_level(tokens[:4], [3, 3, 1, 3], **stated)) == [0, 1, 2, 3]
    assert stop_ids(byte_level(tokens, [3] * 5)) == [2, 4]


@pytest.mark.parametrize("kind", [1, 5], ids=["as text", "as unused"])
def test_markers_are_markers_however_they_are_typed(kind):
    markers = ["<|im_start|>", "<start_of_turn>", "[INST]", "<think>", "<|im_end|>", "<end_of_turn>"]
    tokens = ["<div>", "<|user|>", *markers]
    metadata = byte_level(tokens, [1, 1] + [kind] * 6) | {"tokenizer.chat_template": "".join(markers[:4])}
    ours = rebuilt(metadata)
    assert ours.encode("".join(tokens[1:])).ids == [1, 2, 3, 4, 5, 6, 7]
    assert ours.decode(range(8)) == "<div><think>"
    assert 0 not in ours.get_added_tokens_decoder()
    assert stop_ids(metadata) == [6, 7]


@pytest.mark.parametrize(("model", "adds"), [("gemma4", True), ("gpt2", False)])
def test_only_gemma_4_gets_a_bos_that_its_file_declines(model, adds):
    files = tokenizer_files(byte_level(["<bos>", "a"], [3, 1], model=model, bos_token_id=0, add_bos_token=False))
    assert json.loads(files["tokenizer_config.json"])["add_bos_token"] is adds
