"""What each cache format costs and saves at the end of a long text, on a real model.

python -m benchmarks.depth TEXT_FILE [--model NAME] [--depth 32768] [--peers FOLDER [--llama-bench PATH]]

Five pass keys are hidden in the text, which each format reads from its start. KL is from the f16 cache, over the last
512 positions. Five new engines then pick the pages up, each once the system has dropped their files from memory.
Last, the formats and the race's peers take turns at decoding. It runs on Linux.

llama-bench fills its cache again for each turn, which takes hours at this depth. Its decode does the same work whatever
the cache holds, so you can build it to skip the graph of any batch of over eight tokens, once the batch has its cells.
"""

import argparse
import os
import random
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter

from torch import Tensor

import kvfold
from benchmarks.loading import megabytes
from benchmarks.race.course import BENCHES, THINKER, llama
from benchmarks.race.worker import Worker
from kvfold.conversation.text import read_text
from kvfold.kernels.memory import release_freed
from kvfold.models import Tokenizer, load_tokenizer

CACHES, SCORED, STEPS, ROUNDS = ("f16", "int8", "k8v4", "int4", "k4v2"), 512, 32, 5
DOORS = {"red": 0, "green": 0.25, "blue": 0.5, "white": 0.75, "black": 1}  # the share of the text before each one's key
GREEDY = {"temperature": 0, "repetition_penalty": 1.0}


def haystack(tokenizer: Tokenizer, text: str, depth: int, keys: dict[str, int]) -> list[int]:
    """The last key comes just before the scored positions."""
    ids = tokenizer.encode(text[: 8 * depth])[:depth]
    if len(ids) < depth:
        raise SystemExit(f"the text has only {len(ids):,} tokens")
    for door, share in DOORS.items():
        sentence = f"\n\nThe pass key of the {door} door is {keys[door]}. Remember it.\n\n"
        hidden = tokenizer.encode(sentence, add_special_tokens=False)
        start = 1 + int(share * (depth - SCORED - len(hidden) - 1))
        ids[start : start + len(hidden)] = hidden
    return ids


def answer(llm: kvfold.LLM, ids: list[int], door: str) -> str:
    question = f"\n\nWhat is the pass key of the {door} door? The pass key of the {door} door is"
    prompt = ids + llm.tokenizer.encode(question, add_special_tokens=False)
    return llm.generate(prompt, max_tokens=8, **GREEDY).text


def read(llm: kvfold.LLM, ids: list[int], keys: dict[str, int], exact: Tensor | None) -> Tensor:
    """Print what reading the text took and gave, and return its last log-probabilities."""
    llm.logits(ids[1:513], last=64)  # so that the buffers of a step are not counted as cache
    release_freed()
    before, counted, start = megabytes("RssAnon"), llm.stats().kv_bytes, perf_counter()
    logits = llm.logits(ids, last=SCORED)
    rate, counted = len(ids) / (perf_counter() - start), (llm.stats().kv_bytes - counted) / 1e6
    release_freed()
    held = megabytes("RssAnon") - before - logits.nbytes / 1e6
    logprobs = logits.log_softmax(-1)
    exact = logprobs if exact is None else exact
    kl = float((exact.exp() * (exact - logprobs)).sum(-1).double().mean())
    wrong = {door: text for door, key in keys.items() if str(key) not in (text := answer(llm, ids, door))}
    print(f"{llm.kv}: KL {kl:.5f}; found {len(keys) - len(wrong)} of {len(keys)} keys")
    for door, text in wrong.items():
        print(f"  the {door} door's is {keys[door]}, not {text!r}")
    print(f"  prefill at {rate:.1f} tokens a second; pages of {counted:,.0f} MB, and the process grew by {held:,.0f}")
    return logprobs


def pick_up(engine: Callable[[], kvfold.LLM], ids: list[int], folder: Path) -> None:
    """Print the time to the first token, in engines that have the context only on disk."""
    seconds = []
    for _ in range(ROUNDS):
        with engine() as llm:
            os.sync()
            for path in folder.rglob("*.page"):
                with path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            start = perf_counter()
            cached = llm.generate([*ids, ids[1]], max_tokens=1).cached_tokens
            seconds.append(perf_counter() - start)
    print(
        f"  {cached:,} tokens came from disk in {median(seconds):.2f} s, from {min(seconds):.2f} to {max(seconds):.2f}"
    )


def decode(llm: kvfold.LLM, ids: list[int]) -> float:
    return llm.generate([*ids, ids[1]], max_tokens=STEPS + 1, ignore_eos=True, **GREEDY).timings.decode


def peers(args: argparse.Namespace, ids: list[int], threads: int, stack: ExitStack) -> dict[str, Callable[[], float]]:
    runners = [llama("f16")]
    for each in BENCHES if args.llama_bench else ():
        options = each.options | {"program": args.llama_bench}
        runners.append(replace(each, name=each.name.format("ik_llama.cpp"), options=options))
    workers = [Worker(replace(each, file="Q4_K_M.gguf"), args.peers.resolve(), THINKER, threads) for each in runners]
    for worker in map(stack.enter_context, workers):
        worker.call("tile", prompt=ids, room=ROUNDS * STEPS)
    return {worker.runner.name: partial(worker.call, "decode", steps=STEPS) for worker in workers}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=f"HuggingFaceTB/{THINKER}")
    parser.add_argument("--depth", type=int, default=32768)
    parser.add_argument("--peers", type=Path, help="where the race's setup put them")
    parser.add_argument("--llama-bench", help="ik_llama.cpp's")
    parser.add_argument("--kv-dir", type=Path, help="an empty folder on a disk; a temporary one by default")
    args = parser.parse_args()
    keys = dict(zip(DOORS, random.Random(0).sample(range(10_000, 100_000), len(DOORS)), strict=True))
    ids = haystack(load_tokenizer(args.model), read_text(args.text), args.depth, keys)
    with ExitStack() as stack:
        folder, exact, racers = args.kv_dir or Path(stack.enter_context(tempfile.TemporaryDirectory())), None, {}
        for kv in CACHES:
            engine = partial(kvfold.LLM, args.model, kv=kv, kv_dir=folder / kv, speculate=None)
            with engine() as llm:
                logprobs, threads = read(llm, ids, keys, exact), llm.engine.model.backend.threads
            pick_up(engine, ids, folder / kv)
            if exact is None:
                exact = logprobs
            else:
                racers[f"kvfold, {kv} cache"] = partial(decode, stack.enter_context(engine()), ids)
        racers |= peers(args, ids, threads, stack) if args.peers else {}
        rounds = [{name: STEPS / run() for name, run in racers.items()} for _ in range(ROUNDS)]
    for name in racers:
        rates = [each[name] for each in rounds]
        print(f"{name}: {median(rates):.2f} tokens a second, from {min(rates):.2f} to {max(rates):.2f}")


if __name__ == "__main__":
    main()
