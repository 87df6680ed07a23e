"""Both samplers, against the distribution that transformers' processors define. The device one runs on CPU tensors."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvfold.engine.device_sampling import DeviceSampler
from kvfold.engine.options import Options
from kvfold.engine.sampling import NO_TOKEN, Draw, HostSampler, Sampling

VOCAB = 600
PROMPT, REPLY = [0, 1, 2, 300, 300, 610], [2, 5, 5, 5, 301]
LOGITS = torch.randn(1, 640, generator=torch.Generator().manual_seed(0)) - 6
LOGITS[0, [0, 1, 2, 5, 256, 300, 301, 512, 599, 610]] = torch.tensor([1, -0.5, 2, 2.5, 1.5, 0.5, 1.2, 0.2, 1.8, 9])


@pytest.fixture(params=[HostSampler, DeviceSampler])
def sampler(request):
    return request.param(VOCAB)


def sampling(sample=0, **options):
    state = Sampling(Options.resolve({"seed": 0, **options}, {}, VOCAB), sample, PROMPT, VOCAB)
    for token in REPLY:
        state.record(token)
    return state


def distribution(options):
    from transformers.generation import logits_process as lp

    history, scores = torch.tensor([PROMPT + REPLY]), LOGITS.double()
    scores = lp.RepetitionPenaltyLogitsProcessor(options.repetition_penalty)(history, scores)[:, :VOCAB]
    counts = torch.tensor(REPLY).bincount(minlength=VOCAB)
    scores = scores - counts * options.frequency_penalty - (counts > 0) * options.presence_penalty
    for token, bias in options.logit_bias.items():
        scores[0, token] += bias
    scores = lp.TopKLogitsWarper(options.top_k or VOCAB)(history, scores / options.temperature)
    scores = lp.MinPLogitsWarper(options.min_p)(history, lp.TopPLogitsWarper(options.top_p)(history, scores))
    return scores[0].softmax(dim=0).numpy()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 2.5},
        {"top_k": 4},
        {"top_k": 300, "temperature": 3},
        {"top_p": 0.7},
        {"top_p": 0.1, "temperature": 4},
        {"top_p": 0},
        {"min_p": 0.3},
        {"top_k": 6, "top_p": 0.8, "min_p": 0.2, "temperature": 0.7},
        {"repetition_penalty": 2.0},
        {"presence_penalty": 0.9, "frequency_penalty": 0.4},
        {"logit_bias": {5: -np.inf, 77: 8}, "frequency_penalty": -0.3, "repetition_penalty": 1.2},
    ],
    ids=str,
)
def test_draws_follow_the_distribution(sampler, options):
    state, count, before = sampling(**options), 2500, LOGITS.clone()
    tokens = sampler.draw(LOGITS, [Draw(0, state, position) for position in range(count)])
    expected, seen = distribution(state.options) * count, np.bincount(tokens, minlength=VOCAB)
    assert not seen[expected == 0].any()
    common = expected > 10
    expected, seen = (np.append(each[common], each[~common].sum()) for each in (expected, seen))
    assert (abs(seen - expected) <= 4.5 * np.sqrt(expected)).all()
    assert torch.equal(LOGITS, before)


def test_greedy_ties_go_to_the_lowest_id(sampler):
    logits = torch.zeros(1, VOCAB).index_fill(1, torch.tensor([400, 17, 90]), 1)
    draws = [Draw(0, sampling(**options), 0) for options in ({"temperature": 0}, {"top_k": 1})]
    assert sampler.draw(logits, draws) == [17, 17]


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 20, "top_p": 0.9}])
def test_a_mask_comes_before_the_filters_and_an_empty_one_gives_no_token(sampler, options):
    state, allowed = sampling(**options), np.isin(np.arange(640), [40, 41, 610])
    assert set(sampler.draw(LOGITS, [Draw(0, state, position, allowed) for position in range(50)])) <= {40, 41}
    logits = torch.cat([LOGITS, LOGITS.index_fill(1, torch.tensor([9]), torch.nan)])
    draws = [Draw(0, state, 0, np.zeros(640, bool)), Draw(1, state, 0), Draw(0, state, 0)]
    assert [token == NO_TOKEN for token in sampler.draw(logits, draws)] == [True, True, False]


def test_the_samplers_agree_on_a_mixed_batch():
    logits = torch.randn(40, VOCAB, generator=torch.Generator().manual_seed(1)) * 3
    kinds = [{"temperature": 0}, {"top_k": 7}, {"temperature": 1.3, "repetition_penalty": 1.5}]
    draws = [Draw(39 - row, sampling(row, **kinds[row % 3]), row) for row in range(40)]
    assert HostSampler(VOCAB).draw(logits, draws) == DeviceSampler(VOCAB).draw(logits, draws)


def test_similar_distributions_mostly_draw_the_same_token(sampler):
    generator = torch.Generator().manual_seed(2)
    logits, draws = torch.randn(1, VOCAB, generator=generator) * 2, [Draw(0, sampling(), at) for at in range(300)]
    nearby = logits + torch.randn(1, VOCAB, generator=generator) * 0.1
    assert np.mean(np.equal(sampler.draw(logits, draws), sampler.draw(nearby, draws))) > 0.85


@pytest.mark.parametrize("top", [0, 3, 300])
def test_scores_are_log_probabilities(sampler, top):
    logits = torch.randn(5, 640, generator=torch.Generator().manual_seed(3)) * 20
    for row, score in zip(logits.double().log_softmax(1)[2:], sampler.score(logits, 2, [7, 639], top), strict=False):
        values, others = row[:VOCAB].topk(top)
        assert score.logprob == pytest.approx(row[score.token_id].item(), abs=1e-4)
        assert list(score.top) == others.tolist()
        assert list(score.top.values()) == pytest.approx(values.tolist(), abs=1e-4)


@given(st.integers(1, 900), st.integers(1, 300), st.integers(1, 1000), st.integers(0, 9))
def test_top_tokens_match_a_stable_sort_whatever_the_ties(vocab, top, levels, seed):
    row = np.random.default_rng(seed).integers(levels, size=vocab).astype(np.float32)
    (score,) = HostSampler(vocab).score(torch.from_numpy(row)[None], 0, [0], min(top, vocab))
    assert list(score.top) == np.argsort(-row, kind="stable")[:top].tolist()


@pytest.mark.parametrize(
    ("window", "costs"), [(0, {}), (2, {5: 1.5, 301: 1.5}), (6, {2: 1.5, 5: 2.5, 300: 1.5, 301: 1.5})]
)
def test_a_window_penalizes_only_the_latest_tokens_of_the_prompt_and_the_reply(window, costs):
    tokens, found = sampling(presence_penalty=1, frequency_penalty=0.5, penalty_window=window).penalties()
    assert dict(zip(tokens.tolist(), found.tolist(), strict=True)) == costs
