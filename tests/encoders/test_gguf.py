"""Encoders' GGUFs, laid out as llama.cpp's converter lays them out. The library names the tensors."""

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from kvfold import Encoder, KvfoldError
from kvfold.models import load_tokenizer
from tests.encoders.tiny import MARKERS, TEXTS, TOKENS, oracle, save_encoder
from tests.models.gguf.writing import quantized, save_tiny_gguf, write

KEYS = {"embedding_length": 64, "block_count": 2, "feed_forward_length": 96, "attention.head_count": 4}
KEYS |= {"context_length": 200, "attention.layer_norm_epsilon": 1e-12, "attention.causal": False, "pooling_type": 2}
WORDPIECE = {
    "model": "bert",
    "tokens": [each if each in MARKERS else each[2:] if each[:2] == "##" else f"\u2581{each}" for each in TOKENS],
    "token_type": [3 if each in MARKERS else 1 for each in TOKENS],
    "unknown_token_id": 1,
    "bos_token_id": 2,
    "seperator_token_id": 3,
}


def convert(folder, architecture="bert", *, tokenizer=WORDPIECE, kind=None, keeps_pooler=False):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper().replace("-", "_")], 2)
    head = {"classifier.weight": "cls.output.weight", "classifier.bias": "cls.output.bias"}
    head |= {"pooler.dense.weight": "cls.weight", "pooler.dense.bias": "cls.bias"}
    tensors = {
        head.get(bare) or names.get_name(bare, (".weight", ".bias")): x[0] if x.shape[:-1] == (1,) else x
        for name, x in load_file(folder / "model.safetensors").items()
        if "pooler" not in (bare := name.removeprefix("bert.")) or keeps_pooler
    }
    metadata = {f"{architecture}.{key}": value for key, value in KEYS.items()}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()}
    return write(folder / "model.gguf", architecture, metadata, quantized(tensors, kind) if kind else tensors)


@pytest.mark.parametrize(("family", "types"), [("bert", 2), ("bert", 1), ("nomic_bert", 2)])
def test_a_file_computes_what_its_folder_does(tmp_path, family, types):
    model = save_encoder(tmp_path, family, type_vocab_size=types)
    encoder = Encoder(convert(tmp_path, family.replace("_", "-")), weights="f32", threads=1)
    np.testing.assert_allclose(
        encoder.embed(TEXTS, normalize=False), [oracle(model, text)[0] for text in TEXTS], atol=2e-4
    )


def test_a_quantized_file_keeps_its_codes(tmp_path):
    expected = oracle(save_encoder(tmp_path), TEXTS[3])[0]
    encoder = Encoder(convert(tmp_path, kind=gguf.GGMLQuantizationType.Q8_0), threads=1)
    assert (encoder.weights, encoder.embed(TEXTS[3]) @ expected / np.linalg.norm(expected) > 0.995) == ("Q8_0", True)


def test_a_reranker_needs_its_pooler(tmp_path):
    model = save_encoder(tmp_path, labels=1)
    with pytest.raises(KvfoldError, match="left out the pooler"):
        Encoder(convert(tmp_path))
    (ranked,) = Encoder(convert(tmp_path, keeps_pooler=True), weights="f32", threads=1).rerank("ships?", TEXTS[:1])
    assert ranked.logit == pytest.approx(oracle(model, "ships?", TEXTS[0])[0], abs=2e-4)


def test_a_unigram_tokenizer(tmp_path):
    save_encoder(tmp_path)
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "\u2581", "a", "b", "\u2581a", "ab"]
    fields = {
        "model": "t5",
        "tokens": tokens,
        "scores": [-1.0] * 7 + [-9.0, -1.5],
        "token_type": [3, 3, 3, 2] + [1] * 5,
    }
    path = convert(tmp_path, tokenizer=fields | {"bos_token_id": 0, "eos_token_id": 2, "unknown_token_id": 3})
    assert Encoder(path)._engine.read([" ab  c "])[0].ids == [0, 4, 8, 4, 3, 2]


def test_a_decoder_that_embeds_ends_each_text_with_its_eos(tmp_path):
    path = save_tiny_gguf(tmp_path / "model.gguf", metadata={"llama.pooling_type": 3})
    plain = load_tokenizer(path).encode("the birds", add_special_tokens=False)
    with Encoder(path, threads=1) as encoder:
        assert encoder._engine.read(["the birds"])[0].ids == [*plain, 2]
        assert np.linalg.norm(encoder.embed("the birds")) == pytest.approx(1)
