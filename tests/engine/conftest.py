from types import SimpleNamespace

import pytest

from kvfold import LLM
from kvfold.engine import loop
from kvfold.engine.drafting import speculator
from kvfold.models import Decoder
from tests.tiny_models import save_tiny_model

MODELS = {
    "llama": {},
    "small": {"seed": 1, "num_hidden_layers": 1},
    "windowed": {"family": "mistral"},
    "window of 8": {"family": "mistral", "sliding_window": 8},
    "mixed": {"family": "qwen2", "use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1},
    "latent": {"family": "deepseek_v3"},
    "two shapes": {"family": "gemma4_text"},
    "delta rule": {"family": "qwen3_5_text"},
    "convolution": {"family": "lfm2"},
    "ids only": {"tokenizer": False},
    "wide head": {"vocab_size": 400},
}


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """The folder of one of `MODELS`."""
    made = {}

    def get(name="llama"):
        if name not in made:
            made[name] = save_tiny_model(tmp_path_factory.mktemp("model"), **MODELS[name])
        return made[name]

    return get


@pytest.fixture
def make(folder):
    """Makes LLMs, and checks after the test that none has leaked a page or a request."""
    made = []

    def build(name="llama", **options):
        llm = LLM(folder(name) if name in MODELS else name, **{"threads": 1, **options})
        made.append((llm, llm.engine))
        return llm

    yield build
    for llm, engine in made:
        stats = engine.stats()
        engine.scheduler.check()
        llm.close()
        assert (stats.running, stats.waiting, stats.kv_active_bytes) == (0, 0, 0)


@pytest.fixture
def llm(make):
    return make()


@pytest.fixture
def clock(monkeypatch):
    """Time that passes only in the model: a unit for each pass, and `per_row` more for each of its rows."""
    clock, forward = SimpleNamespace(now=0.0, per_row=0.05, first=None, draft_share=0.05), Decoder.forward

    def timed(decoder, tokens, *rest):
        clock.first = clock.first or decoder  # the real model reads the prompt before anything drafts
        clock.now += (1 if decoder is clock.first else clock.draft_share) * (1 + clock.per_row * len(tokens))
        forward(decoder, tokens, *rest)

    monkeypatch.setattr(Decoder, "forward", timed)
    for module in (loop, speculator):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock
