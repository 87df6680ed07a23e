"""How often a real model makes the right tool calls, and then gives the right answer, with default settings.

python -m benchmarks.tools [MODEL] [--weights int8 int4] [--think | --no-think] [--threads N] [--verbose]
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import kvfold
from benchmarks.tools import held_out, tuning
from benchmarks.tools.task import Task

MODEL = "HuggingFaceTB/SmolLM3-3B"
ROUNDS, TOKENS = 4, 1024  # a loop or a reply that needs more has failed


@dataclass(frozen=True)
class Attempt:
    calls: list[tuple[str, object]]
    answer: str


def attempt(llm: kvfold.LLM, task: Task, think: bool | None) -> Attempt:
    """The loop that an agent runs."""
    messages, calls = task.opening(), []
    for _ in range(ROUNDS):
        reply = llm.chat(messages, tools=task.tools, max_tokens=TOKENS, think=think, seed=0)
        if not reply.tool_calls:
            return Attempt(calls, reply.content)
        said = {"content": reply.content, "reasoning_content": reply.reasoning or None, "tool_calls": reply.tool_calls}
        messages.append({"role": "assistant"} | said)
        for call in reply.tool_calls:
            calls.append((call["function"]["name"], call["function"]["arguments"]))
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": task.result(*calls[-1])})
    return Attempt(calls, "")


def score(llm: kvfold.LLM, tasks: list[Task], *, think: bool | None, verbose: bool) -> str:
    by_rounds: dict[int, list[tuple[bool, bool]]] = {0: [], 1: [], 2: []}
    with ThreadPoolExecutor(len(tasks)) as threads:  # a batch is faster, and gives the same replies
        attempts = list(threads.map(lambda task: attempt(llm, task, think), tasks))
    for task, done in zip(tasks, attempts, strict=True):
        marks = task.called_rightly(done.calls), task.answered_rightly(done.answer)
        by_rounds[len(task.steps)].append(marks)
        if verbose and not all(marks):
            print(f"  {task.question}\n    {done.calls}\n    {done.answer!r:.160}", flush=True)
    groups = {"all": [each for marks in by_rounds.values() for each in marks]}
    groups |= dict(zip(("no tool", "one round", "two rounds"), by_rounds.values(), strict=True))
    return "; ".join(
        f"{name}: {sum(call for call, _ in marks)} and {sum(answer for _, answer in marks)} of {len(marks)}"
        for name, marks in groups.items()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--weights", nargs="+", default=[None])
    parser.add_argument("--think", action=argparse.BooleanOptionalAction)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--verbose", action="store_true", help="show each task that failed")
    args = parser.parse_args()
    print("Right calls and right answers")
    for weights in args.weights:
        with kvfold.LLM(args.model, weights=weights, threads=args.threads) as llm:
            for name, tasks in (("tuning", tuning.TASKS), ("held out", held_out.TASKS)):
                print(f"{llm.weights}, {name}. {score(llm, tasks, think=args.think, verbose=args.verbose)}", flush=True)


if __name__ == "__main__":
    main()
