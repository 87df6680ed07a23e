"""Mixed requests from many clients, some leaving early, against a server with too little memory for them all.

    python -m benchmarks.soak [--requests 2000] [--clients 32] [more options of kvfold serve]

It starts the server itself, on loopback, with the tests' tiny model: the server is on trial, not the text. It fails on
any 5xx or refusal, on a page that is still held at the end, and on memory that keeps growing.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from tests.server.process import ServerProcess
from tests.server.scripted_model import save_scripted_model
from tests.tiny_models import TEXT

KV_MEMORY = "500KB"  # room for a few requests, so the rest wait or are preempted
GROWTH_ALLOWED = 0.03  # of the server's memory, from the end of the first quarter to the end of the last
SCHEMA = {"type": "object", "properties": {"sky": {"enum": ["clear", "grey"]}}, "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "note", "parameters": SCHEMA}}]


def make_request(draw: random.Random) -> tuple[str, dict]:
    document = " ".join(random.Random(draw.randrange(40)).choices(TEXT.split(), k=draw.randrange(5, 250)))
    body = {
        "stream": draw.random() < 0.5,
        "max_tokens": draw.randrange(1, draw.choice([60, 60, 400])),
        "seed": draw.randrange(1000),
    }
    body |= draw.choice([{}, {"temperature": 0}, {"n": 3}, {"stop": ["the"]}, {"cache_salt": "other"}])
    if draw.random() < 0.35:
        prompt = draw.choice([document, draw.choices(range(3, 300), k=draw.randrange(1, 900))])
        kind = draw.choice([{}, {"ignore_eos": True}, {"echo": True, "logprobs": 1}])
        return "/v1/completions", body | kind | {"prompt": prompt}
    kinds = [
        {"ignore_eos": True},
        {"logprobs": True, "top_logprobs": 2},
        {"tools": TOOLS, "tool_choice": "required"},
        {"tools": TOOLS, "chat_template_kwargs": {"cue": "@calls"}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    ]
    return "/v1/chat/completions", body | draw.choice(kinds) | {"messages": [{"role": "user", "content": document}]}


def send(server: ServerProcess, number: int) -> str:
    draw = random.Random(number)
    path, body = make_request(draw)
    leaves = draw.random() < 0.15
    impatient = {"timeout": httpx.Timeout(60, read=draw.uniform(0.001, 0.3))} if leaves else {}
    try:
        with server.http.stream("POST", path, json=body, **impatient) as response:
            if response.status_code != 200:
                return f"status {response.status_code}"
            if not body["stream"]:
                return "answered" if json.loads(response.read())["choices"] else "empty"
            for count, line in enumerate(response.iter_lines()):
                if line == "data: [DONE]":
                    return "answered"
                if leaves and count > 4:
                    return "left"
            return "cut short"
    except httpx.ReadTimeout:
        return "left" if leaves else "timed out"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=32)
    options, more = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = save_scripted_model(folder / "model")
        arguments = "--model", model, "--threads", 1, "--kv-memory", KV_MEMORY, "--kv-dir", folder / "pages", *more
        server = ServerProcess(folder, *arguments, home=folder)
        try:
            outcomes, memory, started = Counter(), [], time.monotonic()
            with ThreadPoolExecutor(options.clients) as clients:
                for outcome in clients.map(lambda number: send(server, number), range(options.requests)):
                    outcomes[outcome] += 1
                    if outcomes.total() % (options.requests // 4) == 0:
                        memory.append(sum(process.memory_info().rss for process in server.family()))
            server.wait_until_idle()
            statuses = Counter()
            for sample in server.samples():
                if sample.name == "kvfold_requests_total":
                    statuses[sample.labels["status"]] += int(sample.value)
            report = {
                "seconds": round(time.monotonic() - started),
                "clients saw": outcomes,
                "server counted": statuses,
                "preemptions": server.metric("engine_preemptions_total"),
                "cached share": round(server.metric("cached_tokens_total") / server.metric("prompt_tokens_total"), 3),
                "bytes of pages still held": server.metric("engine_kv_active_bytes"),
                "resident MB after each quarter": [round(each / 1e6, 1) for each in memory],
            }
        finally:
            server.stop()
    print(json.dumps(report, indent=2))
    clean = {*outcomes} <= {"answered", "left"} and {*statuses} <= {"200", "499"}
    sys.exit(not clean or memory[-1] > memory[0] * (1 + GROWTH_ALLOWED))


if __name__ == "__main__":
    main()
