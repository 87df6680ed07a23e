"""Each architecture's file must compute what the folder that it was converted from does."""

import math

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from kvfold.models import Matrix, open_files, save_converted
from kvfold.models.compute.rope import Llama3Scaling, Rope
from kvfold.models.files.sizes import own_sizes
from tests.models.gguf.writing import converted, quantized, random_blocks, write
from tests.models.running import IDS, kl, load, logits
from tests.tiny_models import save_tiny_model, tiny_config

YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64}
YARN_KEYS = {"rope.scaling.type": "yarn", "rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 64}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
DIVISORS = Rope(16, 1e4).frequencies(1) / Rope(16, 1e4, Llama3Scaling(8, 64, 1, 4)).frequencies(1)
SHORT, LONG = [1 + pair / 8 for pair in range(6)], [1.0 + pair for pair in range(6)]
QWEN35 = {
    "rope.dimension_count": 8,
    "rope.dimension_sections": [2, 1, 1, 0],
    "ssm.conv_kernel": 4,
    "ssm.state_size": 16,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 6,
    "ssm.inner_size": 96,
}
DELTA_NET = {"linear_num_value_heads": 6, "linear_value_head_dim": 16}
GEMMA4 = {
    "attention.sliding_window": 70,
    "attention.key_length": 32,
    "attention.key_length_swa": 16,
    "rope.freq_base": 1e6,
    "final_logit_softcapping": 10.0,
}
PROPORTIONAL = {"rope_freqs.weight": [1] * 4 + [1e30] * 12}
LATENT = {"qk_nope_head_dim": 32}
DEEPSEEK = {
    "attention.head_count_kv": 1,
    "attention.key_length": 48,
    "attention.value_length": 32,
    "attention.key_length_mla": 48,
    "attention.value_length_mla": 20,
    "attention.q_lora_rank": 48,
    "attention.kv_lora_rank": 32,
    "rope.dimension_count": 16,
    "leading_dense_block_count": 1,
    "expert_count": 8,
    "expert_shared_count": 1,
}
SIGMOID = DEEPSEEK | {"expert_weights_norm": True}
# The family, its config's fields, the file's keys, and any tensors that stand for fields.
CASES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, {}, {}),
    "llama 3": (
        "llama",
        {"rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {},
        {"rope_freqs.weight": DIVISORS.tolist()},
    ),
    "llama as mistral": ("mistral", {"sliding_window": 20}, {"attention.sliding_window": 20}, {}),
    "mistral3": (
        "ministral3",
        {},
        YARN_KEYS
        | {"rope.freq_base": 1e6, "rope.scaling.yarn_log_multiplier": 1.0, "attention.temperature_scale": 0.1},
        {},
    ),
    "smollm3": ("smollm3", {}, {"rope.freq_base": 2e6, "attention.rope_pattern": [True, False]}, {}),
    "baichuan": ("baichuan", {}, {}, {}),
    "qwen2": ("qwen2", {"rope_scaling": YARN}, YARN_KEYS, {}),
    "qwen2 with attention_factor": (
        "qwen2",
        {"rope_scaling": YARN | {"attention_factor": 1.0}},
        YARN_KEYS | {"rope.scaling.yarn_attn_factor": 1.0},
        {},
    ),
    "qwen2 with attn_factor": (
        "qwen2",
        {"rope_scaling": YARN},
        YARN_KEYS | {"rope.scaling.yarn_attn_factor": 1 / (1 + 0.1 * math.log(32))},
        {},
    ),
    "qwen3": ("qwen3", {}, {}, {}),
    "qwen3moe": ("qwen3_moe", {"norm_topk_prob": True}, {}, {}),
    "qwen35": (
        "qwen3_5_text",
        DELTA_NET,
        QWEN35 | {"full_attention_interval": 2, "block_count": 4, "nextn_predict_layers": 1},
        {"blk.3.attn_norm.weight": [1], "blk.3.nextn.enorm.weight": [1]},
    ),
    "qwen35moe": (
        "qwen3_5_moe_text",
        DELTA_NET,
        QWEN35 | {"attention.recurrent_layers": [True, False, True], "expert_shared_feed_forward_length": 48},
        {},
    ),
    "lfm2": (
        "lfm2",
        {},
        {
            "attention.head_count_kv": [0, 2, 0],
            "feed_forward_length": 64,
            "shortconv.l_cache": 3,
            "rope.freq_base": 1e6,
        },
        {},
    ),
    "gemma3": (
        "gemma3_text",
        {"query_pre_attn_scalar": 16, "sliding_window": 20, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        {"attention.sliding_window": 20, "attention.sliding_window_pattern": 2, "rope.scaling.factor": 8.0},
        {},
    ),
    "gemma4": (
        "gemma4_text",
        {},
        GEMMA4
        | {
            "attention.sliding_window_pattern": [True, False] * 2,
            "attention.shared_kv_layers": 2,
            "feed_forward_length": [96, 96, 192, 192],
            "embedding_length_per_layer_input": 8,
        },
        PROPORTIONAL | {"blk.3.attn_k_norm.weight": [1]},
    ),
    "gemma4 with experts": (
        "gemma4_text",
        {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
        | {"num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32},
        GEMMA4
        | {"attention.sliding_window_pattern": [True, False] * 2, "attention.head_count_kv": [2, 1] * 2}
        | {"expert_used_count": 2},
        PROPORTIONAL,
    ),
    "gpt-oss": (
        "gpt_oss",
        {"swiglu_limit": 7.0, "sliding_window": 20},
        YARN_KEYS
        | {"rope.scaling.original_context_length": 4096, "rope.freq_base": 150_000.0, "attention.sliding_window": 20}
        | {"expert_count": 8, "expert_feed_forward_length": 96},
        {},
    ),
    "phi3": (
        "phi3",
        {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 128}
        | {"rope_scaling": {"type": "longrope", "short_factor": SHORT, "long_factor": LONG}},
        {"rope.dimension_count": 12, "rope.scaling.original_context_length": 128, "attention.sliding_window": 0}
        | {"rope.scaling.attn_factor": math.sqrt(1 + 4 / 7)},
        {"rope_factors_short.weight": SHORT, "rope_factors_long.weight": LONG},
    ),
    "deepseek2": (
        "deepseek_v2",
        LATENT | {"rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
        DEEPSEEK | YARN_KEYS | {"rope.scaling.yarn_log_multiplier": 0.0707},
        {},
    ),
    "deepseek2 as V3": (
        "deepseek_v3",
        LATENT,
        SIGMOID
        | {"expert_gating_func": 2, "expert_weights_scale": 2.5, "expert_group_count": 4, "expert_group_used_count": 2},
        {},
    ),
    "deepseek2 as GLM": ("glm4_moe_lite", LATENT, SIGMOID | {"expert_weights_scale": 1.8}, {}),
}


def parts(case):
    family, fields, keys, extras = CASES[case]
    metadata, tensors = converted(architecture := case.split()[0], tiny_config(family, **fields), keys)
    return architecture, metadata, tensors | {name: np.array(values, np.float32) for name, values in extras.items()}


def assert_computes_as_folder(path, case):
    folder = save_tiny_model(path.parent / "folder", CASES[case][0], tokenizer=False, **CASES[case][1])
    # Frequencies that differ in their last bit can round a key to another f16.
    torch.testing.assert_close(logits(load(path)), logits(load(folder)), atol=5e-3, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_a_float_file_computes_what_its_folder_does(tmp_path, case):
    assert_computes_as_folder(write(tmp_path / "model.gguf", *parts(case)), case)


@pytest.mark.parametrize(
    ("case", "joined", "runs"),
    [
        ("llama", "attn_qkv.weight", "attn_q.weight attn_k.weight attn_v.weight"),
        ("llama", "attn_qkv.bias", "attn_q.bias attn_k.bias attn_v.bias"),
        ("qwen35", "attn_qkv_gate.weight", "attn_qkv.weight attn_gate.weight"),
        ("qwen35", "ssm_beta_alpha.weight", "ssm_beta.weight ssm_alpha.weight"),
    ],
)
def test_tensors_that_a_converter_joined(tmp_path, case, joined, runs):
    architecture, metadata, tensors = parts(case)
    tensors[f"blk.0.{joined}"] = np.concatenate([tensors.pop(f"blk.0.{run}") for run in runs.split()])
    assert_computes_as_folder(write(tmp_path / "model.gguf", architecture, metadata, tensors), case)


def test_a_deepseek_from_before_kv_b_was_split(tmp_path):
    architecture, metadata, tensors = parts("deepseek2")
    for size in ("key", "value"):
        metadata[f"deepseek2.attention.{size}_length"] = metadata.pop(f"deepseek2.attention.{size}_length_mla")
    for layer in range(2):
        keys, values = (tensors.pop(f"blk.{layer}.attn_{part}_b.weight") for part in "kv")
        tensors[f"blk.{layer}.attn_kv_b.weight"] = np.concatenate([keys.swapaxes(1, 2), values], 1).reshape(-1, 32)
    assert_computes_as_folder(write(tmp_path / "model.gguf", architecture, metadata, tensors), "deepseek2")


@pytest.mark.parametrize("case", ["llama", "baichuan", "qwen35", "gemma4", "gpt-oss", "phi3", "deepseek2"])
def test_a_quantized_file_keeps_its_numbers_and_converts(tmp_path, case):
    architecture, metadata, floats = parts(case)
    coarse, fine = quantized(floats, Type.Q4_1), quantized(floats, Type.Q5_0)
    tensors = {name: (fine if "attn_v" in name or "ffn_up." in name else coarse)[name] for name in floats}
    plain = {name: gguf.dequantize(x[1], x[0]) if isinstance(x, tuple) else x for name, x in tensors.items()}
    path = write(tmp_path / "model.gguf", architecture, metadata, tensors)
    model, exact = load(path, None), load(write(tmp_path / "plain.gguf", architecture, metadata, plain))
    assert model.weights == "Q4_1"
    for name, matrix in exact.tensors.items():
        if isinstance(matrix, Matrix):
            assert torch.equal(model.tensors[name].dequantize(model.backend), matrix.dequantize(model.backend)), name
    found = logits(model, IDS[:20])
    assert kl(logits(exact, IDS[:20]), found) < 0.02

    out = tmp_path / "out"
    save_converted(out, model.tensors, config=model.config, weights=model.weights, backend=model.backend)
    assert torch.equal(logits(load(out, None), IDS[:20]), found)
    sizes = [sum(own_sizes(open_files(source)).values()) for source in (path, out)]
    assert sizes[0] == pytest.approx(sizes[1], rel=0.01)


@pytest.mark.parametrize("case", ["llama", "qwen3moe", "gemma4 with experts"])
def test_a_matrix_is_multiplied_by_its_scale_tensor(tmp_path, case):
    architecture, metadata, plain = parts(case)
    tensors = dict(plain)
    for name, array in list(plain.items()):
        stem = name.removesuffix(".weight")
        if (
            array.ndim < 2
            or array.shape[-1] % 32
            or "gate_inp" in name
            or f"{stem}.scale" in plain
            or "blk" not in name
        ):
            continue
        kind = Type.Q4_1 if array.shape[-1] % 64 else Type.NVFP4
        blocks = random_blocks(kind, array[..., 0].size, array.shape[-1] // gguf.GGML_QUANT_SIZES[kind][0])
        blocks = blocks.reshape(*array.shape[:-1], -1)
        numbers = gguf.dequantize(blocks, kind)
        scale = np.linspace(0.3, 0.5, math.prod(array.shape[:-2]), dtype=np.float32) / np.abs(numbers).max()
        tensors |= {name: (kind, blocks), f"{stem}.scale": scale, f"{stem}.input_scale": scale * 7}
        plain[name] = numbers * scale.reshape(*array.shape[:-2], 1, 1)
    model = load(write(tmp_path / "model.gguf", architecture, metadata, tensors), None)
    exact = load(write(tmp_path / "plain.gguf", architecture, metadata, plain))
    for name, matrix in exact.tensors.items():
        for index in range(matrix.parts[0].stack if hasattr(matrix, "parts") else 0):
            found = model.tensors[name].dequantize(model.backend, index)
            torch.testing.assert_close(found, matrix.dequantize(model.backend, index), msg=name)
    assert kl(logits(exact, IDS[:20]), logits(model, IDS[:20])) < 0.02
