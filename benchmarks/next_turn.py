"""The wait for the next turn of a long chat, once its model has been unloaded, and from another server after a restart.

python -m benchmarks.next_turn TEXT_FILE MODEL [--peer 'llama-server -m FILE --port {port}'] [--rounds 3]

Each wait runs from the request, or from the peer's command, to the reply's first text.
"""

import argparse
import shlex
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

from benchmarks.speculation.__main__ import ask, serving
from kvfold.conversation.text import read_text
from kvfold.models import load_tokenizer

TOKENS = 4000
QUESTIONS = ("Who is named in it?", "Which places are named in it?", "Which years are named in it?")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("model")
    parser.add_argument("--peer", metavar="COMMAND", help="it gets {port}")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    tokenizer = load_tokenizer(args.model)
    first = tokenizer.decode(tokenizer.encode(read_text(args.text)[: 8 * TOKENS])[:TOKENS]) + "\n\nWhat is this about?"
    serve = f"{shlex.join([sys.executable, '-m', 'kvfold', 'serve', '-m', args.model])} --port {{port}} --kv-dir"
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as pages, serving(f"{serve} {pages}") as client:
        answer = ask(client, first, {"max_tokens": 32, "seed": 0}).text
        for number in range(args.rounds):
            turns = zip(("user", "assistant", "user"), (first, answer, QUESTIONS[number % 3]), strict=True)
            turn = {"messages": [{"role": role, "content": text} for role, text in turns], "max_tokens": 4}
            client.post("/api/generate", json={"keep_alive": 0}).raise_for_status()
            assert not client.get("/api/ps").json()["models"]
            start, reply = perf_counter(), ask(client, "", turn)
            ours.append(reply.first - start)
            cached, prompt = reply.usage["prompt_tokens_details"]["cached_tokens"], reply.usage["prompt_tokens"]
            print(f"kvfold: {ours[-1]:.1f} s, with {cached:,.0f} of {prompt:,.0f} tokens cached", flush=True)
            if args.peer:
                start = perf_counter()
                with serving(args.peer) as peer:
                    theirs.append(ask(peer, "", turn).first - start)
                print(f"the peer: {theirs[-1]:.1f} s", flush=True)
    print(f"medians: {median(ours):.1f} s" + (f" and {median(theirs):.1f} s" if theirs else ""))


if __name__ == "__main__":
    main()
