"""A tiny model of each kind through `LLM`, against the reference back end with the same weights and cache format."""

import pytest
import torch

import kvfold
from tests.tiny_models import VOCAB, save_tiny_model, tiny_model

ALIBI = {"max_position_embeddings": None, "model_max_length": 512}
KINDS = {
    "gqa": ("qwen2", {}, "int4", "k8v4"),
    "window": ("mistral", {"sliding_window": 40}, "bf16", "int8"),
    "alibi": ("baichuan", ALIBI | {"num_attention_heads": 2}, "fp8_e4m3", "fp8_e4m3"),
    "mla": ("deepseek_v3", {}, "int8", "int8"),
    "moe": ("qwen3_moe", {}, "f32", "f16"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_generation(rig, kind, tmp_path, monkeypatch):
    """Two ragged prompts in chunks, then decode steps that seal a page and are replayed."""
    family, fields, weights, kv = KINDS[kind]
    folder = save_tiny_model(tmp_path, family, tokenizer=False, **fields)
    options = {"weights": weights, "kv": kv, "kv_memory": "20MB", "step_tokens": 96}
    prompts = [torch.randint(3, VOCAB, (length,)).tolist() for length in (126 if kv == "k8v4" else 62, 9)]
    with kvfold.LLM(folder, device=rig.backend.device, **options) as llm:
        assert llm.engine.model.backend is rig.backend
        replies = llm.generate(prompts, max_tokens=5, temperature=0, ignore_eos=True, logprobs=20)

    allowed = 0.03 if kv == "f16" else 0.2  # f16 products move a few numbers to the next code of a sealed page
    monkeypatch.setenv("KVFOLD_BACKEND", "reference")
    with kvfold.LLM(folder, **options) as reference:
        for prompt, reply in zip(prompts, replies, strict=True):
            expected = reference.logits(prompt + reply.token_ids[:-1], last=5).log_softmax(dim=-1)
            for step, row in zip(reply.logprobs, expected, strict=True):
                assert (torch.tensor(list(step.top.values())) - row[list(step.top)]).abs().max() < allowed
                assert row[step.token_id] > row.max() - 2 * allowed


def test_the_drop_in(rig):
    ids = torch.randint(3, VOCAB, (1, 70))
    model = tiny_model("llama")
    with torch.no_grad():
        expected = model(ids).logits
        model = kvfold.optimize(model.to(rig.backend.device), weights="f32", kv="f16")
        first = model(rig.constant(ids[:, :-1]), use_cache=True)
        last = model(rig.constant(ids[:, -1:]), past_key_values=first.past_key_values)
    torch.testing.assert_close(torch.cat((first.logits, last.logits), dim=1).cpu(), expected, atol=0.03, rtol=0)
