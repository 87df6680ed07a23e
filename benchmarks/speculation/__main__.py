"""Tokens a second in a chat's reply, from kvfold with drafts and without, and from any other servers.

python -m benchmarks.speculation MODEL [--tasks prose code] [--peer 'NAME=llama-server -m FILE --port {port}'] ...

Each round has a new prompt, which the servers answer in turns, with thinking off. A rate runs from a reply's first
token to its last, and every server has answered once before it is timed.
"""

import argparse
import json
import shlex
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from statistics import median
from time import perf_counter, sleep

import httpx

from benchmarks.speculation.prompts import HELD_OUT, TUNING

OURS, PLAIN = "kvfold", "kvfold, no drafts"
SAMPLING = {"temperature": 0.6, "top_p": 0.95}  # SmolLM3's own
# Each task's kind of prompt, how many replies run at once, and what it changes in a request.
TASKS = {
    **{kind: (kind, 1, {}) for kind in HELD_OUT},
    "thinking": ("prose", 1, {"chat_template_kwargs": {"enable_thinking": True}}),
    "random": ("prose", 1, {"temperature": 2, "top_p": 1, "top_k": 0, "ignore_eos": True}),
    "4-at-once": ("prose", 4, {"max_tokens": 64}),
    "16-at-once": ("prose", 16, {"max_tokens": 48}),
}


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int
    first: float
    last: float
    usage: dict


@contextmanager
def serving(command: str) -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = shlex.split(command.replace("{port}", str(port)))
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(words, stdout=log, stderr=log) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client,
    ):
        try:
            while not _healthy(client):
                if server.poll() is not None:
                    log.seek(0)
                    raise SystemExit(f"{command} stopped:\n{log.read()[-2000:]}")
                sleep(0.2)
            yield client
        finally:
            server.kill()


def _healthy(client: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False


def ask(client: httpx.Client, prompt: str, changes: dict) -> Reply:
    body = {"model": "any", "messages": [{"role": "user", "content": prompt}], **SAMPLING}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    body |= {"chat_template_kwargs": {"enable_thinking": False}, **changes}
    text, times, usage = "", [], {}
    with client.stream("POST", "/v1/chat/completions", json=body) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line[6:])
                usage = chunk.get("usage") or usage
                for delta in (choice["delta"] for choice in chunk["choices"]):
                    if piece := delta.get("content") or delta.get("reasoning_content"):
                        text += piece
                        times.append(perf_counter())
    return Reply(text, usage["completion_tokens"], times[0], times[-1], usage)


def run(client: httpx.Client, prompt: str, at_once: int, changes: dict, seed: int) -> tuple[float, list[str]]:
    """The tokens a second of all the replies together, and their texts."""
    with ThreadPoolExecutor(at_once) as threads:
        replies = list(threads.map(lambda n: ask(client, prompt, changes | {"seed": 100 * seed + n}), range(at_once)))
    seconds = max(reply.last for reply in replies) - min(reply.first for reply in replies)
    return sum(reply.tokens - 1 for reply in replies) / seconds, [reply.text for reply in replies]


def race(clients: dict[str, httpx.Client], task: str, args: argparse.Namespace) -> None:
    kind, at_once, changes = TASKS[task]
    prompts, changes = (TUNING if args.tuning else HELD_OUT)[kind], {"max_tokens": args.tokens} | changes
    rates: dict[str, list[float]] = {name: [] for name in clients}
    for number in range(args.rounds):
        texts = {}
        for name in list(clients)[:: -1 if number % 2 else 1]:
            sleep(0.1)  # for the last server's threads to stop spinning
            rate, texts[name] = run(clients[name], prompts[number % len(prompts)], at_once, changes, number)
            rates[name].append(rate)
        if texts.get(PLAIN, texts[OURS]) != texts[OURS]:
            raise SystemExit("drafts changed a reply")
    for name, own in rates.items():
        ratios = [ours / theirs for ours, theirs in zip(rates[OURS], own, strict=True)]
        versus = "" if name == OURS else f"; kvfold {median(ratios):.2f}x, from {min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{task}, {name}: {median(own):.1f} tokens a second{versus}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=COMMAND", help="it gets {port}")
    parser.add_argument("--plain", action=argparse.BooleanOptionalAction, default=True, help="also without drafts")
    parser.add_argument("--tuning", action="store_true", help="use the prompts that are for tuning")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=160)
    args = parser.parse_args()
    serve = f"{shlex.join([sys.executable, '-m', 'kvfold', 'serve', '-m', args.model])} --no-kv-dir --port {{port}}"
    commands = {OURS: serve} | ({PLAIN: f"{serve} --speculate off"} if args.plain else {})
    commands |= dict(peer.split("=", 1) for peer in args.peer)
    with ExitStack() as stack:
        clients = {name: stack.enter_context(serving(command)) for name, command in commands.items()}
        for client in clients.values():
            ask(client, "Say what a river is.", {"max_tokens": 16})
        for task in args.tasks:
            race(clients, task, args)


if __name__ == "__main__":
    main()
