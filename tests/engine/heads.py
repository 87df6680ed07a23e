"""Tiny models with draft heads, and what transformers makes of those heads."""

import json

import gguf
import numpy as np
import torch

from tests.models.gguf import test_architectures as cases
from tests.models.gguf.writing import converted, write
from tests.tiny_models import VOCAB, save_checkpoint, tiny_config, tiny_model, tiny_weights

MTP_PARTS = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "post_norm"}
ASSISTANT_TEXT = {
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "enable_moe_block": False,
    "final_logit_softcapping": None,
}


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def mtp_weights(config):
    """Its layer is another seed's attention layer."""
    donor = tiny_weights(config, seed=5).items()
    layer = {name.replace("model.layers.1.", "mtp.layers.0."): x for name, x in donor if ".layers.1." in name}
    norms = {f"mtp.{name}.weight": noise(seed, 64) * 0.3 for seed, name in enumerate(MTP_PARTS)}
    return layer | norms | {"mtp.fc.weight": noise(9, 64, 128) / 8}


def save_qwen(folder, family="qwen3_5_text", *, wrapped=False, shards=1, changes=None, **fields):
    """`changes` replace tensors, and None removes one."""
    config = tiny_config(family, **fields)
    tensors = tiny_weights(config)
    if wrapped:
        tensors = {name.replace("model.", "model.language_model.", 1): x for name, x in tensors.items()}
    tensors |= mtp_weights(config) | (changes or {})
    config = {"model_type": family.removesuffix("_text"), "text_config": config} if wrapped else config
    return save_checkpoint(folder, config, {name: x for name, x in tensors.items() if x is not None}, shards=shards)


def qwen_gguf(case):
    """The architecture, the metadata and the tensors of a file with a fourth block, which is the head."""
    family, fields, keys, _ = cases.CASES[case]
    config = tiny_config(family, **fields)
    metadata, tensors = converted(case, config, keys | {"block_count": 4, "nextn_predict_layers": 1})
    kind = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}[case]
    names, parts = gguf.get_tensor_name_map(kind, 4), MTP_PARTS | {"norm": "shared_head_norm"}
    for name, x in mtp_weights(config).items():
        module = name.removeprefix("mtp.").removeprefix("layers.0.").removesuffix(".weight")
        theirs = f"blk.3.nextn.{parts[module]}" if module in parts else names.get_name(f"model.layers.3.{module}")
        tensors[f"{theirs}.weight"] = (x + 1 if "norm" in name else x).numpy()
    return case, metadata, tensors


def assistant_parts(family="gemma4_text", *, clusters=False):
    """config.json, and the tensors."""
    text = tiny_config(family, **ASSISTANT_TEXT)
    tensors = {
        name: x for name, x in tiny_weights(text, seed=3).items() if "attn.k_" not in name and "attn.v_" not in name
    }
    tensors |= {"pre_projection.weight": noise(1, 32, 128) / 8, "post_projection.weight": noise(2, 64, 32) / 4}
    config = {"model_type": family.replace("text", "assistant"), "text_config": text, "backbone_hidden_size": 64}
    if clusters:
        config |= {"use_ordered_embeddings": True, "num_centroids": 20, "centroid_intermediate_top_k": 3}
        ordering = noise(4, VOCAB).argsort()
        tensors |= {"masked_embedding.centroids.weight": noise(3, 20, 32), "masked_embedding.token_ordering": ordering}
    return config, tensors


def save_assistant_gguf(path):
    config, own = assistant_parts()
    keys = {key: value for key, value in cases.GEMMA4.items() if key != "final_logit_softcapping"}
    keys |= {"attention.sliding_window_pattern": [True, True, False], "attention.shared_kv_layers": 3}
    keys |= {"embedding_length_out": 64, "nextn_predict_layers": 3, "embedding_length_per_layer_input": 0}
    metadata, _ = converted("gemma4", config["text_config"], keys)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4, 3)
    modules = {name.removesuffix(".weight"): x.numpy() for name, x in own.items()}
    tensors = {f"{names.get_name(module) or 'nextn.' + module}.weight": x for module, x in modules.items()}
    tensors |= {name: np.array(values, np.float32) for name, values in cases.PROPORTIONAL.items()}
    tensors["masked_embd_ordering"] = np.arange(VOCAB, dtype=np.int32)
    metadata = {key.replace("gemma4", "gemma4-assistant"): value for key, value in metadata.items()}
    return write(path, "gemma4-assistant", metadata, tensors)


def mtp_oracle(family):
    """A function from a sequence and a draft to the logits of each guess."""
    from transformers.modeling_layers import MtpModel

    model = tiny_model(family)
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    layers = model.model.layers
    model.model.layers = layers[:2]  # the head takes its classes from the last, which attends in published models
    head, weights = MtpModel(model, 1).eval(), {}
    model.model.layers = layers
    for name, x in mtp_weights(tiny_config(family)).items():
        module = name.split(".")[1]
        weights[name.replace("mtp.layers.0", "mtp_block").replace(f"mtp.{module}", MTP_PARTS.get(module, ""))] = x
    head.layers[0].load_state_dict(weights)

    @torch.no_grad()
    def logits(tokens, draft):
        states = model.model(torch.tensor([tokens[:-1]])).last_hidden_state
        for count in range(len(draft)):
            ids = torch.tensor([tokens[1:] + draft[:count]])
            last = head.forward_layer(0, states, 1 + torch.arange(ids.shape[1])[None], None, input_ids=ids)[:, -1:]
            states = torch.cat([states, last], dim=1)
            yield model.lm_head(last).flatten()

    return logits


def assistant_oracle(family, clusters):
    """The same. Tokens outside the chosen clusters have the lowest logit."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

    model, (config, tensors) = tiny_model(family), assistant_parts(family, clusters=clusters)
    config = AutoConfig.for_model(**json.loads(json.dumps(config)))
    head, report = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None, config=config, state_dict=tensors, output_loading_info=True
    )
    assert not any(report.values()), report

    @torch.no_grad()
    def logits(tokens, draft):
        out = model.model(torch.tensor([tokens[:-1]]), return_shared_kv_states=True, use_cache=False)
        state, shared = out.last_hidden_state[:, -1:], dict(out.shared_kv_states)
        # These are the keys that transformers' own cache holds for the next token.
        shared["sliding_attention"] = [x[:, :, 1 - model.config.sliding_window :] for x in shared["sliding_attention"]]
        for token in [tokens[-1], *draft[:-1]]:
            inputs = torch.cat([model.get_input_embeddings()(torch.tensor([[token]])), state], dim=-1)
            out = head(inputs_embeds=inputs, position_ids=torch.tensor([[len(tokens) - 1]]), shared_kv_states=shared)
            state = out.last_hidden_state
            yield out.logits.flatten()

    return logits
