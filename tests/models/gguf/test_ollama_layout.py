"""A file from Ollama's own converter must compute what the folder that it was converted from does."""

import numpy as np
import pytest

from kvfold import KvfoldError
from kvfold.models import load_tokenizer, read_spec
from tests.models.gguf.test_architectures import assert_computes_as_folder, parts
from tests.models.gguf.writing import save_tiny_gguf, write

VECTOR = np.ones(4, np.float32)
TOWER = dict.fromkeys(("v.blk.0.attn_q.weight", "mm.mm_soft_emb_norm.weight", "a.conv1d.0.weight"), VECTOR)
VISION = {"vision.block_count": 1, "vision.image_size": 896, "mm.tokens_per_image": 256}
# For each case: Ollama's architecture, its keys (None leaves one out), its ends of tensors' names, and its own tensors.
LAYOUTS = {
    "gemma3": (
        "gemma3",
        VISION
        | {"rope.global.freq_base": 1e6, "rope.local.freq_base": 1e4}
        | {"attention.sliding_window_pattern": [True, False]},
        {},
        TOWER,
    ),
    "gemma4 with experts": ("gemma4", VISION, {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}, TOWER),
    "gpt-oss": (
        "gptoss",
        {"rope.scaling.type": None, "expert_feed_forward_length": None},
        {"attn_output.weight": "attn_out.weight", "attn_output.bias": "attn_out.bias"}
        | {"attn_sinks.weight": "attn_sinks", "post_attention_norm.weight": "ffn_norm.weight"},
        {},
    ),
    "deepseek2 as GLM": (
        "glm4moelite",
        {"attention.value_length": 20, "attention.key_length_mla": 48, "attention.value_length_mla": 32},
        {},
        {},
    ),
    "lfm2": ("lfm2", {"feed_forward_length": 12_288}, {"token_embd_norm.weight": "output_norm.weight"}, {}),
    "mistral3": (
        "mistral3",
        VISION
        | {"attention.temperature_scale": None, "rope.scaling_beta": 0.1, "rope.scaling.mscale": 1.0}
        | {"rope.scaling.yarn_log_multiplier": None, "rope.scaling.mscale_all_dim": 1.0},
        {},
        TOWER,
    ),
    "qwen35": (
        "qwen35",
        VISION | {"ssm.v_head_reordered": True, "rope.mrope_interleaved": True, "image_token_id": 5},
        {"ssm_dt.bias": "ssm_dt"},
        TOWER | {"mtp.fc.weight": VECTOR},
    ),
}


@pytest.mark.parametrize("case", LAYOUTS)
def test_a_file_computes_what_its_folder_does(tmp_path, case):
    (_, metadata, tensors), (architecture, keys, ends, extras) = parts(case), LAYOUTS[case]
    keys = {key.partition(".")[2]: value for key, value in metadata.items()} | keys
    for ours, theirs in ends.items():
        renamed = {name.replace(ours, theirs): tensor for name, tensor in tensors.items()}
        assert renamed.keys() != tensors.keys()
        tensors = renamed
    metadata = {f"{architecture}.{key}": value for key, value in keys.items() if value is not None}
    assert_computes_as_folder(write(tmp_path / "model.gguf", architecture, metadata, tensors | extras), case)


def test_the_first_layout_of_gpt_oss_is_named(tmp_path):
    path = write(tmp_path / "model.gguf", "gptoss", {}, {"blk.0.ffn_gate_up_exps.weight": VECTOR})
    with pytest.raises(KvfoldError, match="pull it again"):
        read_spec(path)


@pytest.mark.parametrize("rule", [None, "default"])
def test_text_is_split_as_by_ollama_where_the_file_does_not_say_how(tmp_path, rule):
    with pytest.warns(UserWarning, match="split as Ollama"):
        tokenizer = load_tokenizer(save_tiny_gguf(tmp_path / "model.gguf", metadata={"tokenizer.ggml.pre": rule}))
    text = "The keeper's 1234 ships, (never) there!"
    assert tokenizer.decode(tokenizer.encode(text)) == text
