"""The float cache, and what every static cache does alike: shapes, checks and where a token goes."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from kvfold.errors import KvfoldError

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_size(name: str, size: int) -> None:
    if type(size) is not int or size < 1:
        raise KvfoldError(f"{name} must be a whole number above 0, not {size!r}")


class StaticCache(nn.Module, ABC):
    """Fixed buffers, [batch, heads, seq, ...] if `transpose_cache` and otherwise [batch, seq, heads, ...]."""

    def __init__(
        self,
        max_batch_size: int,
        max_seq_length: int,
        n_heads: int,
        head_dim: int,
        transpose_cache: bool,
        enable_dynamic_shape: bool,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        sizes = {"max_batch_size": max_batch_size, "max_seq_length": max_seq_length, "n_heads": n_heads}
        for name, size in (*sizes.items(), ("head_dim", head_dim)):
            check_size(name, size)
        if dtype not in _FLOATS:
            raise KvfoldError(f"dtype must be float32, bfloat16, float16 or float64, not {dtype!r}")
        self.max_batch_size, self.max_seq_length = max_batch_size, max_seq_length
        self.n_heads, self.head_dim = n_heads, head_dim
        self.transpose_cache, self.enable_dynamic_shape = bool(transpose_cache), bool(enable_dynamic_shape)
        self._seq_axis = 2 if transpose_cache else 1

    def update(self, input_pos: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Write `k` and `v`, laid out as the cache is, and return full-length K and V in the cache's float dtype.

        `input_pos` [tokens] gives each token's position. With `enable_dynamic_shape` it may instead be [1], the first
        of consecutive positions. A batch smaller than `max_batch_size` uses, and gets back, the first rows.
        """
        self._check(input_pos, k, v)
        positions, tokens = input_pos.long(), k.shape[self._seq_axis]
        if self.enable_dynamic_shape and input_pos.shape[0] == 1:
            positions = positions + torch.arange(tokens, device=positions.device)
        inside = ((positions >= 0) & (positions < self.max_seq_length)).all()
        problem = f"input_pos puts a token outside the cache's {self.max_seq_length} positions"
        if torch.compiler.is_compiling():
            torch._assert_async(inside, problem)
        elif not inside:
            raise KvfoldError(f"{problem}: at {positions.min()} to {positions.max()}")
        return self._store(positions, k.detach(), v.detach())

    def forward(self, input_pos: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """`update`, so that a cache can be exported by itself."""
        return self.update(input_pos, k, v)

    @abstractmethod
    def _store(self, positions: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]: ...

    def _zeros(self, width: int, dtype: torch.dtype) -> Tensor:
        middle = (self.n_heads, self.max_seq_length) if self.transpose_cache else (self.max_seq_length, self.n_heads)
        return torch.zeros(self.max_batch_size, *middle, width, dtype=dtype)

    def _write(self, buffer: Tensor, positions: Tensor, new: Tensor) -> Tensor:
        """Put `new` at `positions`, and return the rows of `buffer` that its batch uses."""
        rows = buffer if new.shape[0] == self.max_batch_size else buffer[: new.shape[0]]
        return rows.index_copy_(self._seq_axis, positions, new.to(buffer.dtype))

    def _check(self, input_pos: Tensor, k: Tensor, v: Tensor) -> None:
        device = self.get_buffer("k_cache").device
        for name, x in (("input_pos", input_pos), ("k", k), ("v", v)):
            if not isinstance(x, Tensor) or x.device != device:
                raise KvfoldError(f"{name} must be a tensor on {device}")
        for name, x in (("k", k), ("v", v)):
            if x.dtype not in _FLOATS:
                raise KvfoldError(f"{name} must hold floats, not {x.dtype}")
        heads_and_dim = (k.shape[3 - self._seq_axis], k.shape[3]) if k.dim() == 4 else None
        if heads_and_dim != (self.n_heads, self.head_dim) or k.shape[0] > self.max_batch_size:
            middle = f"{self.n_heads}, tokens" if self.transpose_cache else f"tokens, {self.n_heads}"
            wanted = f"[at most {self.max_batch_size}, {middle}, {self.head_dim}]"
            raise KvfoldError(f"k must have shape {wanted}, not {list(k.shape)}")
        if v.shape != k.shape:
            raise KvfoldError(f"v must have k's shape {list(k.shape)}, not {list(v.shape)}")
        if input_pos.dtype not in (torch.int64, torch.int32) or input_pos.dim() != 1:
            raise KvfoldError(f"input_pos must be an int64 or int32 vector, not {input_pos.dtype} {input_pos.shape}")
        count, tokens = input_pos.shape[0], k.shape[self._seq_axis]
        if not (self.enable_dynamic_shape and count == 1) and count != tokens:
            raise KvfoldError(f"input_pos has {count} positions, but k has {tokens} tokens")


class KVCache(StaticCache):
    """A static cache in a float dtype. `update` returns its buffers themselves."""

    k_cache: Tensor
    v_cache: Tensor

    def __init__(
        self,
        max_batch_size: int,
        max_seq_length: int,
        n_heads: int,
        head_dim: int,
        transpose_cache: bool,
        enable_dynamic_shape: bool,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(
            max_batch_size, max_seq_length, n_heads, head_dim, transpose_cache, enable_dynamic_shape, dtype
        )
        self.register_buffer("k_cache", self._zeros(head_dim, dtype))
        self.register_buffer("v_cache", self._zeros(head_dim, dtype))

    def _store(self, positions: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return self._write(self.k_cache, positions, k), self._write(self.v_cache, positions, v)
