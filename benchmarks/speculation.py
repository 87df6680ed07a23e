"""Decode speed with and without speculation, on a task that copies from its prompt and on free prose.

python -m benchmarks.speculation [ngram|self] [WEIGHTS]
"""

import sys
from statistics import median

import kvfold
from kvfold.cli.options import DEFAULT_MODEL

ROUNDS, TOKENS = 5, 200
CODE = '''def summarize(orders):
    """Add up what each customer has bought, and find the best of them."""
    totals = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        price = sum(item.price * item.quantity for item in order.items)
        if order.discount is not None:
            price -= price * order.discount / 100
        totals[order.customer] = totals.get(order.customer, 0) + price
    if not totals:
        raise ValueError("there are no completed orders")
    best = max(totals, key=totals.get)
    average = sum(totals.values()) / len(totals)
    print(f"{len(totals)} customers spent {average:.2f} on average")
    print(f"The best was {best}, who spent {totals[best]:.2f}")
    return totals
'''
TASKS = {
    "copying": (f"Rename the function to `report` and give the whole code again.\n\n```python\n{CODE}```", 0.0),
    "prose, greedy": ("Explain how the seasons come about, and how they differ around the world.", 0.0),
    "prose, sampled": ("Write a long story about a lighthouse keeper.", 0.8),
}


def main() -> None:
    kind, weights = (*sys.argv[1:], *("ngram", "int8")[len(sys.argv) - 1 :])
    plain, speculating = (kvfold.LLM(DEFAULT_MODEL, weights=weights, speculate=each) for each in (None, kind))
    for name, (question, temperature) in TASKS.items():
        messages, before, rounds = [{"role": "user", "content": question}], speculating.stats(), []
        for seed in range(ROUNDS):
            options = {"max_tokens": TOKENS, "temperature": temperature, "seed": seed}
            replies = [llm.chat(messages, **options) for llm in (plain, speculating)]
            if replies[0].token_ids != replies[1].token_ids:
                raise SystemExit("the replies differ")
            rounds.append([(len(reply.token_ids) - 1) / reply.timings.decode for reply in replies])
        after = speculating.stats()
        print(
            f"{name:>14}: {median(each[0] for each in rounds):4.0f} tokens a second, "
            f"{median(each[1] for each in rounds):4.0f} with {kind}, {median(b / a for a, b in rounds):.2f}x; "
            f"{after.accepted_tokens - before.accepted_tokens} of {after.drafted_tokens - before.drafted_tokens} "
            f"guesses accepted, in {after.generated_tokens - before.generated_tokens} tokens"
        )


if __name__ == "__main__":
    main()
