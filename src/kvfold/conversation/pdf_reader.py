"""The process in which PDFium reads one PDF, started by `pdf.py`. It imports nothing of kvfold.

Its arguments are its limits: bytes of memory, seconds of processor time, and characters. The file comes on standard
input. It writes JSON: the text of each page and whether the page is a scan, or one word for why the file is refused.
"""

import ctypes
import json
import math
import os
import string
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import pairwise
from typing import Any, NoReturn

import psutil
import pypdfium2 as pdfium
from pypdfium2 import raw

Box = tuple[float, float, float, float]  # left, bottom, right, top

# PDFium gives a hyphen at the end of a line as 2, and joins the lines. It may belong to the word, so it stays.
_SPELLINGS = {code: "" for code in range(32) if chr(code) not in "\t\n"} | {2: "-"}
# A page counts as a scan if pictures cover this much of it, and it has no more text than a stamp would.
_SCAN_COVER, _STAMP_CHARACTERS = 1 / 3, 150
_FIGURES = set(string.digits + string.ascii_uppercase)
_FINISHING = threading.Lock()


def main(memory: float, seconds: float, characters: float) -> NoReturn:
    threading.Thread(target=_watch, args=(memory, seconds), daemon=True).start()
    try:
        document = pdfium.PdfDocument(sys.stdin.buffer.read())
    except pdfium.PdfiumError as error:
        _finish("encrypted" if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY) else "damaged")
    # `init_forms` would pass over a file that was merged from forms, which has their fields but no list of them.
    callbacks = raw.FPDF_FORMFILLINFO(version=2)
    form = raw.FPDFDOC_InitFormFillEnvironment(document, callbacks)
    pages = []
    for index in range(len(document)):
        try:
            with closing(document[index]) as page:
                pages.append(_read_page(page, form))
        except pdfium.PdfiumError:
            pages.append(("", False))
        if (characters := characters - len(pages[-1][0])) < 0:
            _finish("characters")
    _finish(pages)


def _watch(memory: float, seconds: float) -> None:
    """PDFium cannot be interrupted, and macOS does not enforce a limit on memory, so a thread keeps both limits."""
    process = psutil.Process()
    while process.memory_info().rss <= memory:
        if time.process_time() > seconds:
            _finish("time")
        time.sleep(0.02)
    _finish("memory")


def _finish(result: object) -> NoReturn:
    with _FINISHING:
        try:
            print(json.dumps(result), flush=True)
        finally:
            os._exit(0)


def _read_page(page: pdfium.PdfPage, form: Any) -> tuple[str, bool]:
    page.set_rotation(0)
    letters, turn, box = page.get_textpage(), pdfium.PdfMatrix(), page.get_bbox()
    if angle := _text_angle(letters):  # PDFium finds lines, and their order, only in upright text
        turn, box = _turn(page, angle)
        letters = page.get_textpage()
    characters = _characters(letters, box)
    _unstack(letters, characters)
    for value, place in _filled_in(page, form):
        # A value goes at the end of the line that it stands on, which usually holds its label.
        left, bottom, _, top = turn.on_rect(*place)
        nearest = raw.FPDFText_GetCharIndexAtPos(letters, left, (bottom + top) / 2, 2 * box[2], top - bottom)
        if nearest < 0:
            characters.append(f"\n[{value}]")
        else:
            while nearest + 1 < letters.count_chars() and characters[nearest + 1] != "\r":
                nearest += 1
            characters[nearest] += f" [{value}]"
    # PDFium gives a character beyond 16 bits as two surrogates.
    text = "".join(characters).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    text = text.translate(_SPELLINGS).strip()
    if len(text) > _STAMP_CHARACTERS:
        return text, False
    pictures = sum(map(_area, page.get_objects([raw.FPDF_PAGEOBJ_IMAGE])))
    return text, pictures > (_SCAN_COVER * (box[2] - box[0]) * (box[3] - box[1]) if text else 0)


def _text_angle(letters: pdfium.PdfTextPage) -> int:
    """How far most of a page's text is turned clockwise: 0, 90, 180 or 270 degrees."""
    count = letters.count_chars()
    sample = (index for index in range(0, count, count // 200 + 1) if not raw.FPDFText_IsGenerated(letters, index))
    quarters = Counter(round(raw.FPDFText_GetCharAngle(letters, index) / (math.pi / 2)) % 4 for index in sample)
    return 90 * max(range(4), key=lambda each: quarters[each])


def _turn(page: pdfium.PdfPage, angle: int) -> tuple[pdfium.PdfMatrix, Box]:
    """Turn all that is on a page anticlockwise. Give the matrix that did it, and the page's new box."""
    box, turn = page.get_bbox(), pdfium.PdfMatrix().rotate(angle, ccw=True)
    left, bottom, _, _ = turn.on_rect(*box)
    turn = turn.translate(-left, -bottom)
    for drawn in page.get_objects(max_depth=1):
        drawn.transform(turn)
    box = turn.on_rect(*box)
    page.set_mediabox(*box)
    page.set_cropbox(*box)
    return turn, box


def _characters(letters: pdfium.PdfTextPage, box: Box) -> list[str]:
    """One string for each of PDFium's characters, which is empty for one that is cropped off the page.

    PDFium's own ways to get a page's text either lose its line breaks, or lose the characters beyond 16 bits.
    """
    handle = letters.raw
    codes = (raw.FPDFText_GetUnicode(handle, index) for index in range(letters.count_chars()))
    characters = [chr(code) if code <= sys.maxunicode else "\ufffd" for code in codes]
    # Asking where each character is takes long, so the runs of text are checked first.
    if not all(_within(letters.get_rect(index), box) for index in range(letters.count_rects())):
        for index, character in enumerate(characters):
            left, bottom, right, top = letters.get_charbox(index)
            if not (character.isspace() or _within((right, top, left, bottom), box)):  # any part of it will do
                characters[index] = ""
    return characters


def _unstack(letters: pdfium.PdfTextPage, characters: list[str]) -> None:
    """Break a column of single digits or capitals into lines. PDFium takes it for vertical writing, and joins it."""
    for index, (first, second) in enumerate(pairwise(characters)):
        if first in _FIGURES and second in _FIGURES:
            above, below = letters.get_charbox(index), letters.get_charbox(index + 1)
            if above[1] > below[3] and abs(math.sin(raw.FPDFText_GetCharAngle(letters, index))) < 0.1:
                characters[index] += "\n"


def _within(inner: Box, outer: Box) -> bool:
    return inner[0] >= outer[0] and inner[1] >= outer[1] and inner[2] <= outer[2] and inner[3] <= outer[3]


def _filled_in(page: pdfium.PdfPage, form: Any) -> Iterator[tuple[str, Box]]:
    """What was entered in a form's fields or typed onto the page, neither of which is part of the page's own text."""
    raw.FORM_OnAfterLoadPage(page, form)
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        note, place = raw.FPDFPage_GetAnnot(page, index), raw.FS_RECTF()
        kind = None if raw.FPDFAnnot_GetFlags(note) & raw.FPDF_ANNOT_FLAG_HIDDEN else raw.FPDFAnnot_GetSubtype(note)
        value = ""
        if kind == raw.FPDF_ANNOT_FREETEXT:
            value = _string(raw.FPDFAnnot_GetStringValue, note, b"Contents")
        elif kind == raw.FPDF_ANNOT_WIDGET and (value := _field_value(form, note)):
            label = _string(raw.FPDFAnnot_GetFormFieldAlternateName, form, note)
            value = f"{label or _string(raw.FPDFAnnot_GetFormFieldName, form, note)}: {value}"
        raw.FPDFAnnot_GetRect(note, place)
        raw.FPDFPage_CloseAnnot(note)
        if value:
            yield value, (place.left, place.bottom, place.right, place.top)
    raw.FORM_OnBeforeClosePage(page, form)


def _field_value(form: Any, field: Any) -> str:
    kind = raw.FPDFAnnot_GetFormFieldType(form, field)
    if kind == raw.FPDF_FORMFIELD_CHECKBOX:
        return "checked" if raw.FPDFAnnot_IsChecked(form, field) else "not checked"
    if kind == raw.FPDF_FORMFIELD_RADIOBUTTON and not raw.FPDFAnnot_IsChecked(form, field):
        return ""
    if kind == raw.FPDF_FORMFIELD_TEXTFIELD and raw.FPDFAnnot_GetFormFieldFlags(form, field) & 1 << 13:  # a password
        return ""
    options = range(raw.FPDFAnnot_GetOptionCount(form, field))
    chosen = [index for index in options if raw.FPDFAnnot_IsOptionSelected(form, field, index)]
    labels = [_string(raw.FPDFAnnot_GetOptionLabel, form, field, index) for index in chosen]
    return ", ".join(labels) or _string(raw.FPDFAnnot_GetFormFieldValue, form, field)


def _string(get: Callable[..., int], *arguments: object) -> str:
    """Call one of PDFium's functions that fill a buffer with UTF-16."""
    size = get(*arguments, None, 0)
    buffer = (ctypes.c_ushort * (size // 2))()
    get(*arguments, buffer, size)
    return "\n".join(bytes(buffer)[:-2].decode("utf-16-le", "replace").strip().splitlines())


def _area(drawn: pdfium.PdfObject) -> float:
    """A picture is a unit square, scaled by its own matrix and by those of the groups that it is in."""
    matrix = drawn.get_matrix()
    scale: float = abs(matrix.a * matrix.d - matrix.b * matrix.c)
    return scale if drawn.container is None else scale * _area(drawn.container)


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
