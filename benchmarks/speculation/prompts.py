"""Chat prompts, which a language model wrote. Tune on `TUNING` alone, so that the figures from `HELD_OUT` stay fair."""

from pathlib import Path

import kvfold


def edit(request: str, file: str) -> str:
    """The project's own source is code that no model has learned by heart."""
    code = Path(kvfold.__file__).parent.joinpath(file).read_text("utf-8")
    return f"{request} Reply with the whole file and nothing else.\n\n```python\n{code}```"


TUNING = {
    "prose": [
        "Explain how the seasons come about, and how they differ around the world.",
        "Write a story about a lighthouse keeper.",
        "I have a job interview on Monday and I am nervous. How should I prepare?",
    ],
    "code": [
        "Write a Python class for a least-recently-used cache. Give only the code.",
        "Write a JavaScript function that groups an array of orders by customer and adds up their totals.",
        "Write a bash script that deletes log files older than a week and reports the space it freed.",
    ],
    "edit": [
        edit("Add a comment above each function.", "cache/grouping.py"),
        edit("Rename the class to PackedWeight.", "kernels/weight.py"),
        edit("Remove the type annotations.", "server/replicas/pacing.py"),
    ],
}

HELD_OUT = {
    "prose": [
        "Why did the Roman Republic turn into an empire?",
        "My sourdough comes out dense and flat. What could be going wrong?",
        "Write an email to my landlord asking to end the lease two months early because I am moving for work.",
        "What are the advantages and drawbacks of heat pumps in a cold climate?",
        "Describe a morning in a fishing village, as a travel writer would.",
    ],
    "code": [
        "Write a Python function that merges overlapping intervals, with a few tests. Start with the code.",
        "Write a C function that reverses a singly linked list, and a main that shows it. Start with the code.",
        "Write a React component for a to-do list with add and remove buttons. Start with the code.",
        "Write a Python script that reads a CSV of expenses and prints each month's total. Start with the code.",
        "Write an HTTP server in Go with one route that returns the time as JSON. Start with the code.",
    ],
    "edit": [
        edit("Rename the first function to `first`, and change nothing else.", "cgroups.py"),
        edit("Change every double-quoted string to single quotes.", "models/families/phi3.py"),
        edit("Add a debug log line at the start of each function.", "server/hosts.py"),
        edit("Make the chunk size a named constant.", "models/files/checksum.py"),
        edit("Reword the docstrings so that they are more formal.", "kernels/reference/routing.py"),
    ],
    "Chinese": [
        "请介绍一下中国茶文化的历史。",
        "写一篇关于秋天的短文。",
        "怎样才能养成良好的阅读习惯",
        "请解释一下什么是通货膨胀。",
        "给我推荐一个三天的成都旅行计划。",
    ],
}
