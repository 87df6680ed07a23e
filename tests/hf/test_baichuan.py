"""Baichuan under transformers' Auto classes, against the engine, which tests/models holds to a float64 model."""

import json

import pytest
import torch
from jinja2 import TemplateError
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvfold
from kvfold.hf import dense
from kvfold.models import load_tokenizer
from tests.hf.support import assert_near, padded, tokens
from tests.models.running import load, logits
from tests.tiny_models import save_sentencepiece, save_tiny_model

ALIBI = {"max_position_embeddings": None, "model_max_length": 512, "hidden_size": 96, "num_attention_heads": 6}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " the ships, 灯塔"},
    {"role": "assistant", "content": "the birds "},
    {"role": "user", "content": "winter"},
]


def published(folder, tokenizer_class="BaichuanTokenizer", **fields):
    """A folder as the hub has it: it asks for code of its own, which must never run."""
    kvfold.register_models()
    remote = {"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Model"}
    save_tiny_model(folder, "baichuan", auto_map=remote, architectures=["BaiChuanForCausalLM"], **fields)
    (folder / "remote.py").write_text("raise SystemExit('remote code ran')")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not None}))
    file = folder / "tokenizer_config.json"
    asks = {"tokenizer_class": tokenizer_class, "auto_map": {"AutoTokenizer": ["remote.Tokenizer", None]}}
    file.write_text(json.dumps(json.loads(file.read_text()) | asks))
    return folder


@pytest.mark.parametrize("positions", [{}, ALIBI], ids=["7B", "13B"])
@pytest.mark.parametrize("version", [{}, {"norm_head": True}], ids=["v1", "v2"])
def test_every_path_gives_the_engines_logits(positions, version, tmp_path, monkeypatch):
    monkeypatch.setattr(dense, "QUERY_BLOCK", 32)
    folder, ids = published(tmp_path / "source", **positions, **version), tokens(1, 80)
    model, expected = AutoModelForCausalLM.from_pretrained(folder), logits(load(folder), ids[0].tolist())

    def check(model):
        first = model(ids[:, :70])
        rest = model(ids[:, 70:], past_key_values=first.past_key_values)
        assert_near(torch.cat([first.logits, rest.logits], dim=1)[0], expected)

    check(model)
    model.save_pretrained(tmp_path / "float")
    check(AutoModelForCausalLM.from_pretrained(tmp_path / "float"))
    check(kvfold.optimize(model, kv="f16"))
    check(kvfold.optimize(model, weights="f32", kv="f16"))
    assert model.kvfold.last_call == "fused"
    kvfold.save_low_bit(model, tmp_path / "low")
    check(kvfold.load_low_bit(tmp_path / "low", kv="f16"))
    assert_near(logits(load(tmp_path / "low"), ids[0].tolist()), expected, 1e-4)


@pytest.mark.parametrize("weights", ["stock", None, "f32"])
def test_alibi_gives_padding_no_position(weights, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(published(tmp_path, **ALIBI))
    ids, mask = padded([40, 30]).values()
    mask[0, 5:25] = 0
    expected = [model(row[real.bool()][None]).logits[0, -1] for row, real in zip(ids, mask, strict=True)]
    if weights != "stock":
        kvfold.optimize(model, weights=weights, kv="f16")
    assert_near(model(ids, attention_mask=mask).logits[:, -1], torch.stack(expected))
    assert model(ids, attention_mask=mask, output_attentions=True).attentions[1].shape == (2, 6, 40, 40)


@pytest.mark.parametrize(("name", "prefix_space"), [("BaichuanTokenizer", False), ("BaiChuanTokenizer", True)])
def test_the_tokenizer_and_chat_format_are_the_engines(name, prefix_space, tmp_path):
    folder = published(tmp_path / "source", name)
    save_sentencepiece(tmp_path, prefix_space=prefix_space)
    (tmp_path / "tokenizer.model").replace(folder / "tokenizer.model")
    AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path / "saved")
    engine, text = load_tokenizer(folder), "the  keeper wrote: 灯塔\n"
    for tokenizer in map(AutoTokenizer.from_pretrained, (folder, tmp_path / "saved")):
        ids = tokenizer(text).input_ids
        assert ids == engine.encode(text)
        assert tokenizer.decode([*ids, tokenizer.eos_token_id]) == text + "</s>"
        assert tokenizer.decode([*ids, tokenizer.eos_token_id], skip_special_tokens=True) == text
        assert tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"] == engine.encode_chat(CHAT)
    with pytest.raises(TemplateError, match="role tool"):
        tokenizer.apply_chat_template([{"role": "tool", "content": ""}])
    with_bos = AutoTokenizer.from_pretrained(folder, add_bos_token=True)(text, return_special_tokens_mask=True)
    assert (with_bos.input_ids, with_bos.special_tokens_mask) == ([1, *ids], [1] + [0] * len(ids))
