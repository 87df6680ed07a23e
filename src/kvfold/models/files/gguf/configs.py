"""For each of llama.cpp's architectures, the fields of config.json beyond the common ones.

Where a file leaves something unsaid, these assume what llama.cpp does.
"""

from kvfold.errors import KvfoldError
from kvfold.models.families.common import FULL, SLIDING
from kvfold.models.families.qwen3_5 import LINEAR
from kvfold.models.files.gguf.keys import Fields, Keys, rope

_GEMMA3_27B_LAYERS, _BAICHUAN_13B_LAYERS = 62, 40
_SOFTMAX, _SIGMOID = 1, 2


def plain(model_type: str, keys: Keys, common: Fields) -> Fields:
    biases = {"attention_bias": "blk.0.attn_output.bias", "mlp_bias": "blk.0.ffn_down.bias"}
    return {
        "model_type": model_type,
        "rope_parameters": rope(keys, common["head_dim"]),
        **{field: True for field, tensor in biases.items() if tensor in keys.tensors},
    }


def llama(keys: Keys, common: Fields) -> Fields:
    """Mistral's files are Llama's too, and seldom state its window."""
    if window := keys.get("attention.sliding_window"):
        return plain("mistral", keys, common) | {"sliding_window": window}
    return plain("llama", keys, common)


def mistral3(keys: Keys, common: Fields) -> Fields:
    growth = keys.number("attention.temperature_scale", 0)
    fields = plain("ministral3" if growth else "mistral", keys, common)
    if growth:
        fields["rope_parameters"]["llama_4_scaling_beta"] = growth
    if sharpening := keys.number("rope.scaling.yarn_log_multiplier", 0):
        fields["rope_parameters"] |= {"mscale": 1.0, "mscale_all_dim": sharpening}
    return fields | {"sliding_window": None}


def smollm3(keys: Keys, common: Fields) -> Fields:
    stated = {"no_rope_layers": keys.by_layer("attention.rope_pattern")} if keys.get("attention.rope_pattern") else {}
    return plain("smollm3", keys, common) | stated


def phi3(keys: Keys, common: Fields) -> Fields:
    return plain("phi3", keys, common) | {
        "original_max_position_embeddings": keys.size("rope.scaling.original_context_length", 4096),
        "sliding_window": keys.get("attention.sliding_window") or None,
    }


def baichuan(keys: Keys, common: Fields) -> Fields:
    return plain("baichuan", keys, common) | {"alibi": keys.layers == _BAICHUAN_13B_LAYERS}


def qwen3moe(keys: Keys, common: Fields) -> Fields:
    return plain("qwen3_moe", keys, common) | _qwen_experts(keys)


def qwen35(keys: Keys, common: Fields) -> Fields:
    keys.get("rope.dimension_sections")  # text has the same position in each
    heads, interval = keys.size("ssm.time_step_rank"), keys.size("full_attention_interval", 4)
    recurrent = [(layer + 1) % interval for layer in range(keys.layers)]
    if keys.get("attention.recurrent_layers"):
        recurrent = keys.by_layer("attention.recurrent_layers")
    return plain("qwen3_5_text", keys, common) | {
        "partial_rotary_factor": keys.size("rope.dimension_count") / common["head_dim"],
        "layer_types": [LINEAR if each else FULL for each in recurrent],
        "linear_num_value_heads": heads,
        "linear_num_key_heads": keys.size("ssm.group_count"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_value_head_dim": keys.size("ssm.inner_size") // heads,
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        **keys.take({"mtp_num_hidden_layers": "nextn_predict_layers"}),
    }


def qwen35moe(keys: Keys, common: Fields) -> Fields:
    shared = {"shared_expert_intermediate_size": keys.size("expert_shared_feed_forward_length")}
    return qwen35(keys, common) | _qwen_experts(keys) | shared | {"model_type": "qwen3_5_moe_text"}


def _qwen_experts(keys: Keys) -> Fields:
    return {
        "num_experts": keys.size("expert_count"),
        "num_experts_per_tok": keys.size("expert_used_count"),
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def lfm2(keys: Keys, common: Fields) -> Fields:
    return plain("lfm2", keys, common) | {
        "layer_types": [FULL if heads else "conv" for heads in keys.by_layer("attention.head_count_kv")],
        "conv_L_cache": keys.size("shortconv.l_cache"),
        "norm_eps": common["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
    }


def gpt_oss(keys: Keys, common: Fields) -> Fields:
    fields = plain("gpt_oss", keys, common)
    fields["rope_parameters"].setdefault("truncate", False)  # older files do not say
    return fields | {
        "intermediate_size": keys.size("expert_feed_forward_length"),
        "num_local_experts": keys.size("expert_count"),
        "num_experts_per_tok": keys.size("expert_used_count"),
        "sliding_window": keys.size("attention.sliding_window"),
    }


def gemma3(keys: Keys, common: Fields) -> Fields:
    window = keys.size("attention.sliding_window", 0, least=0)
    if isinstance(keys.get("attention.sliding_window_pattern"), list):
        slides = keys.by_layer("attention.sliding_window_pattern")
    else:
        period = keys.size("attention.sliding_window_pattern", 6) if window else 1
        slides = [(layer + 1) % period for layer in range(keys.layers)]
    by_hidden = keys.layers == _GEMMA3_27B_LAYERS
    scalar = common["hidden_size"] // common["num_attention_heads"] if by_hidden else common["head_dim"]
    return _gemma(keys, rope(keys, common["head_dim"], theta=1e6)) | {
        "model_type": "gemma3_text",
        "layer_types": [SLIDING if each else FULL for each in slides],
        "query_pre_attn_scalar": scalar,
    }


def gemma4(keys: Keys, common: Fields) -> Fields:
    slides, kv_heads = keys.by_layer("attention.sliding_window_pattern"), keys.by_layer("attention.head_count_kv")
    if all(slides) or not any(slides):
        raise KvfoldError("its attention.sliding_window_pattern must have layers of both kinds")
    full, sliding = slides.index(0), next(layer for layer, each in enumerate(slides) if each)
    head_dim, widths = keys.size("attention.key_length_swa"), keys.by_layer("feed_forward_length")
    keys.choice("rope.dimension_count", common["head_dim"])
    keys.choice("rope.dimension_count_swa", head_dim)
    divisors = keys.vector("rope_freqs.weight")  # 1 for the pairs that turn, and vast for the rest
    if not all(divisor == 1 or divisor > 1e20 for divisor in divisors):
        raise KvfoldError("its rope_freqs.weight is not that of Gemma 4's proportional RoPE")
    proportional = {
        "rope_type": "proportional",
        "rope_theta": keys.number("rope.freq_base"),
        "partial_rotary_factor": divisors.count(1) / len(divisors),
    }
    experts = {"num_experts": "expert_count", "top_k_experts": "expert_used_count"}
    return _gemma(keys, proportional) | {
        "model_type": "gemma4_text",
        "layer_types": [SLIDING if each else FULL for each in slides],
        "head_dim": head_dim,
        "global_head_dim": common["head_dim"],
        "num_key_value_heads": kv_heads[sliding],
        "num_global_key_value_heads": kv_heads[full],
        "attention_k_eq_v": not {f"blk.{full}.attn_v.weight", f"blk.{full}.attn_qkv.weight"} & keys.tensors.keys(),
        "num_kv_shared_layers": keys.size("attention.shared_kv_layers", 0, least=0),
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": keys.size("embedding_length_per_layer_input", 0, least=0),
        "vocab_size_per_layer_input": common["vocab_size"],
        "enable_moe_block": "blk.0.ffn_gate_inp.weight" in keys.tensors,
        **keys.take(experts | {"moe_intermediate_size": "expert_feed_forward_length"}),
    }


def gemma4_assistant(keys: Keys, common: Fields) -> Fields:
    """Its files do not say how many clusters to score, so the whole vocabulary is used. They have no keys or values."""
    return {
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": keys.size("embedding_length_out"),
        "text_config": common | gemma4(keys, common),
    }


def _gemma(keys: Keys, full_rope: Fields) -> Fields:
    sliding_rope = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", 10_000.0)}
    return {
        "rope_parameters": {FULL: full_rope, SLIDING: sliding_rope},
        "sliding_window": keys.get("attention.sliding_window") or None,
        "final_logit_softcapping": keys.get("final_logit_softcapping") or None,
    }


def deepseek2(keys: Keys, common: Fields) -> Fields:
    """DeepSeek V2 and V3, and GLM-4.7-Flash, which computes what V3 does."""
    # Files state the latent's sizes under the plain keys, unless they are from before kv_b was split.
    key_dim = keys.size("attention.key_length_mla", common["head_dim"])
    value_dim = keys.size("attention.value_length_mla", keys.size("attention.value_length"))
    rope_dim = keys.size("rope.dimension_count")
    rotation = rope(keys, rope_dim)
    if tenth := keys.number("rope.scaling.yarn_log_multiplier", 0):
        rotation |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * tenth, 6))
    biased = any(name.endswith(".exp_probs_b.bias") for name in keys.tensors)
    sigmoid = keys.choice("expert_gating_func", _SIGMOID if biased else _SOFTMAX) == _SIGMOID
    groups = keys.size("expert_group_count", 1, least=0) or 1
    return {
        "model_type": "deepseek_v3" if sigmoid else "deepseek_v2",
        "num_key_value_heads": common["num_attention_heads"],
        "head_dim": rope_dim,
        "rope_parameters": rotation,
        "q_lora_rank": keys.get("attention.q_lora_rank") or None,
        "kv_lora_rank": keys.size("attention.kv_lora_rank"),
        "qk_nope_head_dim": key_dim - rope_dim,
        "qk_rope_head_dim": rope_dim,
        "v_head_dim": value_dim,
        "first_k_dense_replace": keys.get("leading_dense_block_count", 0),
        "n_routed_experts": keys.size("expert_count"),
        "n_shared_experts": keys.get("expert_shared_count", 0),
        "num_experts_per_tok": keys.size("expert_used_count"),
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        "routed_scaling_factor": keys.get("expert_weights_scale") or 1.0,
        "norm_topk_prob": keys.get("expert_weights_norm", False),
        "topk_method": "noaux_tc" if sigmoid else "group_limited_greedy" if groups > 1 else "greedy",
        "n_group": groups,
        "topk_group": keys.get("expert_group_used_count") or groups,
    }
