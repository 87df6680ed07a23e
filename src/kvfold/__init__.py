"""Language models at long context, with attention computed straight from a low-bit paged KV cache."""

from importlib import import_module
from typing import TYPE_CHECKING

from kvfold.errors import KvfoldError

if TYPE_CHECKING:
    from kvfold.engine import LLM, Chunk, Completion, Encoder
    from kvfold.hf import PagedCache, load_low_bit, optimize, register_models, save_low_bit

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "Chunk",
    "Completion",
    "Encoder",
    "KvfoldError",
    "PagedCache",
    "load_low_bit",
    "optimize",
    "register_models",
    "save_low_bit",
]


def __getattr__(name: str) -> object:
    # PyTorch takes seconds to import, and `kvfold --help` must not wait for it.
    if name in ("ops", "export"):
        return import_module(f"kvfold.{name}")
    if name in __all__:
        is_engines = name in ("LLM", "Chunk", "Completion", "Encoder")
        return getattr(import_module("kvfold.engine" if is_engines else "kvfold.hf"), name)
    raise AttributeError(f"module 'kvfold' has no attribute {name!r}")
