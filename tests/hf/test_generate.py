"""With an f16 cache, every way of generating gives stock's tokens."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import kvfold
from kvfold import KvfoldError, PagedCache
from tests.hf.support import assert_near, optimized, padded, stock, tokens
from tests.tiny_models import save_tiny_model

MODELS = pytest.mark.parametrize(
    ("family", "weights"), [("qwen2", "f32"), ("qwen2", None), ("deepseek_v3", "f32"), ("gpt2", None), ("gemma2", None)]
)
GREEDY = {"max_new_tokens": 12, "do_sample": False}


@MODELS
@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3, "num_return_sequences": 2}, {"do_sample": True, "top_k": 0, "num_return_sequences": 2}],
    ids=["greedy", "beams", "samples"],
)
def test_left_padded_batches(family, weights, options):
    inputs, results = padded([60, 9, 57]), []
    for model in (optimized(family, weights=weights), stock(family)):
        torch.manual_seed(0)
        results.append(model.generate(**inputs, **GREEDY | options))
    assert torch.equal(*results)


@pytest.mark.parametrize(("family", "weights"), [("qwen2", "f32"), ("qwen2", None), ("gpt2", None)])
@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"prefill_chunk_size": 16}], ids=str)
def test_right_padded_batches(family, weights, options):
    inputs = padded([60, 9, 57], "right") | GREEDY | options
    assert torch.equal(optimized(family, weights=weights).generate(**inputs), stock(family).generate(**inputs))


@MODELS
@pytest.mark.parametrize("draft", ["stock", "optimized", "prompt"])
def test_assisted_decoding(family, weights, draft):
    ids = tokens(1, 20).repeat(1, 3)
    assistant = stock(seed=1) if draft == "stock" else optimized(family, weights="int4", kv="int8")
    assistant.generation_config.update(assistant_confidence_threshold=0.0, num_assistant_tokens=5)
    options = {"prompt_lookup_num_tokens": 6} if draft == "prompt" else {"assistant_model": assistant}
    out = optimized(family, weights=weights).generate(ids, **GREEDY, **options)
    assert torch.equal(out, stock(family).generate(ids, **GREEDY))


def test_a_rejected_draft_longer_than_a_page_and_the_window():
    ids, options = tokens(1, 150).repeat(1, 2)[:, :160], {"max_new_tokens": 130, "do_sample": False}
    stop = [lambda ids, scores, **_: torch.tensor([ids.shape[1] >= 162])]
    out = optimized("gemma2").generate(ids, prompt_lookup_num_tokens=128, stopping_criteria=stop, **options)
    assert torch.equal(out, stock("gemma2").generate(ids, do_sample=False, max_length=out.shape[1]))


@pytest.mark.parametrize("weights", ["f32", None])
def test_from_embeddings_and_on_from_a_held_cache(weights):
    model, reference, ids = optimized(weights=weights), stock(), tokens(1, 60)
    embeddings = reference.get_input_embeddings()(ids)
    assert torch.equal(*(each.generate(inputs_embeds=embeddings, **GREEDY) for each in (model, reference)))

    cache = PagedCache(model.config, kv="f16")
    ids = torch.cat([model.generate(ids, past_key_values=cache, **GREEDY), tokens(1, 7, seed=1)], dim=1)
    assert cache.get_seq_length() == 71
    assert torch.equal(model.generate(ids, past_key_values=cache, **GREEDY), reference.generate(ids, **GREEDY))


def test_generate_returns_a_cache_in_the_models_format():
    out = optimized(weights="int8", kv="k8v4").generate(tokens(1, 5), return_dict_in_generate=True, **GREEDY)
    assert repr(out.past_key_values) == "PagedCache(kv='k8v4', rows=1, length=16)"


def test_another_cache_implementation_is_refused():
    with pytest.raises(KvfoldError, match="cache_implementation"):
        optimized().generate(tokens(1, 5), cache_implementation="static", **GREEDY)


def test_pipeline(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(save_tiny_model(tmp_path), padding_side="left")
    prompts, replies = ["The keeper", "There were never many of them, and"], []
    for model in (optimized(weights="f32"), stock()):
        replies.append(pipeline("text-generation", model=model, tokenizer=tokenizer)(prompts, batch_size=2, **GREEDY))
    assert replies[0] == replies[1]


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "kept"), [("HuggingFaceTB/SmolLM2-135M-Instruct", None), ("openai-community/gpt2", ["lm_head"])]
)
def test_published_weights(name, kept):
    """GPT-2's head stays in float, as the docs advise: a few channels of its input dwarf the rest."""
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left", pad_token="<|endoftext|>")
    inputs = tokenizer(
        ["The capital of France is", "One, two, three, four, five, six,"], padding=True, return_tensors="pt"
    )
    model, options = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), GREEDY | {"max_new_tokens": 5}
    expected, logits = model.generate(**inputs, **options, num_beams=2), model(**inputs).logits[:, -1]
    assert torch.equal(kvfold.optimize(model, kv="f16").generate(**inputs, **options, num_beams=2), expected)
    low_bit = kvfold.optimize(model, weights="int8", modules_to_not_convert=kept)(**inputs).logits[:, -1]
    assert torch.kl_div(low_bit.log_softmax(1), logits.log_softmax(1), log_target=True).sum(1).max() < 0.05


def test_early_exit_drafts_with_fewer_layers():
    ids, original, model = tokens(1, 20), stock(), optimized(weights="f32")
    assert torch.equal(model.generate(ids, assistant_early_exit=1, **GREEDY), original.generate(ids, **GREEDY))
    original.config.num_hidden_layers = model.config.num_hidden_layers = 1  # once the fused decoder has been built
    assert_near(model(ids).logits, original(ids).logits)


def test_a_compiled_model_leaves_the_pages_alone():
    ids, model = tokens(1, 70), optimized()
    assert torch.equal(torch.compile(model, backend="eager")(ids).logits, model(ids).logits)
