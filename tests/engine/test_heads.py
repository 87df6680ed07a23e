"""Qwen3.5's own head and Gemma 4's assistant."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from kvfold import KvfoldError
from kvfold.cli import main
from kvfold.engine.drafting import head, speculator
from kvfold.engine.drafting.assistant import AssistantDrafter
from kvfold.engine.drafting.sparse_draw import draw_among
from kvfold.engine.options import Options
from kvfold.engine.sampling import Draw, HostSampler, Sampling
from kvfold.models import open_converted
from kvfold.models.compute import head_scores
from tests.engine import heads
from tests.engine.helpers import Script, bit_exact, finish, ids, pages, step, submit
from tests.models.gguf import test_architectures as cases
from tests.models.gguf.writing import quantized, write
from tests.models.running import load
from tests.tiny_models import VOCAB, save_checkpoint, save_tiny_model, tiny_config, tiny_weights

pytestmark = [bit_exact, pytest.mark.filterwarnings("error::UserWarning")]

EXACT = {"weights": "f32", "kv": "f16"}
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture
def drafts(monkeypatch):
    """Every draft is asked to be three long. Gathers each one's sequence and guesses, and what they were drawn from."""
    made, scores, propose = [], {}, head.HeadDrafter.propose

    def draw(ids, logits, sampling, position):
        scores[sampling, position] = ids.copy(), logits.copy()
        return draw_among(ids, logits, sampling, position)

    def recording(drafter, wanted, cost):
        found = propose(drafter, wanted, 0.0)
        for request, draft in found.items():
            drawn = [scores[request.sampling, len(request.tokens) + index] for index in range(len(draft))]
            made.append((request.tokens.copy(), draft.copy(), drawn))
            draft[:] = right.get(tuple(request.tokens), draft)[: len(draft)]
        return found

    class Drafts(list):
        def follow(self, sequence):
            """From now on, the first none, one, two or three guesses at this sequence are replaced by right ones."""
            for at in range(len(sequence)):
                right[tuple(sequence[:at])] = [*sequence[at : at + at % 4], 0, 0, 0]

    made, right = Drafts(), {}
    monkeypatch.setattr(head, "draw_among", draw)
    monkeypatch.setattr(head.HeadDrafter, "propose", recording)
    monkeypatch.setattr(speculator._Record, "length", lambda *_: 3)
    return made


def guesses(llm, drafts):
    """The logits of all the guesses at a short reply."""
    drafts.clear()
    llm.generate(ids(20), max_tokens=8, **GREEDY)
    assert drafts
    return torch.tensor(np.array([logits for *_, drawn in drafts for _, logits in drawn]))


def assert_guesses_as(oracle, llm, drafts, prompt):
    """The reply is dictated. It crosses a page, and copies from its prompt, so that n-grams draft a part."""
    reply = ids(9, 1) + prompt[10:22] + ids(9, 2)
    drafts.follow(prompt + reply)
    submit(llm, prompt, Script(reply), max_tokens=len(reply))
    finish(llm)
    assert llm.stats().accepted_tokens > 8
    assert len(drafts) > 4
    for tokens, draft, drawn in drafts:
        for guess, (scored, found), expected in zip(draft, drawn, oracle(tokens, draft), strict=True):
            assert guess == expected.argmax()
            assert len(scored) == VOCAB or set(scored) == set((expected > expected.min()).nonzero().flatten().tolist())
            torch.testing.assert_close(torch.from_numpy(found), expected[scored], atol=0.03, rtol=0)


@pytest.mark.parametrize(("family", "wrapped"), [("qwen3_5_text", True), ("qwen3_5_moe_text", False)])
def test_the_head_guesses_as_transformers_does(make, tmp_path, drafts, family, wrapped):
    llm = make(heads.save_qwen(tmp_path, family, wrapped=wrapped, shards=2), step_tokens=32, **EXACT)
    assert_guesses_as(heads.mtp_oracle(family), llm, drafts, ids(55))


@pytest.mark.parametrize(("family", "clusters"), [("gemma4_text", True), ("gemma4_unified_text", False)])
def test_the_assistant_guesses_as_transformers_does(make, tmp_path, drafts, family, clusters):
    save_checkpoint(tmp_path / "model-assistant", *heads.assistant_parts(family, clusters=clusters))
    llm = make(save_tiny_model(tmp_path / "model", family, tokenizer=False), **EXACT)
    assert_guesses_as(heads.assistant_oracle(family, clusters), llm, drafts, ids(120))


@pytest.mark.parametrize("kv", ["int8", "k4v2"])
@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text"])
def test_answers_are_the_same_in_batches_from_prefixes_and_after_preemption(
    make, tmp_path, monkeypatch, drafts, family, kv
):
    monkeypatch.setattr("kvfold.engine.core.drafts_fit", lambda model, kv_memory: True)
    if family == "gemma4_text":
        save_checkpoint(tmp_path / "model-assistant", *heads.assistant_parts(clusters=True))
    folder = (save_tiny_model if family == "gemma4_text" else heads.save_qwen)(tmp_path / "model", family)
    prompts = [ids(250), ids(250)[:200] + ids(40, 1), ids(120, 2)]
    options = {"max_tokens": 80, "temperature": 1, "seed": 0, "ignore_eos": True, "logprobs": 2}
    plain = make(folder, kv=kv, speculate=None)
    expected = plain.generate(prompts, **options)
    for prompt, reply in zip(prompts, expected, strict=True):
        drafts.follow(prompt + reply.token_ids)
    roomy = make(folder, kv=kv)
    cramped = make(folder, kv=kv, kv_memory=pages(roomy, 12), step_tokens=64)
    for llm in (roomy, cramped):
        drafts.clear()
        streams = [submit(llm, prompt, **options)[1] for prompt in prompts]
        step(llm, 20)
        llm.engine.scheduler._preempt()
        finish(llm)
        assert [each[-1].completion.logprobs for each in streams] == [each.logprobs for each in expected]
        assert len(drafts) > 20
    assert roomy.stats().cached_tokens >= 192
    assert roomy.stats().accepted_tokens > 100
    assert roomy.engine.model.fingerprint == plain.engine.model.fingerprint


def test_the_head_is_loaded_after_the_first_token_and_is_no_part_of_the_model(make, tmp_path, drafts):
    llm, bare = make(heads.save_qwen(tmp_path)), make("delta rule")
    assert llm.engine.model.fingerprint == bare.engine.model.fingerprint
    llm.generate(ids(20), max_tokens=1)
    assert llm.stats().weight_bytes == bare.stats().weight_bytes
    guesses(llm, drafts)
    assert llm.stats().weight_bytes > bare.stats().weight_bytes + 30_000


@pytest.mark.parametrize("case", ["qwen35", "qwen35moe"])
def test_a_head_in_a_gguf_guesses_as_its_folders_does(make, tmp_path, drafts, case):
    path = write(tmp_path / "model.gguf", *heads.qwen_gguf(case))
    folder = heads.save_qwen(tmp_path / "folder", cases.CASES[case][0], **cases.CASES[case][1])
    found, expected = (guesses(make(each, **EXACT), drafts) for each in (path, folder))
    torch.testing.assert_close(found, expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize("source", ["floats", "gguf"])
def test_a_converted_model_keeps_its_head(make, tmp_path, drafts, source):
    architecture, metadata, tensors = heads.qwen_gguf("qwen35moe")
    path = write(tmp_path / "model.gguf", architecture, metadata, quantized(tensors, cases.Type.Q4_1))
    path = path if source == "gguf" else heads.save_qwen(tmp_path / "folder", "qwen3_5_moe_text", wrapped=True)
    with pytest.raises(SystemExit, match="0"):
        main(["convert", str(tmp_path / "out"), "--model", str(path)])
    llm = make(tmp_path / "out")
    assert torch.equal(guesses(llm, drafts), guesses(make(path), drafts))
    assert not any("mtp" in name for name in open_converted(tmp_path / "out", backend=llm.engine.model.backend)[2])


def test_a_head_in_a_quantized_checkpoint_keeps_its_codes(make, tmp_path, drafts):
    name = "mtp.layers.0.mlp.up_proj.weight"
    codes, scales = (heads.noise(0, 96, 64) * 50).to(torch.float8_e4m3fn), torch.full((1, 1), 2.0**-8)
    scheme = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    packed = heads.save_qwen(
        tmp_path / "fp8", wrapped=True, changes={name: codes, f"{name}_scale_inv": scales}, **scheme
    )
    plain = heads.save_qwen(tmp_path / "plain", changes={name: codes.float() * scales})
    torch.testing.assert_close(
        guesses(make(packed), drafts)[0], guesses(make(plain, weights="f32"), drafts)[0], atol=0.1, rtol=0
    )


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"mtp.norm.weight": None}, "lacks mtp.norm.weight"),
        ({"mtp.fc.weight": torch.ones(3, 3)}, "mtp.fc.weight has shape"),
        ({"mtp.fc.qweight": torch.ones(3, 3)}, "no quantization_config"),
        ({"mtp.fc.weight": torch.full((64, 128), torch.nan)}, "mtp.fc.weight: .*NaN"),
    ],
)
def test_a_faulty_head_is_only_a_warning(make, tmp_path, drafts, changes, cause):
    with pytest.warns(UserWarning, match=f"own head cannot draft.*{cause}"):
        reply = make(heads.save_qwen(tmp_path, changes=changes)).generate(ids(20), max_tokens=8, **GREEDY)
    assert len(reply.token_ids) == 8
    assert not drafts


def test_a_heads_own_shard_may_be_absent_or_be_cut_later(make, tmp_path, drafts):
    config = tiny_config("qwen3_5_text")
    own, extra = tiny_weights(config), heads.mtp_weights(config)
    shards = dict.fromkeys(own, "model.safetensors") | dict.fromkeys(extra, "mtp.safetensors")
    (save_checkpoint(tmp_path, config, own) / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": shards})
    )
    assert len(make(tmp_path).engine.drafters) == 1
    save_file(extra, tmp_path / "mtp.safetensors")
    llm = make(tmp_path)
    os.truncate(tmp_path / "mtp.safetensors", 100)
    with pytest.warns(UserWarning, match="mtp.safetensors was rewritten or cut"):
        assert len(llm.generate(ids(20), max_tokens=8, **GREEDY).token_ids) == 8


def test_an_assistant_in_a_gguf_guesses_as_its_folders_does(make, tmp_path, drafts):
    model = write(tmp_path / "gemma-4-E2B-it-F32.gguf", *cases.parts("gemma4"))
    heads.save_assistant_gguf(tmp_path / "mtp-gemma-4-E2B-it.gguf")
    (tmp_path / "mtp-gemma-4-31B-it.gguf").write_bytes(b"")  # another model's is not opened
    folder = save_checkpoint(tmp_path / "folder", *heads.assistant_parts())
    named = make(model, speculate="draft", draft_model=folder, **EXACT)
    found, expected = (guesses(llm, drafts)[:3] for llm in (make(model, **EXACT), named))
    torch.testing.assert_close(found, expected, atol=5e-3, rtol=0)


def test_an_assistant_is_found_in_the_hubs_cache(make, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    model = shutil.copytree(folder("two shapes"), tmp_path / "gemma-4-e2b-it-mine")
    assert len(make(model).engine.drafters) == 1
    repo = tmp_path / "models--google--gemma-4-E2B-it-assistant"
    snapshot = save_checkpoint(repo / "snapshots" / ("a" * 40), *heads.assistant_parts())
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text("a" * 40)
    assert isinstance(make(model).engine.drafters[-1], AssistantDrafter)
    (snapshot / "model.safetensors").write_bytes(b"cut off")
    with pytest.warns(UserWarning, match="assistant.*cannot draft.*damaged"):
        assert len(make(model).engine.drafters) == 1


def test_an_assistant_is_refused_as_a_model_and_for_another_model(make, tmp_path):
    config, tensors = heads.assistant_parts(clusters=True)
    path = save_checkpoint(tmp_path, config, tensors)
    with pytest.raises(KvfoldError, match=r"only drafts.*draft_model"):
        make(path)
    for model, cause in (("wide head", "vocabulary of 320, and this one's is 400"), ("llama", "windowed attention")):
        with pytest.raises(KvfoldError, match=cause):
            make(model, speculate="draft", draft_model=path)
    save_checkpoint(path, config, tensors | {"masked_embedding.token_ordering": torch.arange(VOCAB) + 1})
    with pytest.raises(KvfoldError, match=r"draft_model: .*outside the vocabulary"):
        make("two shapes", speculate="draft", draft_model=path)


def test_a_shortlist_takes_in_the_tokens_that_are_in_use(tmp_path):
    model = load(save_tiny_model(tmp_path, tokenizer=False, vocab_size=1000))
    output, features = model.tensors["lm_head.weight"], heads.noise(0, 2, 64)
    shortlist, expected = head_scores.Shortlist(model, output, 512, 2), features @ output.dequantize(model.backend).T
    assert sum(buffer.nbytes for buffer in shortlist.buffers()) == 512 * 36
    for tokens, listed in (
        ([], range(512)),
        ([5, 700, 700], [*range(511), 700]),
        (range(800, 1000), [*range(384), *range(872, 1000)]),
    ):
        shortlist.learn(tokens)
        for (scored, found), row in zip(shortlist.score(features.numpy()), expected, strict=True):
            assert sorted(scored) == list(listed)
            torch.testing.assert_close(torch.from_numpy(found), row[scored], atol=0.6, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0, "repetition_penalty": 3},
        {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
        {"min_p": 0.3, "presence_penalty": 1.5, "logit_bias": dict.fromkeys(range(900), -2)},
    ],
)
def test_a_draw_among_few_tokens_is_the_samplers(options):
    sampling, sampler = Sampling(Options(seed=0, **options), 0, range(1000), 2000), HostSampler(2000)
    for position in range(40):
        scored, logits = heads.noise(position, 2000).argsort()[:100], torch.full((1, 2000), -torch.inf)
        logits[0, scored] = heads.noise(position, 100)
        token, _ = draw_among(scored.numpy(), logits[0, scored].numpy(), sampling, position)
        assert [token] == sampler.draw(logits, [Draw(0, sampling, position)])
        sampling.record(token)
