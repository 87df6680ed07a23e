"""The transformers drop-in. `runtime.py` chooses the path of each call, and is the place to start reading."""

from kvfold.hf.baichuan import register_models
from kvfold.hf.cache import PagedCache
from kvfold.hf.dropin import optimize
from kvfold.hf.storage import load_low_bit, save_low_bit

__all__ = ["PagedCache", "load_low_bit", "optimize", "register_models", "save_low_bit"]
