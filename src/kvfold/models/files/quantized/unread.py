"""Checked reading of the tensors that make up quantized matrices."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from kvfold.errors import KvfoldError
from kvfold.models.compute.spec import ModelSpec
from kvfold.models.storage.stored import StoredMatrix


@dataclass(frozen=True)
class Unread:
    """The tensors of a checkpoint that no importer has taken yet."""

    tensors: dict[str, Tensor]
    spec: ModelSpec

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def stems(self, *suffixes: str) -> list[str]:
        """What comes before any of these in a name. With a suffix for each piece, a missing piece hides no matrix."""
        found = (name.removesuffix(suffix) for name in self.tensors for suffix in suffixes if name.endswith(suffix))
        return list(dict.fromkeys(found))

    def take(self, name: str, dtypes: Collection[torch.dtype], *shapes: tuple[int | None, ...]) -> Tensor:
        """Remove a tensor, which must have one of the `shapes` if any are given. None stands for any size."""
        tensor = self.tensors.pop(name, None)
        if tensor is None:
            raise KvfoldError(f"the checkpoint lacks {name}, which its quantization calls for")
        if tensor.dtype not in dtypes:
            raise KvfoldError(f"{name} is {tensor.dtype}, but should be {' or '.join(map(str, dtypes))}")
        if not tensor.numel():
            raise KvfoldError(f"{name} is empty")
        if shapes and not any(_fits(tensor, shape) for shape in shapes):
            wanted = " or ".join(str(list(shape)).replace("None", "any") for shape in shapes)
            raise KvfoldError(f"{name} has shape {list(tensor.shape)}, but its quantization calls for {wanted}")
        return tensor


Importer = Callable[[Unread], Iterator[tuple[str, StoredMatrix]]]  # takes each matrix's pieces, and names it
MATRIX, STACK = (None, None), (None, None, None)  # shapes for `Unread.take`


def _fits(tensor: Tensor, shape: tuple[int | None, ...]) -> bool:
    return tensor.dim() == len(shape) and all(
        size in (None, has) for size, has in zip(shape, tensor.shape, strict=True)
    )
