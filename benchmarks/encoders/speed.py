"""all-MiniLM-L6-v2's tokens a second, from texts to vectors, beside ONNX Runtime and OpenVINO in int8.

    python -m benchmarks.encoders.speed TEXT_FILE [--rounds 9]

Both must be installed, and NNCF, which quantizes OpenVINO's weights and activations. ONNX Runtime has the published
int8 file. Each gets texts sorted by length, in its fastest size of batch. A cosine is from kvfold's float32 vectors.
"""

import argparse
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter, sleep

import nncf
import numpy as np
import onnxruntime
import openvino
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import kvfold
from benchmarks.encoders import cosines
from kvfold.conversation.text import read_text
from kvfold.kernels import get_backend

MODEL, TEXTS, BATCHES = "sentence-transformers/all-MiniLM-L6-v2", 64, (1, 4, 16)
EXPORT = "Xenova/all-MiniLM-L6-v2"
Run = Callable[[dict[str, np.ndarray]], np.ndarray]


def inputs_of(ids: np.ndarray) -> dict[str, np.ndarray]:
    return {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}


def peers(threads: int, samples: list[list[int]]) -> dict[str, Run]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download(EXPORT, "onnx/model_quantized.onnx"), options)
    core, calibration = openvino.Core(), nncf.Dataset(samples, lambda ids: inputs_of(np.array([ids])))
    floats = core.read_model(hf_hub_download(EXPORT, "onnx/model.onnx"))
    graph = nncf.quantize(floats, calibration, model_type=nncf.ModelType.TRANSFORMER, subset_size=len(samples))
    request = core.compile_model(graph, "CPU", {"INFERENCE_NUM_THREADS": threads}).create_infer_request()
    return {
        "ONNX Runtime": lambda inputs: session.run(None, inputs)[0],
        "OpenVINO": lambda inputs: request.infer(inputs, share_outputs=True)[0],
    }


def embed(run: Run, tokenizer: Tokenizer, batch: int, texts: list[str]) -> np.ndarray:
    ids, vectors = [each.ids for each in tokenizer.encode_batch_fast(texts)], {}
    order = sorted(range(len(texts)), key=lambda index: len(ids[index]))
    for chosen in (order[start : start + batch] for start in range(0, len(order), batch)):
        padded = np.array([ids[index] + [0] * (len(ids[chosen[-1]]) - len(ids[index])) for index in chosen])
        states = run(inputs_of(padded))
        vectors |= {index: rows[: len(ids[index])].mean(0) for index, rows in zip(chosen, states, strict=True)}
    return np.stack([vectors[index] for index in range(len(texts))])


def timed(work: Callable[[list[str]], np.ndarray], texts: list[str]) -> float:
    sleep(0.3)  # for the last engine's threads to stop spinning
    start = perf_counter()
    work(texts)
    return perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    tokenizer, draw = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")), random.Random(0)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    text = read_text(args.text)[:200_000]
    offsets = tokenizer.encode(text, add_special_tokens=False).offsets
    starts = [index for index, (start, _) in enumerate(offsets[:-256]) if text[start - 1] == " "]
    samples = [tokenizer.encode(text[start : start + 600]).ids for start in range(0, len(text), 6000)]
    ours, exact, runs = (
        kvfold.Encoder(MODEL),
        kvfold.Encoder(MODEL, weights="f32"),
        peers(get_backend().threads, samples),
    )
    for task, lengths in {"128 tokens": [128] * TEXTS, "8 to 256 tokens": draw.choices(range(8, 257), k=TEXTS)}.items():
        texts = [
            text[offsets[first][0] : offsets[first + length - 3][1]]
            for first, length in zip(draw.sample(starts, TEXTS), lengths, strict=True)
        ]
        engines = {"kvfold": ours.embed}
        for name, run in runs.items():
            choices = {batch: partial(embed, run, tokenizer, batch) for batch in BATCHES}
            best = min(choices, key=lambda batch: min(timed(choices[batch], texts) for _ in range(2)))
            engines[f"{name}, {best} at a time"] = choices[best]
        errors = {name: cosines(work(texts), exact.embed(texts)) for name, work in engines.items()}
        rounds = [{name: timed(work, texts) for name, work in engines.items()} for _ in range(args.rounds)]
        for name, found in errors.items():
            rate, ratio = (
                sum(lengths) / median(each[name] for each in rounds),
                median(each[name] / each["kvfold"] for each in rounds),
            )
            print(
                f"{task}, {name}: {rate:,.0f} a second (kvfold {ratio:.2f}x); "
                f"cosine {found.mean():.4f}, at least {found.min():.4f}"
            )


if __name__ == "__main__":
    main()
