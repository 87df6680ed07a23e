"""llama.cpp's architectures: where each one's config comes from, and what its converter did to the tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from kvfold.models.compute.matrix import Unpacked
from kvfold.models.files.gguf import configs
from kvfold.models.files.gguf.keys import Fields, Keys
from kvfold.models.storage.stored import StoredMatrix

# Takes the config, a tensor's name without its layer or suffix, and the tensor. Only vectors come as floats.
Undo = Callable[[Fields, str, Unpacked], Unpacked]

# From a checkpoint's module, within its layer, to the file's. Several names are its runs of rows.
NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": "ffn_gate_exps.weight ffn_up_exps.weight",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
}
_QWEN35 = {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
}
_LFM2 = {
    "model.embedding_norm": "token_embd_norm",
    "operator_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    "self_attn.q_layernorm": "attn_q_norm",
    "self_attn.k_layernorm": "attn_k_norm",
    "self_attn.out_proj": "attn_output",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w2": "ffn_down",
    "feed_forward.w3": "ffn_up",
    **{f"conv.{part}": f"shortconv.{part}" for part in ("in_proj", "conv", "out_proj")},
}
_GEMMA3 = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_GEMMA4 = _GEMMA3 | {
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale.weight",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_exps.weight ffn_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
}
_GEMMA4_ASSISTANT = _GEMMA4 | {f"{end}_projection": f"nextn.{end}_projection" for end in ("pre", "post")}
_GPT_OSS = {
    "post_attention_layernorm": "post_attention_norm",
    "self_attn.sinks": "attn_sinks.weight",
    "mlp.router": "ffn_gate_inp",
    "mlp.experts.gate_up_proj_bias": "ffn_gate_exps.bias ffn_up_exps.bias",
    "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
}
_DEEPSEEK2 = {
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_k_b attn_v_b",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    **{f"mlp.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
}
_PHI3 = {"self_attn.qkv_proj": "attn_q attn_k attn_v", "mlp.gate_up_proj": "ffn_up"}
_BAICHUAN = {"self_attn.W_pack": "attn_q attn_k attn_v"}


def _reorder(item: Unpacked, rows: Tensor) -> Unpacked:
    return item[rows] if isinstance(item, Tensor) else item.take_rows(rows)


def _unpair(config: Fields, name: str, item: Unpacked) -> Unpacked:
    """llama.cpp turns neighbouring channels of a Llama's head, where transformers turns its halves."""
    if name not in ("attn_q", "attn_k"):
        return item
    return _reorder(item, torch.arange(item.shape[0]).view(-1, config["head_dim"] // 2, 2).mT.flatten())


def _center_gains(config: Fields, name: str, item: Unpacked) -> Unpacked:
    """The file holds the gain, and a checkpoint holds the gain less 1."""
    return item - 1 if isinstance(item, Tensor) and name.endswith("norm") and name != "ssm_norm" else item


def _restore_delta_net(config: Fields, name: str, item: Unpacked) -> Unpacked:
    """The file deals value heads out to the key heads in turn, where a checkpoint keeps each key head's together."""
    heads, key_heads = config["linear_num_value_heads"], config["linear_num_key_heads"]
    dim = config["linear_value_head_dim"]

    def places(width: int) -> Tensor:
        """Where the file has each of the checkpoint's channels, with `width` of them to a head."""
        return torch.arange(heads * width).view(-1, key_heads, width).transpose(0, 1).flatten()

    match name:
        case "attn_qkv" | "ssm_conv1d":
            before = item.shape[0] - heads * dim  # queries and keys
            return _reorder(item, torch.cat([torch.arange(before), before + places(dim)]))
        case "attn_gate":
            return _reorder(item, places(dim))
        case "ssm_alpha" | "ssm_beta" | "ssm_dt":
            return _reorder(item, places(1))
        case "ssm_a" if isinstance(item, Tensor):  # -exp(A_log)
            return item[places(1)].neg().log()
        case "ssm_out" if isinstance(item, StoredMatrix) and heads != key_heads:
            return replace(item, input_order=places(dim).argsort().int())  # moving columns would break up blocks
    return item


@dataclass(frozen=True)
class Architecture:
    config: Callable[[Keys, Fields], Fields]  # takes the common fields, and gives those to add or replace
    names: Mapping[str, str] = field(default_factory=dict)  # beside `NAMES`, or in place of them
    undo: tuple[Undo, ...] = ()
    spare: tuple[str, ...] = ()  # tensors that some layers hold and do not use


ARCHITECTURES = {
    "baichuan": Architecture(configs.baichuan, _BAICHUAN, (_unpair,)),
    "deepseek2": Architecture(configs.deepseek2, _DEEPSEEK2, spare=("attn_kv_b",)),
    "gemma3": Architecture(configs.gemma3, _GEMMA3, (_center_gains,)),
    "gemma4": Architecture(configs.gemma4, _GEMMA4, spare=("attn_k", "attn_v", "attn_k_norm")),
    "gemma4-assistant": Architecture(configs.gemma4_assistant, _GEMMA4_ASSISTANT),
    "gpt-oss": Architecture(configs.gpt_oss, _GPT_OSS),
    "lfm2": Architecture(configs.lfm2, _LFM2),
    "llama": Architecture(configs.llama, undo=(_unpair,)),
    "mistral3": Architecture(configs.mistral3, undo=(_unpair,)),
    "phi3": Architecture(configs.phi3, _PHI3),
    "qwen2": Architecture(partial(configs.plain, "qwen2")),
    "qwen3": Architecture(partial(configs.plain, "qwen3")),
    "qwen35": Architecture(configs.qwen35, _QWEN35, (_center_gains, _restore_delta_net)),
    "qwen35moe": Architecture(configs.qwen35moe, _QWEN35, (_center_gains, _restore_delta_net)),
    "qwen3moe": Architecture(configs.qwen3moe),
    "smollm3": Architecture(configs.smollm3, undo=(_unpair,)),
}
