"""kvfold's vectors and ranks beside those of sentence-transformers, which must be installed.

python -m benchmarks.encoders.accuracy TEXT_FILE [--weights int8]
"""

import argparse
import random
from pathlib import Path

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

import kvfold
from benchmarks.encoders import cosines
from kvfold.conversation.text import read_text

EMBEDDERS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
)
RERANKER, QUERIES, DOCUMENTS, LEAD = "cross-encoder/ms-marco-MiniLM-L6-v2", 40, 10, 0.1
ODD_TEXTS = [
    "",
    "a",
    "  Spaces, tabs\tand a line break\n",
    "Où est le café ? Ça coûte très cher à Zürich.",
    "Cafe\u0301 with a combining accent, and İstanbul",
    "Tiếng Việt có rất nhiều dấu.",
    "今天的天气很好。我们去公园散步吧。",
    "東京駅はどこですか。カタカナとひらがな。",
    "오늘은 날씨가 좋습니다.",
    "Москва стоит на реке.",
    "مرحبا بالعالم",
    "🙂🙂 emoji 👩‍🔬",
    "def f(x):\n    return x ** 2  # 3.14159",
    "!" * 300,
]


def paragraphs(path: Path, count: int) -> list[str]:
    return random.Random(0).sample([line.strip() for line in read_text(path).splitlines() if len(line) > 40], count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--weights")
    args = parser.parse_args()
    texts = ODD_TEXTS + paragraphs(args.text, 100)
    for name in EMBEDDERS:
        with kvfold.Encoder(name, weights=args.weights) as encoder:
            ours = encoder.embed(texts, truncate=True)
            alone = np.stack([encoder.embed(text, truncate=True) for text in texts])
        found = cosines(ours, SentenceTransformer(name, device="cpu").encode(texts, batch_size=8))
        print(f"{name}: cosine {found.mean():.5f}, at least {found.min():.5f}, for {texts[found.argmin()]!a:.40}")
        print(f"  the same bits alone: {np.array_equal(ours, alone)}", flush=True)

    documents, errors, clear, agreed = paragraphs(args.text, QUERIES * DOCUMENTS), [], 0, 0
    theirs, encoder = CrossEncoder(RERANKER, device="cpu"), kvfold.Encoder(RERANKER, weights=args.weights)
    for number in range(QUERIES):
        own = documents[number::QUERIES]
        query = " ".join(documents[number // 2 * 2].split()[3:9])  # every second one comes from none of its documents
        exact = theirs.predict([(query, each) for each in own], activation_fn=lambda x: x, batch_size=2)
        ranked = encoder.rerank(query, own, truncate=True)
        errors += [abs(each.logit - exact[each.index]) for each in ranked]
        if np.diff(np.sort(exact))[-1] > LEAD:
            clear, agreed = clear + 1, agreed + (ranked[0].index == exact.argmax())
    print(f"{RERANKER}: the same best document for {agreed} of the {clear} queries where it leads by {LEAD}")
    print(f"  logits differ by {np.mean(errors):.3f}, and at most by {max(errors):.3f}")


if __name__ == "__main__":
    main()
