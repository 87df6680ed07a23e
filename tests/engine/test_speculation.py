import pytest

from kvfold import KvfoldError
from kvfold.engine.drafting.drafter import MAX_DRAFT
from kvfold.engine.drafting.ngram import NgramDrafter
from kvfold.engine.drafting.small_model import SmallModelDrafter
from kvfold.engine.drafting.speculator import _Record
from tests.engine.helpers import Script, bit_exact, finish, ids, submit
from tests.tiny_models import save_tiny_model

pytestmark = pytest.mark.usefixtures("clock")

LONG = {"max_tokens": 300, "ignore_eos": True}


def dictate(llm, prompt, reply, **options):
    script = Script(reply)
    _, chunks = submit(llm, prompt, script, **{"max_tokens": len(reply), **options})
    finish(llm)
    said = [token for token in chunks[-1].completion.token_ids if token != 2]  # a grammar is not told of the end
    assert script.accepted == said, "the grammar saw a token that was not emitted"
    return chunks


@pytest.mark.parametrize(
    ("tokens", "guess"),
    [
        ([3], []),
        ([3, 4, 5, 6, 4, 5], []),
        ([3, 4, 5, 6, 7, 8, 3, 4, 5], [6, 7]),
        ([1, 2, 3, 4, 5, 6, 7, 8, 9, 3, 4, 5, 9, 1, 2, 3, 4, 5], [6, 7, 8, 9]),
        ([3, 4] * 6, [3, 4, 3, 4, 3, 4]),
    ],
)
def test_ngrams_follow_the_longest_match(llm, tokens, guess):
    request = llm.engine.request(tokens, {}, listener=print)
    assert NgramDrafter().propose({request: 6}, 0.1) == {request: guess}


def test_drafts_lengthen_while_the_reply_copies_the_prompt(make):
    chunks = dictate(make(speculate="ngram"), ids(300), ids(300)[20:])
    assert max(len(chunk.token_ids) for chunk in chunks) == MAX_DRAFT + 1
    assert len(chunks) < 40


def test_drafting_backs_off_when_guesses_fail_and_resumes_when_they_would_not(make):
    llm, phrase = make(speculate="ngram"), ids(4, 1)
    misleading = [token for other in range(100, 200) for token in (*phrase[:3], other)]
    chunks = dictate(llm, ids(300), misleading + ids(300))
    assert sum(len(chunk.token_ids) for chunk in chunks[:390]) == 390
    assert len(chunks) < 400 + 110
    assert llm.stats().drafted_tokens - llm.stats().accepted_tokens < 30


@pytest.mark.parametrize(("draft_share", "pays"), [(0.05, True), (1.1, False)])
def test_even_a_perfect_drafter_is_used_only_if_it_is_cheap(make, folder, clock, draft_share, pays):
    clock.draft_share = draft_share
    llm = make(speculate="draft", draft_model=folder())
    llm.generate(ids(10), temperature=1, seed=0, **LONG)
    stats = llm.stats()
    assert stats.accepted_tokens >= 0.9 * stats.drafted_tokens
    assert stats.drafted_tokens > 240 if pays else stats.drafted_tokens < 60


@pytest.mark.parametrize("ending", ["eos", "stop", "max_tokens", "context"])
@pytest.mark.parametrize("length", [40, 41, 42, 43])
def test_a_draft_does_not_run_past_the_end(make, ending, length):
    text = [*ids(length - 1), 2 if ending == "eos" else 316, *ids(30, 1)]
    llm = make(speculate="ngram", max_context=len(text) + length if ending == "context" else None)
    options = {"ignore_eos": False, "stop": "<think>" if ending == "stop" else None}
    chunks = dictate(llm, text, text, max_tokens=length if ending == "max_tokens" else 99, **options)
    assert chunks[-1].completion.token_ids == text[:length]
    assert len(chunks) < 20


@bit_exact
@pytest.mark.parametrize("speculate", ["ngram", "self"])
@pytest.mark.parametrize(("model", "kv"), [("llama", "int4"), ("window of 8", "int8"), ("delta rule", "int8")])
def test_rejected_guesses_across_a_page_or_the_window_leave_no_trace(make, model, kv, speculate):
    llm, plain = make(model, kv=kv, speculate=speculate), make(model, kv=kv)
    for turn in (20, 23, 26, 29):  # the reply stops copying around the end of the second page
        prompt = ids(100, turn)
        reply = prompt[:turn] + ids(50, 1)
        chunks, expected = (dictate(each, prompt, reply, logprobs=0) for each in (llm, plain))
        assert chunks[-1].completion.logprobs == expected[-1].completion.logprobs
        assert llm.logits(prompt + reply, last=1).equal(plain.logits(prompt + reply, last=1))
    assert llm.stats().drafted_tokens > llm.stats().accepted_tokens


@bit_exact
@pytest.mark.parametrize("model", ["delta rule", "llama"])
def test_a_recurrent_draft_model_takes_back_its_wrong_guesses(make, folder, monkeypatch, model):
    """So it guesses just as it would have written, however the reply has departed from its earlier guesses."""
    llm, alone, checked = make(model, speculate="draft", draft_model=folder("delta rule")), make("delta rule"), []

    def propose(drafter, wanted, cost, propose=SmallModelDrafter.propose):
        drafts = propose(drafter, wanted, 0)
        checked.extend((request.tokens.copy(), draft) for request, draft in drafts.items())
        return drafts

    monkeypatch.setattr(SmallModelDrafter, "propose", propose)
    monkeypatch.setattr(_Record, "length", lambda *_: 4)
    reply = []
    for other in ids(20, 1):
        reply += [*alone.generate(ids(100) + reply, max_tokens=1 + other % 6, ignore_eos=True).token_ids, other]
    dictate(llm, ids(100), reply)
    assert 20 < llm.stats().accepted_tokens < llm.stats().drafted_tokens - 20
    for tokens, draft in checked:
        assert draft == alone.generate(tokens, max_tokens=len(draft), ignore_eos=True).token_ids


@bit_exact
@pytest.mark.parametrize("speculate", ["self", "draft"])
def test_a_recurrent_state_has_room_for_the_longest_drafts_in_a_row(make, folder, speculate):
    draft = folder("delta rule") if speculate == "draft" else None
    llm, options = (
        make("delta rule", speculate=speculate, draft_model=draft),
        {**LONG, "logit_bias": {8: 99}, "logprobs": 2},
    )
    chunks = list(llm.stream(ids(10), **options))
    assert [len(chunk.token_ids) for chunk in chunks[-4:-1]] == [MAX_DRAFT + 1] * 3
    assert chunks[-1].completion.logprobs == make("delta rule").generate(ids(10), **options).logprobs


@pytest.mark.parametrize("speculate", ["self", "draft"])
def test_a_request_that_fails_with_a_draft_in_its_state_fails_alone(make, folder, speculate):
    llm = make("delta rule", speculate=speculate, draft_model=folder("delta rule") if speculate == "draft" else None)
    (_, failing), (_, other) = submit(llm, ids(60), Script(ids(3))), submit(llm, ids(9), max_tokens=9)
    finish(llm)
    assert isinstance(failing[-1], IndexError)
    assert other[-1].completion


def test_a_draft_model_may_have_a_shorter_context_and_a_narrower_head(make, tmp_path):
    llm = make("wide head", speculate="draft", draft_model=save_tiny_model(tmp_path, max_position_embeddings=32))
    assert len(llm.generate([399, 3], max_tokens=60, ignore_eos=True).token_ids) == 60
    assert llm.stats().drafted_tokens


def test_a_draft_model_with_other_tokens_needs_a_tokenizer(make, tmp_path):
    with pytest.raises(KvfoldError, match=r"300.*320.*tokenizer"):
        make(speculate="draft", draft_model=save_tiny_model(tmp_path, vocab_size=300, tokenizer=False))
