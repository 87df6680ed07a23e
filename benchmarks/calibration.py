"""Does the int4 calibration recipe carry over to another architecture? A simulation on GPT-2, in PyTorch.

python -m benchmarks.calibration TEXT_FILE

Weights are rounded and then used as floats. The statistics come from text that GPT-2 samples itself, and the KL
divergence from float32 is taken over positions 512 to 1,023 of each of the text's first two windows.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from kvfold.conversation.text import read_text
from kvfold.formats.weight_format import INT4, INT8
from kvfold.formats.weights import quantize
from kvfold.models.compute.calibration import input_squares
from kvfold.models.compute.entries import Role
from kvfold.models.files.rounding import Calibrated

MODEL = "openai-community/gpt2"


def sample_inputs(model: torch.nn.Module, linears: dict[str, Conv1D]) -> dict[str, Tensor]:
    """The RMS of each linear's input channels, over 2,048 sampled tokens."""
    torch.manual_seed(0)
    starts = torch.arange(1, 17)[:, None] * model.config.vocab_size // 64
    sampled = model.generate(starts, do_sample=True, top_k=0, min_length=128, max_length=128, pad_token_id=0)
    rms = {}
    hooks = [
        linear.register_forward_pre_hook(
            lambda _, inputs, name=name: rms.update({name: (sum(map(input_squares, inputs[0])) / 2048).sqrt()})
        )
        for name, linear in linears.items()
    ]
    model.transformer(sampled)
    for hook in hooks:
        hook.remove()
    return rms


def rounded(matrix: Tensor, roles: tuple[Role, ...], rms: Tensor | None) -> Tensor:
    """[rows, columns], in equal runs of rows with those roles, after a round trip through kvfold's int4 recipe."""
    runs = zip(matrix.chunk(len(roles)), roles, strict=True)
    if rms is None:
        return torch.cat([quantize(rows, role.format(INT4)).dequantize() for rows, role in runs])
    calibrated = Calibrated.for_inputs(rms)
    parts = [calibrated.quantize(rows, role.format(INT4, calibrated=True)) for rows, role in runs]
    return torch.cat([part.dequantize() for part in parts]) * calibrated.input_scale


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    text = read_text(parser.parse_args().text)[:20_000]
    model = AutoModelForCausalLM.from_pretrained(MODEL, trust_remote_code=False).eval()
    tokenizer = AutoTokenizer.from_pretrained(MODEL, trust_remote_code=False)
    windows = torch.tensor(tokenizer.encode(text, verbose=False)[:2048]).view(2, 1024)

    def predict() -> Tensor:
        return model(windows, logits_to_keep=512).logits.log_softmax(-1)

    linears = {name: module for name, module in model.named_modules() if isinstance(module, Conv1D)}
    originals = {name: linear.weight.T.clone() for name, linear in linears.items()}
    expected, rms = predict(), sample_inputs(model, linears)
    model.lm_head.weight.copy_(quantize(model.lm_head.weight, INT8).dequantize())  # tied to the embedding
    recipes = (
        ("round to nearest", (Role.BULK,), {}),
        ("values in int8 (--weights int4)", (Role.BULK, Role.KEY, Role.SENSITIVE), {}),
        ("keys and values in int8", (Role.BULK, Role.SENSITIVE, Role.SENSITIVE), {}),
        ("calibrated, keys and values in int8 (--calibrate)", (Role.BULK, Role.KEY, Role.SENSITIVE), rms),
    )
    for label, qkv_roles, statistics in recipes:
        for name, linear in linears.items():
            roles = qkv_roles if name.endswith("c_attn") else (Role.BULK,)
            linear.weight.copy_(rounded(originals[name], roles, statistics.get(name)).T)
        print(f"KL {(expected.exp() * (expected - predict())).sum(-1).mean():.4f}  {label}", flush=True)


if __name__ == "__main__":
    main()
