import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from kvfold import LLM, Encoder, KvfoldError
from tests.encoders.tiny import TEXTS, oracle, save_encoder, save_modules
from tests.engine.helpers import bit_exact
from tests.models.test_source import REPO, hub  # noqa: F401
from tests.tiny_models import save_tiny_model, tiny_model

POOLING = "1_Pooling/config"


def exact(folder, **options):
    return Encoder(folder, weights="f32", threads=1, **options)


def assert_near(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-4)


@pytest.mark.parametrize(
    ("family", "fields"),
    [("bert", {}), ("bert", {"hidden_act": "gelu_new"}), ("xlm-roberta", {"type_vocab_size": 1}), ("nomic_bert", {})],
)
def test_a_family_computes_what_transformers_does(tmp_path, family, fields):
    model = save_encoder(tmp_path, family, **fields)
    assert_near(exact(tmp_path).embed(TEXTS), [oracle(model, text).mean(0) for text in TEXTS])


def test_nomic_berts_published_config(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 50}
    model = save_encoder(tmp_path, "nomic_bert", rope_parameters=rope)
    config = {"model_type": "nomic_bert", "n_embd": 64, "n_layer": 2, "n_head": 4, "n_inner": 96, "n_positions": 8192}
    config |= {"vocab_size": model.config.vocab_size, "rotary_emb_base": 50, "rotary_emb_fraction": 1.0}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_near((encoder := exact(tmp_path)).embed(TEXTS[3]), oracle(model, TEXTS[3]).mean(0))
    assert encoder.max_context == 2048


@pytest.mark.parametrize(("family", "labels"), [("bert", 1), ("bert", 2), ("xlm-roberta", 1)])
def test_a_cross_encoder_has_transformers_scores(tmp_path, family, labels):
    model = save_encoder(tmp_path, family, labels=labels)
    logits = [torch.tensor(oracle(model, "the ships?", text)) for text in TEXTS[::2]]
    scores = [float(each.sigmoid() if labels == 1 else each.softmax(0)[1]) for each in logits]
    ranked = (encoder := exact(tmp_path)).rerank("the ships?", TEXTS[::2])
    assert [each.index for each in ranked] == np.argsort(scores)[::-1].tolist()
    assert_near([each.score for each in ranked], sorted(scores, reverse=True))
    assert encoder.rerank("the ships?", TEXTS[::2], top_n=1) == ranked[:1]


@bit_exact
def test_a_text_has_the_same_bits_alone_in_a_batch_and_on_any_threads(tmp_path):
    save_encoder(tmp_path)
    texts, encoder = TEXTS * 5, Encoder(tmp_path, threads=2)
    with ThreadPoolExecutor(3) as threads:
        alone = np.stack([*threads.map(encoder.embed, texts)])
    assert np.array_equal(Encoder(tmp_path, threads=1).embed(texts), alone)
    assert encoder.embed([]).shape == (0, 64)


def test_the_sentence_transformers_files_are_followed(tmp_path):
    model, matrix, bias = save_encoder(tmp_path), torch.randn(10, 128) / 10, torch.randn(10)
    files = {
        POOLING: {"pooling_mode_max_tokens": True, "pooling_mode_mean_tokens": True, "include_prompt": False},
        "2_Dense/config": {"in_features": 128, "out_features": 10},
        "sentence_bert_config": {"max_seq_length": 60},
        "config_sentence_transformers": {"prompts": {"query": "of the ", "none": ""}, "default_prompt_name": "query"},
    }
    save_modules(tmp_path, "Pooling", "Dense", "Normalize", **files)
    save_file({"linear.weight": matrix, "linear.bias": bias}, tmp_path / "2_Dense/model.safetensors")

    def expected(rows):
        return np.tanh(matrix.numpy() @ np.concatenate([rows.max(0), rows.mean(0)]) + bias.numpy())

    encoder, vector = exact(tmp_path), expected(oracle(model, "of the ships")[3:])
    assert (encoder.max_context, encoder.dimensions) == (60, 10)
    assert_near(encoder.embed("ships"), vector / np.linalg.norm(vector))
    assert_near(encoder.embed("ships", dimensions=4), vector[:4] / np.linalg.norm(vector[:4]))
    assert_near(encoder.embed("ships", prompt_name="none", normalize=False), expected(oracle(model, "ships")))
    with pytest.raises(KvfoldError, match="the model has query, none"):
        encoder.embed("ships", prompt_name="document")


def test_only_what_a_model_of_the_hub_needs_is_fetched(hub):  # noqa: F811
    save_encoder(hub.folder)
    (hub.folder / "sentence_bert_config.json").write_text('{"max_seq_length": 9}')
    (hub.folder / "vocab.txt").write_text("")
    (hub.folder / "tokenizer_config.json").write_text('{"model_max_length": 77}')
    assert exact(REPO).max_context == 77
    assert "vocab.txt" not in hub.sent
    hub.requests.clear()
    assert exact(REPO).embed("ships").shape == (64,)
    assert hub.requests == []


def test_tensorflows_names_under_a_prefix(tmp_path):
    model = save_encoder(tmp_path)
    tensors = load_file(path := tmp_path / "model.safetensors")
    old = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x.clone()
        for name, x in tensors.items()
    }
    save_file(old, path)
    assert_near(exact(tmp_path).embed("ships"), oracle(model, "ships").mean(0))


@pytest.mark.parametrize("mode", ["lasttoken", "mean"])
def test_a_decoder_embeds_without_its_head(tmp_path, mode):
    save_modules(save_tiny_model(tmp_path, "qwen3"), "Pooling", **{POOLING: {"pooling_mode": mode}})
    tensors = load_file(path := tmp_path / "model.safetensors")
    save_file({name.removeprefix("model."): x.clone() for name, x in tensors.items() if name != "lm_head.weight"}, path)
    texts, model = ["a", TEXTS[3] * 4, "the birds"], tiny_model("qwen3").model
    with exact(tmp_path) as encoder, torch.no_grad():
        rows = [model(torch.tensor([passage.ids]))[0][0] for passage in encoder._engine.read(texts)]
        expected = [each[-1] if mode == "lasttoken" else each.mean(0) for each in rows]
        np.testing.assert_allclose(encoder.embed(texts), expected, atol=5e-3)


def test_a_long_text_is_refused_with_both_lengths_or_cut_on_request(tmp_path):
    model = save_encoder(tmp_path)
    encoder = exact(tmp_path, max_context=10)
    with pytest.raises(KvfoldError, match="text 1 has 11 tokens, and the model reads 10"):
        encoder.embed(["the " * 8, "the " * 9])
    with pytest.raises(KvfoldError, match=r"text 0 has at least \d{3} tokens"):
        encoder.embed("the " * 2_000_000)
    expected = oracle(model, "of " + "the " * 7).mean(0)
    for text in ("of " + "the " * 9, "of " + "the " * 2_000_000):
        assert_near(encoder.embed(text, truncate=True), expected)
    assert_near(encoder.embed("of" + " " * 50_000 + "the " * 7), expected)


@pytest.mark.parametrize(("given", "kept"), [((2, 20), (2, 5)), ((20, 1), (6, 1)), ((20, 20), (3, 4))])
def test_a_pair_is_cut_in_its_longer_part(tmp_path, given, kept):
    model = save_encoder(tmp_path, labels=1)
    encoder, query, document = exact(tmp_path, max_context=10), "of " * given[0], "the " * given[1]
    with pytest.raises(KvfoldError, match=f"document 0 and the query have {sum(given) + 3} tokens"):
        encoder.rerank(query, [document])
    logits = [each.logit for each in encoder.rerank(query, [document] * 2, truncate=True)]
    assert_near(logits, [oracle(model, "of " * kept[0], "the " * kept[1])[0]] * 2)


@pytest.mark.parametrize(
    ("kinds", "files", "cause"),
    [
        (("Pooling", "LSTM"), {}, "lists Transformer, Pooling, LSTM"),
        (("Pooling",), {}, "1_Pooling/config.json"),
        (("Pooling",), {POOLING: {"pooling_mode_weightedmean_tokens": True}}, "pools by weightedmean"),
        (("Pooling", "Dense"), {POOLING: {}, "2_Dense/config": {}}, "model.safetensors"),
        ((), {"modules": [{"type": "Transformer"}, {"type": "Pooling", "path": "../x"}]}, "a folder beside it"),
        ((), {"modules": {}}, "a list of JSON objects"),
    ],
)
def test_modules_that_cannot_be_followed_are_named(tmp_path, kinds, files, cause):
    save_encoder(tmp_path)
    save_modules(tmp_path, *kinds, **files)
    with pytest.raises(KvfoldError, match=cause):
        Encoder(tmp_path)


def test_each_misuse_is_named(tmp_path):
    save_encoder(folder := tmp_path / "bert")
    encoder = exact(folder)
    for cause, misuse in {
        "use kvfold.Encoder": lambda: LLM(folder),
        "use kvfold.LLM": lambda: Encoder(save_tiny_model(tmp_path / "llama")),
        "embeds, and cannot rerank": lambda: encoder.rerank("a", ["b"]),
        "a list of strings": lambda: encoder.embed([[1, 2]]),
        "lone surrogate": lambda: encoder.embed("\ud83d"),
        "dimensions": lambda: encoder.embed("a", dimensions=65),
        "own limit is 200": lambda: Encoder(folder, max_context=201),
        "is closed": lambda: (encoder.close(), encoder.embed("a")),
    }.items():
        with pytest.raises(KvfoldError, match=cause):
            misuse()


@pytest.mark.hub
def test_minilm_has_transformers_vectors_by_default():
    from transformers import AutoModel, AutoTokenizer

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", [*TEXTS, "Ça coûte très cher.", "今天的天气很好。"]
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    with Encoder(name, threads=1) as encoder, torch.no_grad():
        assert encoder.max_context == 256
        for text, vector in zip(texts, encoder.embed(texts), strict=True):
            expected = model(**tokenizer(text, return_tensors="pt"))[0][0].mean(0)
            assert float(torch.from_numpy(vector) @ expected / expected.norm()) > 0.998
