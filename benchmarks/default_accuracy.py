"""KL from transformers in float32 with the default formats, for a Llama or a SmolLM3 and for a GGUF of it.

python -m benchmarks.default_accuracy TEXT_FILE MODEL FILE.gguf
"""

import argparse
from pathlib import Path

from benchmarks import accuracy, gguf_accuracy
from kvfold.conversation.text import read_text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("model")
    parser.add_argument("file", type=Path)
    args = parser.parse_args()
    ids = accuracy.first_ids(args.model, read_text(args.text))
    original = accuracy.exact_logprobs(args.model, ids)
    accuracy.print_row(["", "MB", "KL", "same top-1"])
    for name, source, exact in (
        (args.model, args.model, original),
        (args.file.name, args.file, original),
        ("against the file's own numbers", args.file, gguf_accuracy.exact_logprobs(args.file, args.model, ids)),
    ):
        kl, top1, size = accuracy.divergence(source, ids, exact, None, "int8")
        accuracy.print_row([name, f"{size / 1e6:,.0f}", accuracy.figure(kl), f"{top1:.1%}"])


if __name__ == "__main__":
    main()
