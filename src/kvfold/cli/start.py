"""Getting from the command to a loaded model sooner."""

import gc
import hashlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from platformdirs import user_cache_path

from kvfold.cli.options import LlmOptions
from kvfold.cli.terminal import note
from kvfold.errors import KvfoldError
from kvfold.zeros import ReadyZeros

if TYPE_CHECKING:
    from kvfold.engine import LLM
    from kvfold.models import Progress

LEAST_BYTES = 64 << 20  # for smaller weights, there is nothing to gain


@contextmanager
def head_start(options: LlmOptions) -> Iterator[Callable[["Progress | None"], "LLM"]]:
    """Import the engine, and give a function that loads the model.

    The import keeps only one core busy, so meanwhile another makes ready the memory that these weights took last time.
    """
    memo, ready = _memo(options), None
    with suppress(OSError, ValueError, KvfoldError):  # there is no size yet, or it is damaged
        ready = ReadyZeros(int(memo.read_text()))
    try:
        _import_engine()
        yield partial(_load, options, ready, memo)
    finally:
        if ready is not None:
            ready.close()


def _memo(options: LlmOptions) -> Path:
    model = os.path.abspath(options.model) if os.path.exists(options.model) else options.model
    key = hashlib.sha256(ascii((model, options.revision, options.weights, options.device)).encode()).hexdigest()
    return user_cache_path("kvfold") / "sizes" / key


def _import_engine() -> None:
    """What PyTorch makes as it loads is never garbage, so the collector need not search it: now, later or at exit."""
    if "kvfold.engine" in sys.modules or not gc.isenabled():
        return
    gc.disable()
    try:
        import_module("kvfold.engine")
        gc.freeze()
    finally:
        gc.enable()


def _load(options: LlmOptions, ready: ReadyZeros | None, memo: Path, progress: "Progress | None") -> "LLM":
    from kvfold.engine import LLM
    from kvfold.kernels import get_backend

    backend = get_backend(options.device, options.threads)
    with backend.using_memory(ready):
        llm = LLM(**options.arguments(), progress=progress)
    if ready is not None:
        ready.close()
    if advice := llm.engine.advice:
        note(f"[{advice}]")
    size = llm.engine.model.weight_bytes
    if backend.name == "cpu" and size >= LEAST_BYTES:
        with suppress(OSError):  # a read-only home costs time, and nothing else
            memo.parent.mkdir(parents=True, exist_ok=True)
            memo.write_text(str(size))
    return llm
