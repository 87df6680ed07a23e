"""What ALiBi attention needs beyond its pages, at Baichuan 13B's shape: 40 heads of size 128. Linux only.

Each depth gets a new process, so that scratch memory left by one cannot hide the next one's.
"""

import re
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

from kvfold import ops

HEADS, DIM, CHUNK = 40, 128, 256


def memory(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(depth):
    """The pages' bytes, then how far the peak resident size rises in a decode step, and in a chunk of prefill too."""
    pages = depth // ops.PAGE_SIZE
    pool, (keys, values) = ops.PagePool(pages, HEADS, DIM, kv="int8"), torch.randn(2, ops.PAGE_SIZE, HEADS, DIM)
    for page in range(pages):
        pool.append(keys, values, torch.arange(ops.PAGE_SIZE) + page * ops.PAGE_SIZE)
        pool.seal([page])
    table, slopes = ops.PaddedTable(torch.arange(pages)[None], [depth]), ops.alibi_slopes(HEADS)
    queries, sizes = torch.randn(CHUNK, HEADS, DIM), [pool.nbytes]
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = memory("VmRSS")
    for tokens in (1, CHUNK):
        assert ops.attention(queries[:tokens], pool, table, alibi_slopes=slopes).isfinite().all()
        sizes.append(memory("VmHWM") - before)
    return sizes


def main():
    print(f"MB; the prefill figure includes its output, {CHUNK * HEADS * DIM * 4 / 1e6:.1f} MB")
    print(f"{'depth':>8}{'pages':>10}{'decode':>10}{f'prefill of {CHUNK}':>16}{'its dense bias':>16}")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as processes:
        for depth in (1024, 4096, 16384):
            pages, decode, prefill = (size / 1e6 for size in processes.submit(measure, depth).result())
            print(f"{depth:8,}{pages:10.1f}{decode:10.1f}{prefill:16.1f}{HEADS * CHUNK * depth * 4 / 1e6:16.0f}")


if __name__ == "__main__":
    main()
