"""llama.cpp through its C interface, so that the Python binding's sampling costs it nothing."""

import ctypes
import logging
import struct
from io import BytesIO
from pathlib import Path
from time import perf_counter

import llama_cpp
import numpy as np

from benchmarks.race.engines import TILE, Prompts

BATCH = 2048  # llama.cpp's default

logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)


class LlamaCpp:
    def __init__(self, model: Path, *, cache: str, threads: int, repack: bool = True) -> None:
        llama_cpp.llama_backend_init()
        features = llama_cpp.llama_print_system_info().decode()
        widest = next((isa.lower() for isa in ("AVX512", "AVX2", "NEON") if f"{isa} = 1" in features), "portable")
        self.version = f"llama-cpp-python {llama_cpp.__version__} ({widest})"
        loading = llama_cpp.llama_model_default_params()
        loading.use_extra_bufts = repack
        self.model = llama_cpp.llama_model_load_from_file(bytes(Path(model)), loading)
        if not self.model:
            raise SystemExit(f"llama.cpp cannot load {model}")
        self.vocab = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))
        self.settings = llama_cpp.llama_context_default_params()
        self.settings.n_batch = BATCH
        self.settings.n_threads = self.settings.n_threads_batch = threads
        self.settings.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        self.settings.type_k = self.settings.type_v = getattr(llama_cpp, f"GGML_TYPE_{cache.upper()}")
        self.batch = llama_cpp.llama_batch_init(BATCH, 0, 1)
        self.context = None
        self.tokens: list[int] = []  # the newest token of each sequence, not yet in the cache
        self.position = 0

    def prefill(self, prompts: Prompts, room: int) -> float:
        self._reset(len(prompts), len(prompts[0]) + room)
        self.position = len(prompts[0])
        rows = [(token, at, sequence) for sequence, prompt in enumerate(prompts) for at, token in enumerate(prompt)]
        start = perf_counter()
        self.tokens = [token for first in range(0, len(rows), BATCH) for token in self._run(rows[first:][:BATCH])]
        return perf_counter() - start

    def tile(self, prompt: list[int], room: int) -> None:
        self.prefill([prompt[:TILE]], len(prompt) - TILE + room)
        size = llama_cpp.llama_state_seq_get_size(self.context, 0)
        saved = (ctypes.c_uint8 * size)()
        llama_cpp.llama_state_seq_get_data(self.context, saved, size, 0)
        state = _tile_state(bytes(saved), len(prompt) // TILE)
        buffer = (ctypes.c_uint8 * len(state)).from_buffer_copy(state)
        llama_cpp.llama_state_seq_set_data(self.context, buffer, len(state), 0)
        self.position = llama_cpp.llama_memory_seq_pos_max(llama_cpp.llama_get_memory(self.context), 0) + 1
        if self.position != len(prompt):
            raise SystemExit(f"llama.cpp restored {self.position} of {len(prompt)} tokens")

    def decode(self, steps: int) -> float:
        start = perf_counter()
        for _ in range(steps):
            self.position += 1
            self.tokens = self._run([(token, self.position - 1, index) for index, token in enumerate(self.tokens)])
        return perf_counter() - start

    def logits(self, row: int) -> np.ndarray:
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self.context, row), (self.vocab,))

    def _reset(self, sequences: int, length: int) -> None:
        # A context of the right size is kept, as a server would keep it, so that its memory is warm.
        shape = sequences, sequences * -(-length // 256) * 256
        if self.context and shape == (self.settings.n_seq_max, self.settings.n_ctx):
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)
            return
        if self.context:
            llama_cpp.llama_free(self.context)
        self.settings.n_seq_max, self.settings.n_ctx = shape
        self.context = llama_cpp.llama_init_from_model(self.model, self.settings)

    def _run(self, rows: list[tuple[int, int, int]]) -> list[int]:
        """Compute (token, position, sequence) rows, and give the next token of each sequence that ends among them."""
        batch = self.batch
        batch.n_tokens = len(rows)
        for row, (token, position, sequence) in enumerate(rows):
            batch.token[row], batch.pos[row], batch.n_seq_id[row], batch.seq_id[row][0] = token, position, 1, sequence
            batch.logits[row] = position == self.position - 1
        if status := llama_cpp.llama_decode(self.context, batch):
            raise SystemExit(f"llama_decode returned {status}")
        return [int(self.logits(row).argmax()) for row in range(len(rows)) if batch.logits[row]]


def _tile_state(saved: bytes, copies: int) -> bytes:
    """One sequence's state, as `llama_kv_cache::state_write` lays it out, with its cells repeated."""
    source = BytesIO(saved)
    parts = [source.read(12)]  # a magic number, the sequence and the count of streams
    (cells,) = struct.unpack("<I", source.read(4))
    source.read(12 * cells)  # each cell's position, count of sequences and sequence
    parts += [struct.pack("<I", cells * copies), *(struct.pack("<iIi", at, 1, 0) for at in range(cells * copies))]
    parts.append(source.read(16))  # whether values are transposed, the count of layers, and the two rotations
    while header := source.read(12):  # the keys of each layer, then the values
        _, row_bytes = struct.unpack("<iQ", header)
        parts += [header, source.read(row_bytes * cells) * copies]
    return b"".join(parts)
