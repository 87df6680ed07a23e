"""Static KV caches for models that go through `torch.export`, in plain ATen operators."""

from kvfold.export.quantized import QuantizedCacheType, QuantizedKVCache
from kvfold.export.static import KVCache

__all__ = ["KVCache", "QuantizedCacheType", "QuantizedKVCache"]
