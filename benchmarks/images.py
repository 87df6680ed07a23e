"""SmolVLM on drawn images, beside transformers: its ids, its KL, and the time to the first token.

python -m benchmarks.images [--peer 'llama-mtmd-cli -m FILE --mmproj FILE -n 1 --image {image} -p {question}']

Each round has a new image, and every model is loaded already. The peer's time is from its own log, from when its model
is loaded until its last tile is encoded, which leaves out a little of its work.
"""

import argparse
import random
import re
import shlex
import subprocess
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter, sleep

import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3ImageProcessorPil, Idefics3Processor

import kvfold
from kvfold.chat.request import Chat

MODEL, TOKENS = "HuggingFaceTB/SmolVLM-256M-Instruct", 32


def chart(seed: int) -> Image.Image:
    pen, draw = ImageDraw.Draw(image := Image.new("RGB", (640, 320), "white")), random.Random(seed)
    pen.text((180, 8), "Ships seen each month", "black", font_size=26)
    for number, month in enumerate(("May", "June", "July", "August")):
        pen.rectangle((60 + 140 * number, draw.randrange(60, 240), 160 + 140 * number, 280), "steelblue")
        pen.text((75 + 140 * number, 286), month, "black", font_size=22)
    return image


def text() -> Image.Image:
    pen = ImageDraw.Draw(image := Image.new("RGB", (800, 190), "ivory"))
    pen.text((20, 30), "The ferry leaves at 7:45 from pier 12.\nTickets cost 18 euros.", "black", font_size=40)
    return image


def shapes() -> Image.Image:
    pen = ImageDraw.Draw(image := Image.new("RGB", (200, 420), "white"))
    pen.ellipse((30, 30, 170, 170), "red")
    pen.rectangle((30, 240, 170, 380), "green")
    return image


class Oracle:
    def __init__(self) -> None:
        self.model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
        settings, _ = Idefics3Processor.get_processor_dict(MODEL)
        parts = Idefics3ImageProcessorPil.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
        self.processor = Idefics3Processor(*parts, settings["image_seq_len"], settings["chat_template"])

    @torch.no_grad()
    def answer(self, image: Image.Image, question: str, tokens: int) -> tuple[list[int], list[int], torch.Tensor]:
        """The prompt's ids, the reply's, and the logits before each of those."""
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        written = self.processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = self.processor(text=written, images=[image], return_tensors="pt")
        made = self.model.generate(
            **inputs, max_new_tokens=tokens, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        prompt = inputs["input_ids"][0].tolist()
        return prompt, made.sequences[0, len(prompt) :].tolist(), torch.cat(made.logits)


def asking(image: Image.Image, question: str) -> list[dict]:
    return [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": question}]}]


def compare(llm: kvfold.LLM, oracle: Oracle) -> None:
    for image, question in (
        (chart(0), "What does this chart show?"),
        (text(), "What does it say?"),
        (shapes(), "Describe the shapes."),
    ):
        ids, reply, exact = oracle.answer(image, question, TOKENS)
        prompt = llm.engine.chats.prompt(Chat(messages=asking(image, question)))
        same = prompt.token_ids == ids
        prompt.token_ids.extend(reply[:-1])
        found, exact = (
            torch.cat(list(llm.engine.stream_logits(prompt, len(ids) - 1))).log_softmax(-1),
            exact.log_softmax(-1),
        )
        kl = float((exact.exp() * (exact - found)).sum(-1).mean())
        print(f"{question} The same {len(ids)} ids: {same}; KL {kl:.4f} over {len(reply)} tokens")
        print(f"  {llm.chat(asking(image, question), max_tokens=TOKENS, temperature=0).content!r}", flush=True)


def peer_seconds(command: str, image: Image.Image, question: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        image.save(path := Path(folder, "image.png"))
        words = [word.format(image=path, question=question) for word in shlex.split(command)]
        log = subprocess.run(words, capture_output=True, text=True, check=True).stderr
    times = re.findall(r"^(\d+)\.(\d+\.\d+)\.\d+ I (?:main: loading model|mtmd batch encoding done)", log, re.MULTILINE)
    first, *_, last = (60 * int(minutes) + float(seconds) for minutes, seconds in times)
    return last - first


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peer", metavar="COMMAND")
    args = parser.parse_args()
    llm, oracle, question = kvfold.LLM(MODEL), Oracle(), "Which month has the most?"
    compare(llm, oracle)
    seconds: dict[str, list[float]] = {"kvfold": [], "transformers": [], "the peer": []}
    for image in map(chart, range(1, args.rounds + 1)):
        for name in ("kvfold", "transformers"):
            sleep(0.3)
            start = perf_counter()
            llm.chat(asking(image, question), max_tokens=1) if name == "kvfold" else oracle.answer(image, question, 1)
            seconds[name].append(perf_counter() - start)
        seconds["the peer"] += [peer_seconds(args.peer, image, question)] if args.peer else []
    for name, own in seconds.items():
        if own:
            print(f"{name}: {median(own):.2f} s, from {min(own):.2f} to {max(own):.2f}")


if __name__ == "__main__":
    main()
