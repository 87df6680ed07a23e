"""Tiny random checkpoints and tokenizers. The weights are large enough that a wrong mask or position shows."""

import io
import json
from pathlib import Path

import tokenizers
import torch
from safetensors.torch import save_file

from kvfold.models.compute.entries import FloatEntry, MatrixEntry
from kvfold.models.files.spec import parse_spec

SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")  # ids 0 to 2, and 2 is EOS
ADDED_TOKENS = ("<think>", "</think>", "<tool_call>", "</tool_call>")  # the last four ids, not special, as in Qwen
VOCAB = 320
CHAT_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEXT = (
    "The keeper of the lighthouse wrote down the weather every morning, and then the ships that had passed in the "
    "night. There were never many of them, and in the winter there were none at all, so she wrote about the birds."
)

_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_DEEPSEEK = {
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 20,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
}
_QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_GEMMA = {
    "head_dim": 16,
    "sliding_window": 70,
    "layer_types": ["sliding_attention", "full_attention"],
    "tie_word_embeddings": True,
}
_GEMMA4 = _GEMMA | {"global_head_dim": 32, "final_logit_softcapping": 10.0}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 100},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {"head_dim": 32, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK | {"n_group": 4, "topk_group": 2},
    "glm4_moe_lite": _DEEPSEEK,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5
    | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 48},
    "lfm2": {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 16},
    "gemma3_text": _GEMMA | {"query_pre_attn_scalar": 24},
    "gemma4_text": _GEMMA4
    | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": VOCAB,
    },
    "gemma4_unified_text": _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gpt_oss": {
        "head_dim": 16,
        "sliding_window": 70,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "swiglu_limit": 2.0,
    },
    "phi3": {},
    "smollm3": {"no_rope_layer_interval": 2},
    "ministral": {"head_dim": 16, "sliding_window": 100, "layer_types": ["sliding_attention", "full_attention"]},
    "ministral3": {
        "head_dim": 16,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 32.0,
            "original_max_position_embeddings": 64,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
    },
    "baichuan": {"num_key_value_heads": None},  # the 7B; for the 13B: max_position_embeddings=None, model_max_length=N
}
_CENTERED = ("gemma3_text", "qwen3_5_text", "qwen3_5_moe_text")  # whose checkpoints hold gains less 1
_STACKED = ("gemma4_text", "gpt_oss", "qwen3_5_moe_text")  # whose checkpoints hold a layer's experts in one tensor


def tiny_config(family="llama", **fields):
    """The contents of config.json."""
    return {"model_type": family, **_COMMON, **FAMILIES[family], **fields}


def tiny_weights(config, seed=0):
    """Float32 tensors under the names that published checkpoints use."""
    generator = torch.Generator().manual_seed(seed)

    def matrix(rows, columns):
        return torch.randn(rows, columns, generator=generator) * 1.5 / columns**0.5

    def floats(name, shape):
        noise = torch.randn(shape, generator=generator)
        if name.endswith("A_log"):  # some heads remember for hundreds of tokens
            return noise - 3
        if len(shape) > 1:
            return noise * 0.5
        is_gain = name.endswith((".weight", "scale", "scalar"))
        is_centered = is_gain and config["model_type"] in _CENTERED and "linear_attn" not in name
        # Gemma 4 leaves its scores unscaled, and has small gains on its queries instead.
        is_small = config["model_type"].startswith("gemma4") and "q_norm" in name
        return (noise * 0.2 + (is_gain and not is_centered)) * (0.4 if is_small else 1)

    tensors = {}
    for entry in parse_spec(config).outline.entries:
        if isinstance(entry, FloatEntry):
            tensors[entry.name] = floats(entry.name, entry.shape)
        elif isinstance(entry, MatrixEntry) and entry.experts and config["model_type"] in _STACKED:
            stack = torch.stack(
                [matrix(sum(rows for rows, _ in entry.parts), entry.columns) for _ in range(entry.experts)]
            )
            tensors[entry.name] = stack.mT.contiguous() if entry.interleaved else stack
        elif isinstance(entry, MatrixEntry) and entry.experts:
            for pattern, (rows, _) in zip(entry.per_expert, entry.parts, strict=True):
                tensors |= {pattern.format(expert): matrix(rows, entry.columns) for expert in range(entry.experts)}
        else:
            tensors[entry.name] = matrix(*entry.shape)
    return tensors


def save_checkpoint(folder, config, tensors, *, shards=1, pickled=False):
    """Write config.json and the weights: safetensors, or with `pickled` .bin files, as Baichuan publishes."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    stem, suffix = ("pytorch_model", "bin") if pickled else ("model", "safetensors")
    weight_map = {}
    for shard in range(shards):
        file = f"{stem}.{suffix}" if shards == 1 else f"{stem}-{shard + 1:05}-of-{shards:05}.{suffix}"
        part = dict(list(tensors.items())[shard::shards])
        (torch.save if pickled else save_file)(part, folder / file)
        weight_map |= dict.fromkeys(part, file)
    if shards > 1:
        (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder


def save_tiny_model(folder, family="llama", *, tokenizer=True, seed=0, **fields):
    """A whole model folder, made without importing transformers. `fields` go into config.json."""
    config = tiny_config(family, **fields)
    published = {"shards": 2, "pickled": True} if family == "baichuan" else {}
    folder = save_checkpoint(folder, config, tiny_weights(config, seed), **published)
    if tokenizer:
        (save_sentencepiece if family == "baichuan" else save_tiny_tokenizer)(folder)
    return folder


def tiny_model(family="llama", *, seed=0, **fields):
    """The same model as `save_tiny_model` writes, as a float32 transformers model. Not for Baichuan."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

    config = tiny_config(family, **fields)
    tensors = tiny_weights(config, seed)
    config = AutoConfig.for_model(**json.loads(json.dumps(config)))
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    model, report = model_class.from_pretrained(None, config=config, state_dict=tensors, output_loading_info=True)
    assert not any(report.values()), f"transformers expects other tensors than kvfold does: {report}"
    return model.eval()


def save_tiny_tokenizer(folder, chat_template=CHAT_TEMPLATE):
    """A byte-level BPE of `VOCAB` tokens, with all 256 bytes and a ChatML template."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB - len(ADDED_TOKENS),
        special_tokens=list(SPECIAL_TOKENS),
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.add_tokens(list(ADDED_TOKENS))
    tokenizer.save(str(Path(folder, "tokenizer.json")))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": SPECIAL_TOKENS[0],
        "bos_token": SPECIAL_TOKENS[1],
        "eos_token": SPECIAL_TOKENS[2],
        "chat_template": chat_template,
    }
    Path(folder, "tokenizer_config.json").write_text(json.dumps(config))


def save_sentencepiece(folder, *, prefix_space=False):
    """A tokenizer.model of `VOCAB` pieces, with Baichuan's settings: BPE, byte fallback, and no BOS."""
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT]),
        model_writer=model,
        model_type="bpe",
        vocab_size=VOCAB,
        byte_fallback=True,
        add_dummy_prefix=prefix_space,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        num_threads=1,
        minloglevel=2,
    )
    Path(folder, "tokenizer.model").write_bytes(model.getvalue())
    config = {"tokenizer_class": "BaichuanTokenizer", "add_bos_token": False, "bos_token": "<s>", "eos_token": "</s>"}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(config))
