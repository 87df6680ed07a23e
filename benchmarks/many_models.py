"""Clients of three models, some leaving early, against a server whose budget holds two. Then 50 loads and unloads.

    python -m benchmarks.many_models MODEL MODEL MODEL --memory SIZE [--requests 240] [--clients 8]

It fails on any refusal or 5xx, on an answer that is not the one a cold engine gives, on memory over the budget, and if
the process ends more than 100 MB above its start.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path

import httpx

from kvfold import LLM
from tests.server.process import ServerProcess
from tests.tiny_models import TEXT

PROMPTS, TOKENS, CYCLES, GROWTH_ALLOWED = 6, 24, 50, 100e6


def chat(number: int) -> list[dict]:
    return [{"role": "user", "content": f"{TEXT} " * (1 + number) + f"Question {number}: what did she write about?"}]


def cold_answers(models: dict[str, str]) -> dict[tuple[str, int], str]:
    answers = {}
    for name, model in models.items():
        with LLM(model, prefix_cache=False, speculate=None) as llm:
            for number in range(PROMPTS):
                answers[name, number] = llm.chat(chat(number), max_tokens=TOKENS, temperature=0).content
    return answers


def send(server: ServerProcess, answers: dict[tuple[str, int], str], seed: int) -> tuple[str, float]:
    """What came of it, and the seconds that it took."""
    draw, started = random.Random(seed), time.monotonic()
    name, number = draw.choice(list(answers))
    body = {"model": name, "messages": chat(number), "options": {"temperature": 0, "num_predict": TOKENS}}
    impatient = {"timeout": httpx.Timeout(60, read=draw.uniform(0.001, 1))} if draw.random() < 0.15 else {}
    try:
        response = server.http.post("/api/chat", json=body, **impatient)
    except httpx.ReadTimeout:
        return "left" if impatient else "timed out", 0
    if response.status_code != 200:
        return f"status {response.status_code}", 0
    text = "".join(json.loads(line).get("message", {}).get("content", "") for line in response.iter_lines())
    return "the cold answer" if text == answers[name, number] else "another answer", time.monotonic() - started


def resident(server: ServerProcess, field: str = "VmRSS") -> int:
    """On Linux, `VmHWM` is the most that it has ever been."""
    lines = Path(f"/proc/{server.process.pid}/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs=3)
    parser.add_argument("--memory", required=True)
    parser.add_argument("--requests", type=int, default=240)
    parser.add_argument("--clients", type=int, default=8)
    args = parser.parse_args()
    models = dict(zip("abc", args.models, strict=True))
    answers, named = cold_answers(models), [f"--model={name}={model}" for name, model in models.items()]
    with tempfile.TemporaryDirectory() as folder:
        server = ServerProcess(Path(folder), *named, "--memory", args.memory, "--kv-dir", Path(folder, "pages"))
        try:
            start, budget = resident(server), server.metric("models_memory_bytes")
            with ThreadPoolExecutor(args.clients) as clients:
                results = list(clients.map(lambda seed: send(server, answers, seed), range(args.requests)))
            loads, together = server.metric("models_loads_total"), server.http.get("/health").json()["models"]["loaded"]
            for name in islice(cycle(models), CYCLES):
                for body in ({"prompt": "Hello", "options": {"num_predict": 2}}, {"keep_alive": 0}):
                    server.http.post("/api/generate", json={"model": name, **body}).raise_for_status()
            peak, end = resident(server, "VmHWM"), resident(server)
        finally:
            server.stop()
    outcomes, seconds = Counter(outcome for outcome, _ in results), sorted(took for _, took in results if took)
    report = {
        "clients saw": outcomes,
        "median and longest seconds": [round(seconds[len(seconds) // 2], 1), round(seconds[-1], 1)],
        "loads, and models loaded at the end": [loads, together],
        "MB of budget": round(budget / 1e6),
        "resident MB at the start, at the most, and at the end": [round(each / 1e6) for each in (start, peak, end)],
    }
    print(json.dumps(report, indent=2))
    sys.exit({*outcomes} - {"left"} != {"the cold answer"} or peak - start > budget or end - start > GROWTH_ALLOWED)


if __name__ == "__main__":
    main()
