"""The text of a PDF. PDFium reads it in a process of its own, so a hostile or broken file can end only that one."""

import io
import json
import subprocess
import sys
from collections.abc import Callable
from itertools import groupby
from pathlib import Path

from kvfold.cache.sizes import format_size
from kvfold.conversation.text import MAX_CHARACTERS
from kvfold.errors import File, KvfoldError

MAX_BYTES = 10**9
# A small file can unpack to any size, so reading gets a fixed allowance, and more in proportion to the file.
_MEMORY, _MEMORY_PER_BYTE = 10**9, 3
_SECONDS, _SECONDS_PER_BYTE = 10.0, 10e-6
_MOST_RANGES = 20


def read_pdf(stream: io.BufferedReader, name: File, warn: Callable[[str], None]) -> str:
    """Its pages in order, with an empty line between them. A warning names those that gave no text."""
    pages = _pages(stream, name)
    texts = [text for text, _ in pages if text]
    scanned = [number for number, (_, is_scan) in enumerate(pages, 1) if is_scan]
    # A scanner's stamp is the same on every page, but for its numbers.
    stamps = {"".join(filter(str.isalpha, text)) for text in texts}
    if scanned and len(stamps) <= 1 and all(is_scan for text, is_scan in pages if text):
        found = "no text but a stamp" if texts else "no text"
        raise KvfoldError(name, f" is a scanned PDF, with pictures and {found}: put it through OCR")
    if not texts:
        raise KvfoldError(name, " is a PDF with no text: its pages are blank, damaged or only drawings")
    blank = [number for number, (text, is_scan) in enumerate(pages, 1) if not (text or is_scan)]
    causes = (scanned, "scanned or a picture, with a stamp or a caption at most"), (blank, "blank or damaged")
    if missing := [f"{_ranges(numbers)} ({cause})" for numbers, cause in causes if numbers]:
        warn(f"{name} gave no text for {' or '.join(missing)}")
    return "\n\n".join(texts)


def _pages(stream: io.BufferedReader, name: File) -> list[tuple[str, bool]]:
    """Each page's text, and whether it is a scan."""
    data = bytearray()
    while piece := stream.read(1 << 20):
        data += piece
        if len(data) > MAX_BYTES:
            raise KvfoldError(name, f" is larger than the limit of {format_size(MAX_BYTES)} for a PDF")
    memory, seconds = _MEMORY + _MEMORY_PER_BYTE * len(data), _SECONDS + _SECONDS_PER_BYTE * len(data)
    # As a script it starts without importing kvfold, and -P keeps its neighbours from hiding other modules.
    script = Path(__file__).with_name("pdf_reader.py")
    command = [sys.executable, "-P", str(script), str(memory), str(seconds), str(MAX_CHARACTERS)]
    reader = subprocess.run(command, input=data, capture_output=True)
    if reader.returncode:
        cause = reader.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"status {reader.returncode}"
        raise KvfoldError(name, f" could not be read, because the PDF reader failed: {cause}")
    result = json.loads(reader.stdout)
    if isinstance(result, str):
        refusals = {
            "encrypted": " is an encrypted PDF: save a copy that needs no password",
            "damaged": " is damaged, or is not a PDF",
            "characters": f" is longer than the limit of {MAX_CHARACTERS:,} characters",
            "memory": f" unpacks to more than the limit of {format_size(memory)} for a PDF of its size",
            "time": f" takes longer to read than the limit of {seconds:.0f} seconds for a PDF of its size",
        }
        raise KvfoldError(name, refusals[result])
    return [(text, is_scan) for text, is_scan in result]


def _ranges(numbers: list[int]) -> str:
    """Such as "pages 2-4, 7"."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda each: each[1] - each[0])]
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_MOST_RANGES]]
    more = sum(map(len, runs[_MOST_RANGES:]))
    return f"page{'s' * (len(numbers) > 1)} {', '.join(parts)}" + (f" and {more:,} more" if more else "")
