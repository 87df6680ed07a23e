"""Checkpoints that hold more than the text model, and Gemma 4's table on disk."""

import json
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from kvfold import LLM, KvfoldError
from kvfold.models.files.converted import save_converted
from tests.models.running import IDS, load, logits
from tests.models.test_families import assert_same_rounding, transformers_logits
from tests.tiny_models import save_checkpoint, save_tiny_model, tiny_config, tiny_model, tiny_weights

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:`past_key_values` is deprecated")

TABLE = "model.embed_tokens_per_layer.weight"
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN = {
    "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
}
PIXTRAL = {"vision_config": TOWER | {"model_type": "pixtral", "head_dim": 8}}
WRAPPED = [
    ("gemma3", "gemma3_text", {"vision_config": TOWER}),
    ("gemma4", "gemma4_text", {"vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 8}}),
    ("gemma4_unified", "gemma4_unified_text", {"audio_config": {}}),
    ("lfm2_vl", "lfm2", {"vision_config": TOWER, "projector_hidden_size": 16}),
    ("mistral3", "mistral", PIXTRAL),
    ("mistral3", "ministral3", PIXTRAL),
    ("qwen3_5", "qwen3_5_text", QWEN),
    ("qwen3_5_moe", "qwen3_5_moe_text", QWEN),
]


@pytest.mark.parametrize(("wrapper", "family", "parts"), WRAPPED, ids=[case[1] for case in WRAPPED])
def test_the_text_model_of_a_checkpoint_that_transformers_saved(tmp_path, wrapper, family, parts):
    text = tiny_config(family)
    fields = {"text_config": text, "tie_word_embeddings": text["tie_word_embeddings"], **parts}
    config = AutoConfig.for_model(wrapper, **json.loads(json.dumps(fields)))
    whole = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    alone = tiny_model(family)
    whole.model.language_model.load_state_dict(alone.model.state_dict())
    whole.lm_head.load_state_dict(alone.lm_head.state_dict())
    whole.save_pretrained(tmp_path / "saved")
    model = load(tmp_path / "saved")
    assert_same_rounding(logits(model, IDS), transformers_logits(whole))

    saved = json.loads((tmp_path / "saved/config.json").read_text())
    newer = {name: tensor.clone() for name, tensor in whole.state_dict().items()}
    older = {name.removeprefix("model."): tensor for name, tensor in newer.items()}
    older = {name.replace("language_model.", "language_model.model."): tensor for name, tensor in older.items()}
    older["language_model.lm_head.weight"] = older.pop("lm_head.weight")
    assert any("language_model" not in name for name in older)
    for name, tensors in (("newer", newer), ("older", older)):
        assert load(save_checkpoint(tmp_path / name, saved, tensors, shards=2)).fingerprint == model.fingerprint


def test_the_outer_config_adds_eos_ids_and_ties_the_head(tmp_path):
    tensors = tiny_weights(tiny_config("qwen3_5_text", tie_word_embeddings=True))
    tensors = {name.replace("model.", "model.language_model.", 1): tensor for name, tensor in tensors.items()}
    outer = {"model_type": "qwen3_5", "text_config": tiny_config("qwen3_5_text"), "eos_token_id": [7, 9]}
    model = load(save_checkpoint(tmp_path, outer | {"tie_word_embeddings": True}, tensors))
    assert (model.eos_ids, model.spec.tied) == ({2, 7, 9}, True)
    with pytest.raises(KvfoldError, match="lacks lm_head"):
        load(save_checkpoint(tmp_path, outer, tensors))


@pytest.mark.parametrize(
    ("family", "unused", "unexplained"),
    [
        ("qwen3_5_text", ["mtp.fc", "mtp.layers.0.mlp.up_proj"], "model.layers.3.mlp.up_proj"),
        ("glm4_moe_lite", ["model.layers.2.eh_proj"], "model.layers.20.eh_proj"),
        (
            "gemma4_text",
            [f"model.layers.{layer}.self_attn.{name}" for layer in (2, 3) for name in ("k_proj", "v_proj", "k_norm")],
            "model.layers.1.self_attn.v_norm",
        ),
    ],
)
def test_tensors_that_are_published_but_not_needed_give_no_warning(tmp_path, family, unused, unexplained):
    config = tiny_config(family)
    tensors = tiny_weights(config) | {f"{name}.weight": torch.ones(1) for name in (*unused, unexplained)}
    with pytest.warns(UserWarning, match=f"ignoring 1 tensors.*{unexplained}"):
        load(save_checkpoint(tmp_path, config, tensors))


def mapped_file(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, stop = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < stop:
            return Path(line.split(maxsplit=5)[-1])
    return None


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_per_layer_table_stays_in_its_file(tmp_path):
    config = tiny_config("gemma4_text")
    tensors = {name: tensor.bfloat16() for name, tensor in tiny_weights(config).items()}
    model = load(save_checkpoint(tmp_path / "published", config, tensors), "int4")
    save_converted(tmp_path / "converted", model.tensors, config=model.config, weights="int4", backend=model.backend)
    converted = load(tmp_path / "converted", "int4")
    assert mapped_file(model.tensors[TABLE]) == tmp_path / "published/model.safetensors"
    assert mapped_file(converted.tensors[TABLE]) == tmp_path / "converted/kvfold.safetensors"
    assert torch.equal(logits(converted), logits(model))


def test_the_per_layer_table_counts_in_the_fingerprint_but_not_in_the_weights(tmp_path):
    config = tiny_config("gemma4_text")
    tensors = tiny_weights(config)
    model = load(save_checkpoint(tmp_path / "a", config, tensors))
    tensors[TABLE][-1, -1] += 1
    assert load(save_checkpoint(tmp_path / "b", config, tensors)).fingerprint != model.fingerprint
    longer = config | {"vocab_size_per_layer_input": 2 * len(tensors[TABLE])}
    tensors[TABLE] = tensors[TABLE].repeat(2, 1)
    assert load(save_checkpoint(tmp_path / "c", longer, tensors)).weight_bytes == model.weight_bytes


def test_a_part_that_is_not_text_is_named(tmp_path):
    text = {"type": "text", "text": "What is this?"}
    parts = {"input_audio": {"type": "input_audio"}, "video": {"type": "video"}}
    with LLM(save_tiny_model(tmp_path)) as llm:
        assert llm.chat([{"role": "user", "content": [text]}], max_tokens=1).token_ids
        for kind, part in parts.items():
            with pytest.raises(KvfoldError, match=f"message 0 has a part of type '{kind}'"):
                llm.chat([{"role": "user", "content": [text, part]}])
