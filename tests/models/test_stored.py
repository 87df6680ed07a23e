"""Models built from matrices that a file holds quantized, against the same models built from their numbers."""

from dataclasses import replace
from itertools import cycle

import pytest
import torch

from kvfold import KvfoldError
from kvfold.formats.weight_format import BF16, F16, F32, INT4
from kvfold.formats.weights import quantize
from kvfold.kernels import get_backend
from kvfold.kernels.reference import ReferenceBackend
from kvfold.models import build_model, requantize, save_converted
from kvfold.models.compute import matrix
from kvfold.models.storage.stored import StoredMatrix
from tests.kernels import oracle
from tests.kernels.schemes import SCHEMES, some_rows
from tests.models.running import IDS, kl, load, logits
from tests.tiny_models import tiny_config, tiny_weights

REFERENCE = ReferenceBackend(torch.device("cpu"))  # which does not round activations
FORMATS = [format for format in SCHEMES.values() if format.group]
LAYER, TABLE = "model.layers.0.", "model.embed_tokens_per_layer.weight"


def store(tensor, format, order=None):
    """A stored matrix, and the float one that it stands for."""
    rows = quantize(tensor.flatten(0, -2), format)
    numbers = oracle.numbers(rows).float().view(tensor.shape)
    stored = StoredMatrix(format, tuple(tensor.shape), lambda chosen: some_rows(rows, chosen), order)
    return stored, numbers if order is None else numbers[..., order.argsort()]


def checkpoints(config, act_order=False):
    """Every matrix in a format of its own, but that a layer's experts share theirs."""
    stored, formats, chosen = tiny_weights(config), cycle(FORMATS), {}
    floats = dict(stored)
    for name, tensor in floats.items():
        if tensor.dim() < 2 or name.endswith("bias"):
            continue
        format = chosen.setdefault(tuple(word for word in name.split(".") if not word.isdigit()), next(formats))
        if config["model_type"] == "gpt_oss" and tensor.dim() == 3:
            stored[name], numbers = store(tensor.mT, format)
            floats[name] = numbers.mT
        else:
            ordered = act_order and name.endswith("proj.weight") and ".experts." not in name
            order = torch.randperm(tensor.shape[1]).int() if ordered else None
            stored[name], floats[name] = store(tensor, format, order)
    return stored, floats


def build(config, tensors, weights=None, backend=REFERENCE):
    return build_model(config, tensors, backend=backend, weights=weights)


@pytest.mark.parametrize(
    ("family", "act_order"),
    [
        ("llama", False),
        ("llama", True),
        ("baichuan", True),
        ("deepseek_v3", True),
        ("gpt_oss", False),
        ("gemma4_text", False),
    ],
)
def test_stored_matrices_keep_their_numbers_and_survive_conversion(tmp_path, monkeypatch, family, act_order):
    monkeypatch.setattr(matrix, "BLOCK_WEIGHTS", 8192)
    config = tiny_config(family, tie_word_embeddings=not act_order)
    stored, floats = checkpoints(config, act_order)
    expected, ids = build(config, floats, "f32"), IDS[:12]
    assert kl(logits(expected, ids), logits(build(config, stored), ids)) < 2e-5

    model = build(config, stored, backend=get_backend())
    save_converted(tmp_path, model.tensors, config=config, weights="Q4_K_M", backend=model.backend)
    again = load(tmp_path, None)
    assert (again.weights, again.weight_bytes) == ("Q4_K_M", model.weight_bytes)
    assert torch.equal(logits(again, ids), logits(model, ids))


def test_a_named_format_rounds_the_stored_numbers():
    config = tiny_config("deepseek_v3")
    stored, floats = checkpoints(config, act_order=True)
    found, expected = (logits(build(config, tensors, "int5"), IDS[:12]) for tensors in (stored, floats))
    assert kl(expected, found) < 1e-4


def test_floats_keep_their_own_types_and_routers_are_exact():
    config = tiny_config("qwen3_moe")
    tensors, names = tiny_weights(config), [f"{LAYER}self_attn.{letter}_proj.weight" for letter in "qkv"]
    names.append(f"{LAYER}mlp.gate.weight")
    for name, dtype in zip(names, (torch.float16, torch.bfloat16, torch.float32, torch.float16), strict=True):
        tensors[name] = tensors[name].to(dtype)
    model = build(config, tensors)
    assert [model.tensors[name].parts[0].format for name in names] == [F16, BF16, F32, F32]


def test_a_table_is_read_only_for_the_tokens_that_come():
    config, asked = tiny_config("gemma4_text"), []
    tensors = tiny_weights(config)
    table, _ = store(tensors[TABLE], SCHEMES["Q6_K"])
    model = build(
        config, tensors | {TABLE: replace(table, read=lambda rows: asked.extend(rows.tolist()) or table.read(rows))}
    )
    logits(model, [7, 3])
    assert asked == [7, 3]
    other, _ = store(-tensors[TABLE], SCHEMES["Q6_K"])
    assert model.fingerprint != build(config, tensors | {TABLE: other}).fingerprint


def test_the_fingerprint_covers_tables_of_levels_and_act_orders():
    config, name = tiny_config(), f"{LAYER}mlp.down_proj.weight"
    tensors = tiny_weights(config)
    first, _ = store(tensors[name], SCHEMES["MXFP4"])
    mirrored = replace(first.format, table=first.format.table[::-1])
    others = (
        replace(first, format=mirrored, read=lambda rows: replace(first.read(rows), format=mirrored)),
        *(replace(first, input_order=torch.randperm(first.shape[1]).int()) for _ in range(2)),
    )
    assert len({build(config, tensors | {name: each}).fingerprint for each in (first, *others)}) == 4


def test_a_draft_shrinks_only_wider_codes_and_keeps_their_order():
    config, names = tiny_config(), [f"{LAYER}mlp.{name}_proj.weight" for name in ("gate", "up")]
    tensors = tiny_weights(config)
    for name, scheme in zip(names, ("Q6_K", "Q4_K"), strict=True):
        tensors[name], _ = store(tensors[name], SCHEMES[scheme], torch.randperm(tensors[name].shape[1]).int())
    model = build(config, tensors)
    (wide, narrow), (shrunk, shared) = ([m.tensors[name] for name in names] for m in (model, requantize(model, "int4")))
    assert (shrunk.parts[0].format, shared.parts) == (INT4, narrow.parts)
    assert (shrunk.dequantize(REFERENCE) - wide.dequantize(REFERENCE)).norm() < 0.15 * wide.dequantize(REFERENCE).norm()


def test_what_cannot_be_kept_is_an_error_that_names_the_tensor():
    config = tiny_config("qwen3_moe")
    stored, floats = checkpoints(config)
    expert, query = f"{LAYER}mlp.experts.1.down_proj.weight", f"{LAYER}self_attn.q_proj.weight"
    good = stored[query]
    faults = [
        ("down_proj: its experts are not all in one format", expert, floats[expert]),
        (
            "down_proj: experts cannot keep an act-order",
            expert,
            replace(stored[expert], input_order=torch.arange(32).int()),
        ),
        (
            "q_proj.weight's act-order is not a permutation",
            query,
            replace(good, input_order=torch.zeros(good.shape[1]).int()),
        ),
        ("q_proj.weight has shape", query, good.take_rows(good.row_numbers()[1:])),
        (
            "q_proj.weight: the weights hold NaN",
            query,
            replace(good, read=lambda rows: replace(found := good.read(rows), scales=found.scales / 0)),
        ),
    ]
    for cause, name, fault in faults:
        with pytest.raises(KvfoldError, match=cause):
            build(config, stored | {name: fault})
