"""LoRA adapters, merged at load, against PEFT running them unmerged."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from kvfold import KvfoldError
from kvfold.models import load_tokenizer
from kvfold.models.storage import fingerprint
from tests.models.quantized.goldens import MODULE, golden
from tests.models.running import IDS, load, logits
from tests.tiny_models import save_checkpoint, save_tiny_model, tiny_model

A, B = (f"base_model.model.{MODULE}.lora_{side}.weight" for side in "AB")


def save_adapter(folder, base=None, tensors=None, **fields):
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "base_model_name_or_path": base and str(base), **fields}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors or {A: torch.ones(2, 96), B: torch.ones(64, 2)}, folder / "adapter_model.safetensors")
    return folder


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("tied", "options"),
    [
        (False, {"target_modules": "all-linear", "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"1.mlp.up_proj": 9}}),
        (False, {"target_modules": ["embed_tokens", "q_proj"], "use_rslora": True}),
        (True, {"target_modules": ["lm_head"]}),
    ],
)
def test_an_adapter_alone_or_beside_its_base(tmp_path, tied, options):
    import peft

    base = save_tiny_model(tmp_path / "base", tie_word_embeddings=tied)
    config = peft.LoraConfig(r=4, lora_alpha=2, init_lora_weights=False, **options)
    adapted = peft.get_peft_model(tiny_model(tie_word_embeddings=tied), config)
    adapted.peft_config["default"].base_model_name_or_path = str(base)
    adapted.save_pretrained(tmp_path / "adapter")
    expected = adapted(torch.tensor([IDS[:12]])).logits[0].detach()

    assert (logits(load(base), IDS[:12]) - expected).abs().max() > 0.3
    alone = load(tmp_path / "adapter")
    torch.testing.assert_close(logits(alone, IDS[:12]), expected, rtol=0, atol=0.03)
    assert load_tokenizer(tmp_path / "adapter").encode("the birds") == load_tokenizer(base).encode("the birds")
    shutil.copytree(tmp_path / "adapter", base, dirs_exist_ok=True)
    assert load(base).fingerprint == alone.fingerprint


def test_the_fingerprint_follows_the_adapter(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "_SETTLED_NS", 0)
    monkeypatch.setattr(fingerprint, "user_cache_path", lambda _: tmp_path / "cache")
    folder = save_tiny_model(tmp_path / "model", tokenizer=False)
    seen = {load(folder).fingerprint, load(save_adapter(folder)).fingerprint}
    config = folder / "adapter_config.json"
    config.write_text(config.read_text().replace('"lora_alpha": 4', '"lora_alpha": 16'))
    seen.add(load(folder).fingerprint)
    save_file({A: torch.ones(1, 96), B: -torch.ones(64, 1)}, folder / "adapter_model.safetensors")
    assert len(seen | {load(folder).fingerprint}) == 4


def test_a_quantized_base_needs_a_format(tmp_path):
    files, name = golden("gptq-4-act-order"), f"{MODULE}.weight"
    left, right = torch.randn(32, 2), torch.randn(2, 96)
    folder = save_adapter(save_checkpoint(tmp_path, files.config, files.tensors), tensors={A: right, B: left})
    with pytest.raises(KvfoldError, match=r"adapter into gptq weights .* weights$"):
        load(folder, None)
    model = load(folder, "f32")
    expected = files.float_tensors[name] + 2 * left @ right
    torch.testing.assert_close(model.tensors[name].dequantize(model.backend), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"bias": "all"}, "bias"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"a_later_variant": True}, "a_later_variant"),
        ({"alpha_pattern": {"(": 1}}, "regular expression"),
        ({"base_model_name_or_path": None}, "must name the base model"),
        ({"base_model_name_or_path": "./nowhere"}, "base_model_name_or_path.*no folder"),
        ({"tensors": {A: torch.ones(2, 96)}}, "not an A and a B"),
        ({"tensors": {A: torch.ones(2, 95), B: torch.ones(64, 2)}}, r"for a matrix of \[64, 96\]"),
        ({"tensors": {A.replace("layers.0", "layers.7"): torch.ones(2, 96)}}, "layers.7.*base model lacks"),
        ({"tensors": {A.replace("lora_A", "lora_magnitude_vector"): torch.ones(64)}}, "lora_magnitude_vector"),
    ],
)
def test_anything_else_is_named(tmp_path, fields, message):
    base = save_tiny_model(tmp_path / "base", tokenizer=False)
    with pytest.raises(KvfoldError, match=message):
        load(save_adapter(tmp_path / "adapter", base, **fields))


def test_an_adapter_of_an_adapter_is_refused(tmp_path):
    with pytest.raises(KvfoldError, match="only an adapter too"):
        load(save_adapter(tmp_path, tmp_path))
    base = save_adapter(save_tiny_model(tmp_path / "base", tokenizer=False))
    with pytest.raises(KvfoldError, match="has an adapter too"):
        load(save_adapter(tmp_path / "adapter", base))
