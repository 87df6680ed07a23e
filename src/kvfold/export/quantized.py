"""The int8 static cache."""

from enum import Enum
from typing import Self

import torch
from torch import Tensor

from kvfold.errors import KvfoldError
from kvfold.export.static import KVCache, StaticCache, check_size


class QuantizedCacheType(Enum):
    """Symmetric types have no zero point. Group-wise types scale runs of channels, and the others a whole head."""

    AffineSymmetric = 0
    AffineAsymmetric = 1
    AffineSymmetricGroupWise = 2
    AffineAsymmetricGroupWise = 3


_SYMMETRIC = (QuantizedCacheType.AffineSymmetric, QuantizedCacheType.AffineSymmetricGroupWise)
_GROUP_WISE = (QuantizedCacheType.AffineSymmetricGroupWise, QuantizedCacheType.AffineAsymmetricGroupWise)
_DEFAULT_GROUP = 32


class QuantizedKVCache(StaticCache):
    """A static cache in int8: number = (code - zero point) * scale, for each token, head and group of channels.

    A group's range always includes zero, so zero is exact. `group_size` is for the group-wise types, and is 32 by
    default; the last group of a head may be shorter. `update` returns every token dequantized, the new ones included,
    so a token reads the same at every step.
    """

    float_type: Tensor

    def __init__(
        self,
        max_batch_size: int,
        max_seq_length: int,
        n_heads: int,
        head_dim: int,
        transpose_cache: bool,
        enable_dynamic_shape: bool,
        dtype: torch.dtype = torch.float32,
        *,
        cache_type: QuantizedCacheType = QuantizedCacheType.AffineAsymmetric,
        group_size: int | None = None,
    ) -> None:
        super().__init__(
            max_batch_size, max_seq_length, n_heads, head_dim, transpose_cache, enable_dynamic_shape, dtype
        )
        if not isinstance(cache_type, QuantizedCacheType):
            raise KvfoldError(f"cache_type must be a QuantizedCacheType, not {cache_type!r}")
        if group_size is None:
            group_size = _DEFAULT_GROUP if cache_type in _GROUP_WISE else head_dim
        elif cache_type not in _GROUP_WISE:
            raise KvfoldError(f"group_size is for the group-wise types, not {cache_type.name}")
        check_size("group_size", group_size)
        self.cache_type, self.group_size = cache_type, min(group_size, head_dim)
        self._symmetric, self._groups = cache_type in _SYMMETRIC, -(-head_dim // self.group_size)
        # A buffer, so that `model.half()` changes the dtype that `update` returns, as it does for a float cache.
        self.register_buffer("float_type", torch.zeros((), dtype=dtype), persistent=False)
        for name in ("k_cache", "v_cache"):
            self.register_buffer(name, self._zeros(head_dim, torch.int8))
            self.register_buffer(f"{name}_scales", self._zeros(self._groups, torch.float32))
            if not self._symmetric:
                self.register_buffer(f"{name}_zero_points", self._zeros(self._groups, torch.int8))

    @classmethod
    def from_float(cls, kv_cache: KVCache, cache_type: QuantizedCacheType, *, group_size: int | None = None) -> Self:
        """A cache with `kv_cache`'s shape, layout, dtype and device, which holds the tokens that it holds."""
        if not isinstance(kv_cache, KVCache):
            raise KvfoldError(f"kv_cache must be a kvfold.export.KVCache, not {type(kv_cache).__name__}")
        k, v = kv_cache.k_cache, kv_cache.v_cache
        shape = kv_cache.max_batch_size, kv_cache.max_seq_length, kv_cache.n_heads, kv_cache.head_dim
        layout = kv_cache.transpose_cache, kv_cache.enable_dynamic_shape
        with k.device:
            cache = cls(*shape, *layout, k.dtype, cache_type=cache_type, group_size=group_size)
            cache._store(torch.arange(kv_cache.max_seq_length), k, v)
        return cache

    def _store(self, positions: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return self._store_one("k_cache", positions, k), self._store_one("v_cache", positions, v)

    def _store_one(self, name: str, positions: Tensor, new: Tensor) -> Tensor:
        groups, stored_scales = self._grouped(new.float()), getattr(self, f"{name}_scales")
        low, high = groups.amin(dim=-1).clamp(max=0), groups.amax(dim=-1).clamp(min=0)
        scales = torch.maximum(high, -low) / 127 if self._symmetric else high / 255 - low / 255
        # Codes are rounded against the scales as they are stored, which `model.half()` makes coarser.
        scales = scales.to(stored_scales.dtype).float()
        divisors = torch.where(scales > 0, scales, 1.0)
        codes = (groups / divisors[..., None]).round()
        if not self._symmetric:
            zero_points = (-128 - (low / divisors).round()).clamp(-128, 127)
            codes = codes + zero_points[..., None]
        levels = self._grouped(self._write(getattr(self, name), positions, self._flat(codes.clamp(-128, 127))).float())
        if not self._symmetric:
            levels = levels - self._write(getattr(self, f"{name}_zero_points"), positions, zero_points)[..., None]
        numbers = self._flat(levels * self._write(stored_scales, positions, scales)[..., None])
        # Rounding can take a number half a step past the largest that the dtype has.
        limits = torch.finfo(self.float_type.dtype)
        return torch.clamp(numbers.to(self.float_type.dtype), limits.min, limits.max)

    def _grouped(self, x: Tensor) -> Tensor:
        """[..., head_dim] -> [..., groups, group_size]. The zeros that pad the last group do not widen its range."""
        padding = self._groups * self.group_size - self.head_dim
        return torch.unflatten(torch.nn.functional.pad(x, (0, padding)) if padding else x, -1, (self._groups, -1))

    def _flat(self, x: Tensor) -> Tensor:
        return x.flatten(-2)[..., : self.head_dim]
