"""An engine's settings, checked before any weight is loaded."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from kvfold.cache.sizes import available_memory, parse_size
from kvfold.engine.options import whole_number
from kvfold.errors import KvfoldError, Option
from kvfold.formats.catalog import KvFormat, kv_format
from kvfold.models import Model
from kvfold.models.compute.entries import MatrixEntry

DEFAULT_KV_DIR_SIZE = 8 * 10**9
MAX_STEP_TOKENS = 65536
SPECULATION = ("auto", "ngram", "self", "draft")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`LLM`'s options of the same names. None stands for a default that depends on the model or the device."""

    label: str  # the model's name, for `kvfold cache` to show
    kv: KvFormat
    max_context: int | None
    kv_memory: int | None
    kv_dir: Path | None
    kv_dir_size: int
    prefix_cache: bool
    speculate: str | None
    step_tokens: int | None

    @classmethod
    def check(
        cls,
        *,
        label: str,
        kv: Any,
        max_context: Any = None,
        kv_memory: Any = None,
        kv_dir: Any = None,
        kv_dir_size: Any = None,
        prefix_cache: Any = True,
        speculate: Any = None,
        draft_model: Any = None,
        step_tokens: Any = None,
    ) -> Self:
        if speculate is not None and speculate not in SPECULATION:
            raise KvfoldError("unknown ", Option("speculate"), f" {speculate!r}: choose from {', '.join(SPECULATION)}")
        if (speculate == "draft") != (draft_model is not None):
            raise KvfoldError(
                Option("speculate", "draft"), " and ", Option("draft_model"), " go together: give both or neither"
            )
        if not isinstance(prefix_cache, bool):
            raise KvfoldError(Option("prefix_cache"), f" must be a bool, not {prefix_cache!r}")
        if kv_dir is None:
            if kv_dir_size is not None:
                raise KvfoldError(Option("kv_dir_size"), " is given without ", Option("kv_dir"))
        elif not isinstance(kv_dir, str | os.PathLike) or not str(kv_dir) or "\0" in str(kv_dir):
            raise KvfoldError(Option("kv_dir"), f" must be the path of a folder, not {kv_dir!r}")
        elif not prefix_cache:
            raise KvfoldError(Option("kv_dir"), " keeps prefixes, so it needs prefix_cache=True")
        return cls(
            label=label,
            kv=kv_format(kv),
            max_context=None if max_context is None else whole_number("max_context", max_context, 1),
            kv_memory=None if kv_memory is None else parse_size(kv_memory, "kv_memory"),
            kv_dir=None if kv_dir is None else Path(os.path.abspath(os.path.expanduser(kv_dir))),
            kv_dir_size=DEFAULT_KV_DIR_SIZE if kv_dir_size is None else parse_size(kv_dir_size, "kv_dir_size"),
            prefix_cache=prefix_cache,
            speculate=speculate,
            step_tokens=None if step_tokens is None else whole_number("step_tokens", step_tokens, 1, MAX_STEP_TOKENS),
        )


def default_step_tokens(model: Model) -> int:
    """Enough to give each thread, and each expert, a run of tokens. More would only keep replies waiting."""
    if model.backend.device.type != "cpu":
        return 2048
    has_experts = any(isinstance(entry, MatrixEntry) and entry.experts for entry in model.spec.outline.entries)
    return min(2048, max(512 if has_experts else 256, 64 * model.backend.threads))


def default_kv_memory(device: torch.device) -> int:
    """Half of the memory that is free once the weights are loaded. On a GPU it is taken at once."""
    if device.type == "cpu":
        return available_memory() // 2
    torch.cuda.empty_cache()  # loading leaves blocks with PyTorch's allocator, which would count as used
    return torch.cuda.mem_get_info(device)[0] // 2
