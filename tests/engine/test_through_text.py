"""A small model that drafts for one with another tokenizer."""

import pytest
import tokenizers
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfold import LLM
from kvfold.engine.drafting import choice
from kvfold.engine.drafting.through_text import ThroughText
from kvfold.models import load_tokenizer
from tests.engine.helpers import bit_exact
from tests.tiny_models import TEXT, VOCAB, save_tiny_model

pytestmark = pytest.mark.usefixtures("clock")

QUESTION = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    """A model whose tokenizer was trained on other text, so that it cuts words in other places."""
    folder = save_tiny_model(tmp_path_factory.mktemp("stranger"), seed=1, num_hidden_layers=1)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.train_from_iterator(
        [" ".join(word[:3] for word in TEXT.split()) + "\n    \n        " * 20],
        tokenizers.trainers.BpeTrainer(
            vocab_size=VOCAB - 20,
            special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
            initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        ),
    )
    fresh = tokenizers.Tokenizer(tokenizer.model)
    fresh.pre_tokenizer, fresh.decoder = tokenizer.pre_tokenizer, tokenizer.decoder
    fresh.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    fresh.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def pair(folder, stranger):
    with LLM(folder(), threads=1) as llm:
        yield llm, ThroughText(llm.tokenizer, load_tokenizer(stranger))


def follow(pair, **options):
    llm, translator = pair
    request = llm.engine.request(llm.tokenizer.encode("Say:\n"), {"temperature": 0, **options}, listener=print)
    return request, translator.transcript(request, 2000, None)


def sure_of(*tokens):
    return 30 * torch.nn.functional.one_hot(torch.tensor(tokens), VOCAB).float()


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from([*TEXT.split()[:20], " ", "\n", "    ", "é", "漢字", "🙂"]), min_size=1), st.randoms())
def test_the_small_model_reads_every_byte_of_the_reply_once(pair, words, random):
    (request, transcript), (llm, translator) = follow(pair), pair
    reply = llm.tokenizer.encode_piece("".join(words))
    while reply:
        count = random.randint(1, 4)
        request.tokens += reply[:count]
        reply = reply[count:]
        transcript.update()
    assert translator.small.decode(transcript.settled + transcript.tail) == "Say:\n" + "".join(words)


def test_a_small_model_that_knows_the_text_guesses_the_real_tokens(pair):
    (request, transcript), (llm, translator) = follow(pair), pair
    start, rest = TEXT.split()[0], " " + " ".join(TEXT.split()[1:5])
    request.tokens += llm.tokenizer.encode_piece(start)
    assert transcript.update()
    for token in translator.small.encode_piece(rest):
        assert transcript.guess(sure_of(transcript.tail[-1], token), 1)
    assert transcript.guesses == llm.tokenizer.encode_piece(rest) != translator.small.encode_piece(rest)
    assert min(transcript.confidences) > 0.99


def test_the_first_guess_can_lengthen_the_small_models_last_token(pair):
    (request, transcript), (llm, translator) = follow(pair), pair
    request.tokens += llm.tokenizer.encode_piece("x.\n")
    assert transcript.update()
    longer = translator.longer_tokens(transcript.tail[-1])[0]
    assert transcript.guess(sure_of(longer, 5), 1)
    assert transcript.tail[-1] == longer
    assert b"\n" + llm.tokenizer.decode(transcript.guesses).encode() == translator.small.token_bytes[longer]


def test_nothing_is_guessed_inside_a_character(pair):
    (request, transcript), (llm, _) = follow(pair), pair
    *start, last = llm.tokenizer.encode_piece("a 漢")
    request.tokens += start
    assert not transcript.update()
    request.tokens.append(last)
    assert transcript.update()


@bit_exact
@pytest.mark.parametrize("temperature", [0, 0.8])
def test_its_drafts_change_no_reply(make, stranger, temperature):
    llm, plain = make(speculate="draft", draft_model=stranger), make(speculate=None)
    options = {"max_tokens": 150, "ignore_eos": True, "temperature": temperature, "seed": 0, "n": 3}
    drafted, expected = ([each.token_ids for each in engine.chat(QUESTION, **options)] for engine in (llm, plain))
    assert drafted == expected
    assert llm.stats().drafted_tokens


@bit_exact
def test_auto_takes_the_small_model_from_disk_or_says_how_to_get_it(make, stranger, monkeypatch):
    on_disk = []
    monkeypatch.setattr(choice, "snapshots", lambda *_: on_disk)
    assert make().engine.advice is None  # it would not pay for so small a model
    monkeypatch.setattr(choice, "_LEAST_BYTES", 0)
    assert choice.SMALL_MODEL in make().engine.advice
    assert make(speculate="ngram").engine.advice is None
    on_disk.append(stranger)
    llm = make()
    alone = llm.stats().weight_bytes
    llm.chat(QUESTION, max_tokens=1)
    assert (llm.engine.advice, llm.stats().weight_bytes) == (None, alone)
    llm.chat(QUESTION, max_tokens=30, ignore_eos=True)
    assert llm.stats().weight_bytes > alone


@bit_exact
def test_a_damaged_small_model_costs_only_a_warning(make, tmp_path, monkeypatch):
    weights = save_tiny_model(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    monkeypatch.setattr(choice, "snapshots", lambda *_: [tmp_path])
    monkeypatch.setattr(choice, "_LEAST_BYTES", 0)
    with pytest.warns(UserWarning, match="replies are slower"):
        assert len(make().chat(QUESTION, max_tokens=30, ignore_eos=True).token_ids) == 30
