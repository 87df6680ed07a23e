"""Write the raced models in each peer's format. `setup` runs this in the peers' environment."""

import ctypes
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedConfig

from benchmarks.race.course import TOKEN_IDS, WORKLOADS
from benchmarks.race.engines.llama import LlamaCpp
from benchmarks.race.files import make

MAX_F16_KL = 1e-4
ARCHITECTURES = {"llama": "llama", "smollm3": "smollm3", "qwen3_moe": "qwen3moe", "qwen3_5_text": "qwen35"}
KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "vocab_size": "vocab_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}


def gguf_keys(config: PreTrainedConfig) -> dict[str, Any]:
    keys = {key: getattr(config, field) for key, field in KEYS.items() if hasattr(config, field)}
    keys["rope.freq_base"] = float(config.rope_parameters["rope_theta"])
    if config.model_type == "qwen3_5_text":
        rotated = int(config.head_dim * config.rope_parameters["partial_rotary_factor"])
        keys["rope.dimension_count"], keys["rope.dimension_sections"] = rotated, [11, 11, 10, 0]
        keys["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
        keys["full_attention_interval"] = config.layer_types.index("full_attention") + 1
    return keys


def gguf_tensors(config: PreTrainedConfig, name: str, x: Tensor) -> Iterator[tuple[str, Tensor]]:
    """One of transformers' tensors, as llama.cpp's converter changes it."""
    if config.model_type in ("llama", "smollm3") and name.endswith(("q_proj.weight", "k_proj.weight")):
        # llama.cpp rotates a Llama's neighbouring channels, and transformers rotates the halves of a head.
        half = config.hidden_size // config.num_attention_heads // 2
        yield name, x.unflatten(0, (-1, 2, half)).transpose(1, 2).flatten(0, 2)
    elif name.endswith("gate_up_proj"):
        yield from zip(
            (name.replace("gate_up", half) + ".weight" for half in ("gate", "up")), x.chunk(2, 1), strict=True
        )
    elif name.endswith("experts.down_proj"):
        yield f"{name}.weight", x
    elif name.endswith("A_log"):
        yield name, -x.exp()
    elif config.model_type == "qwen3_5_text" and name.endswith("norm.weight") and "linear_attn" not in name:
        yield name, x + 1
    else:
        yield name.replace("dt_bias", "dt_proj.bias"), x.squeeze()


def write_gguf(source: Path, target: Path) -> None:
    """An f16 GGUF file without a tokenizer, checked against transformers."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, trust_remote_code=False)
    architecture = ARCHITECTURES[model.config.model_type]
    writer = gguf.GGUFWriter(target, architecture)
    for key, value in gguf_keys(model.config).items():
        kind = gguf.GGUFValueType.UINT32 if isinstance(value, int) else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{architecture}.{key}", value, kind)
    writer.add_tokenizer_model("none")
    kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(kinds[architecture], model.config.num_hidden_layers)
    for parameter in model.named_parameters():
        for name, x in gguf_tensors(model.config, *parameter):
            exact = x.dim() == 1 or name.endswith(("conv1d.weight", "mlp.gate.weight"))
            writer.add_tensor(names.get_name(name, (".weight", ".bias")), (x if exact else x.half()).detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    check_gguf(model, target)


def check_gguf(model: torch.nn.Module, target: Path) -> None:
    ids = np.random.default_rng(0).choice(TOKEN_IDS, 32).tolist()
    engine = LlamaCpp(target, cache="f16", threads=torch.get_num_threads())
    engine.prefill([ids], room=1)
    theirs = torch.tensor(engine.logits(-1)).double().log_softmax(-1)
    with torch.inference_mode():
        exact = model(torch.tensor([ids]), logits_to_keep=1).logits[0, -1].double().log_softmax(-1)
    kl = float((exact.exp() * (exact - theirs)).sum())
    print(f"KL of llama.cpp's f16 logits from transformers: {kl:.1e}")
    if not kl < MAX_F16_KL:
        raise SystemExit(f"{target} does not compute the same model as transformers")


def quantize_gguf(source: Path, kind: str, target: Path) -> None:
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings)):
        raise SystemExit(f"llama.cpp could not quantize {source}")


def export_openvino(source: Path, target: Path) -> None:
    command = [Path(sys.executable).with_name("optimum-cli"), "export", "openvino", "--model", source]
    recipe = ["--weight-format", "int4", "--sym", "--group-size", "32", "--ratio", "1.0"]
    subprocess.run([*command, "--task", "text-generation-with-past", *recipe, target], check=True)


def main(models: Path) -> None:
    for model, file in sorted({(each.model, runner.file) for each in WORKLOADS for runner in each.runners}):
        source, target = models / model / "hf", models / model / file
        if file == "openvino":
            make(target, partial(export_openvino, source))
        elif target.suffix == ".gguf":
            f16 = make(target.with_stem("F16"), partial(write_gguf, source))
            make(target, partial(quantize_gguf, f16, target.stem))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
