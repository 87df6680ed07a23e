"""Engines for measuring: several can share one model's weights, each with a cache sized for the job."""

from contextlib import closing

from kvfold.cache.sizes import available_memory
from kvfold.engine.core import Engine
from kvfold.engine.settings import Settings
from kvfold.errors import KvfoldError
from kvfold.measure.costs import cache_bytes, token_bytes
from kvfold.models import Model, Tokenizer

_CHUNK = 2048  # the most tokens of a prompt that are held in f16 at once


def open_engine(model: Model, tokenizer: Tokenizer | None, kv: str, *, tokens: int, batch: int = 1) -> closing[Engine]:
    """An engine that holds `batch` sequences of `tokens` without preempting any."""
    spec = model.spec
    needed = batch * cache_bytes(spec, kv, tokens)
    if model.backend.device.type == "cpu" and needed > (free := available_memory()):
        raise KvfoldError(f"{batch} x {tokens:,} tokens take {needed:,} bytes in {kv}, and {free:,} are free")
    # Twice the need, as a decode that starts from a cached prefix reopens pages beside the cached ones.
    memory = int(2 * needed + _CHUNK * token_bytes(spec, "f16"))
    settings = Settings.check(
        label="",
        kv=kv,
        max_context=None,
        kv_memory=memory,
        kv_dir=None,
        kv_dir_size=None,
        prefix_cache=True,
        speculate=None,
        draft_model=None,
        step_tokens=None,
    )
    return closing(Engine(model, tokenizer, settings))
