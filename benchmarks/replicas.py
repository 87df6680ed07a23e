"""Two replicas on Ray: how much of multi-turn chats is cached, and what happens when one is killed under load.

    python -m benchmarks.replicas

It starts its own servers, on loopback, with the tests' tiny model, since routing does not depend on the text.
"""

import json
import random
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
from ray.serve.request_router import RequestRouter

from tests.server.process import ServerProcess, wait_until
from tests.server.scripted_model import save_scripted_model
from tests.tiny_models import TEXT

CHATS, TURNS, CLIENTS = 32, 6, 8
ROUTE_RANDOMLY = """
from benchmarks.replicas import RandomRouter
from kvfold.server.replicas import deployments
deployments.PrefixRouter = RandomRouter
"""


class RandomRouter(RequestRouter):
    async def choose_replicas(self, candidate_replicas, pending_request=None):
        return [[random.choice(candidate_replicas)]]


def words(draw: random.Random, count: int) -> str:
    return " ".join(draw.choices(TEXT.split(), k=count))


def ask(server: ServerProcess, messages: list[dict], **fields):
    return server.client.chat.completions.create(
        model="any", messages=messages, temperature=0, max_tokens=40, extra_body={"ignore_eos": True}, **fields
    )


def run_chats(server: ServerProcess) -> dict:
    def converse(number: int) -> None:
        draw = random.Random(number)
        messages = [{"role": "system", "content": TEXT}]
        for _ in range(TURNS):
            messages.append({"role": "user", "content": words(draw, draw.randrange(10, 80))})
            messages.append({"role": "assistant", "content": ask(server, messages).choices[0].message.content})

    with ThreadPoolExecutor(CLIENTS) as clients:
        list(clients.map(converse, range(CHATS)))
    server.wait_until_idle()
    made = [sample.value for sample in server.samples() if sample.name == "kvfold_engine_generated_tokens_total"]
    return {
        "cached share": round(server.metric("cached_tokens_total") / server.metric("prompt_tokens_total"), 3),
        "each replica's share of the work": [round(count / sum(made), 2) for count in made],
    }


def kill_under_load(server: ServerProcess) -> dict:
    requests, done = [], threading.Event()

    def keep_asking(number: int) -> None:
        draw = random.Random(number)
        while not done.is_set():
            started = time.monotonic()
            try:
                outcome = [*ask(server, [{"role": "user", "content": words(draw, 50)}], stream=True)][-1]
                outcome = "answered" if outcome.choices[0].finish_reason else "cut short"
            except openai.APIError as error:
                outcome = error.code or type(error).__name__
            requests.append((started, time.monotonic(), outcome))

    with ThreadPoolExecutor(CLIENTS) as clients:
        running = clients.map(keep_asking, range(CLIENTS))
        try:
            wait_until(lambda: len(requests) > 50)
            victim = server.replicas()[0]
            victim.kill()
            killed = time.monotonic()
            for replicas in (1, 2):
                while server.http.get("/health").json().get("replicas") != replicas and time.monotonic() < killed + 300:
                    time.sleep(0.5)
            back, count = time.monotonic(), len(requests)
            wait_until(lambda: len(requests) > count + 50)
        finally:
            done.set()
        list(running)

    def phase(started: float, ended: float) -> str:
        return "ended before the kill" if ended < killed else "in flight" if started < killed else "sent after it"

    outcomes = Counter(f"{phase(started, ended)}: {outcome}" for started, ended, outcome in requests)
    return {**outcomes, "seconds until it was back": round(back - killed), "replicas": server.metric("replicas")}


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        common = "--model", save_scripted_model(folder / "model"), "--threads", 1, "--no-kv-dir"
        for label, arguments, prelude in (
            ("one process", (), ""),
            ("two replicas, random routing", ("--replicas", 2), ROUTE_RANDOMLY),
            ("two replicas, prefix routing", ("--replicas", 2), ""),
        ):
            server = ServerProcess(folder, *common, *arguments, home=folder, prelude=prelude)
            try:
                print(f"{label}: {json.dumps(run_chats(server))}", flush=True)
                if arguments and not prelude:
                    print(f"one replica killed: {json.dumps(kill_under_load(server), indent=2)}")
            finally:
                server.stop()


if __name__ == "__main__":
    main()
