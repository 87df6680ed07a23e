import io
import warnings
import zlib

import pytest

from kvfold import KvfoldError
from kvfold.conversation.pdf import read_pdf
from kvfold.errors import File
from tests.cli.pdfs import PICTURE, lines, packed, page, pdf

LOCK = f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'11' * 32}> /U <{'22' * 32}> >> /ID [<33> <33>]"


def read(data):
    return read_pdf(io.BufferedReader(io.BytesIO(data)), File("a.pdf"), warnings.warn)


@pytest.mark.parametrize("rows", [["340", "560", "780"], ["3", "5", "7"], ["Nuts 340", "Bolts 560", "Pins 780"]])
def test_a_table_is_in_reading_order_however_the_page_or_its_text_is_turned(rows):
    cells = [(x, y, cell) for y, row in enumerate(rows) for x, cell in enumerate(row.split())]
    table = " ".join(f"BT /F 12 Tf {20 + 80 * x} {200 - 14 * y} Td ({cell}) Tj ET" for x, y, cell in cells)
    turns = ["1 0 0 1 0 0", "0 1 -1 0 300 0", "-1 0 0 -1 300 300", "0 -1 1 0 0 300"]
    pages = [page(f"{turn} cm {table}", f"/Rotate {angle}") for turn in turns for angle in (0, 90, 180, 270)]
    assert read(pdf(*pages)).split("\n\n") == ["\n".join(rows)] * len(pages)


def test_a_hyphen_at_the_end_of_a_line_is_kept():
    assert read(pdf(lines("Use --no-kv-", "dir and re-", "sign", "pages 10-", "12"))) == (
        "Use --no-kv-dir and re-sign\npages 10-\n12"
    )


def test_characters_beyond_16_bits_are_read_and_what_is_cropped_off_is_not():
    letters = packed("1 beginbfchar <58> <D835DC65> endbfchar")
    cropped = page(lines("Let X be", "", "", "", "Printer's note"), "/CropBox [0 180 300 300]")
    assert read(pdf(cropped, font="/ToUnicode 3 0 R", more=[letters])) == "Let \U0001d465 be"


@pytest.mark.parametrize("listed", [True, False], ids=["a form", "merged from forms"])
def test_a_filled_form_gives_each_value_beside_its_label(listed):
    on = "/AP << /N << /Yes 3 0 R >> >>"
    fields = [
        (0, "/FT /Tx /T (f1) /V (Ada Lovelace)"),
        (1, f"/FT /Btn /T (f2) /TU (Resident) /V /Yes /AS /Yes {on}"),
        (1, f"/FT /Btn /T (f3) /TU (Retired) /V /Off /AS /Off {on}"),
        (2, "/FT /Ch /Ff 131072 /T (f4) /V (FR) /Opt [[(ES) (Spain)] [(FR) (France)]]"),
        (2, "/FT /Tx /T (empty)"),
        (2, "/FT /Tx /T (hidden) /F 2 /V (secret)"),
        (2, "/FT /Tx /T (password) /Ff 8192 /V (secret)"),
    ]
    notes = [f"<< /Subtype /Widget /Rect [90 {198 - 28 * y} 200 {210 - 28 * y}] {each} >>" for y, each in fields]
    notes.append("<< /Subtype /FreeText /Rect [20 20 90 30] /Contents (Paid) >>")
    all_of_them = " ".join(f"{4 + index} 0 R" for index in range(len(notes)))
    form = page(lines("Name", "", "Status", "", "Country"), f"/Annots [{all_of_them}]")
    catalog = f"/AcroForm << /Fields [{all_of_them}] >>" * listed
    assert read(pdf(form, catalog=catalog, more=[packed(""), *notes])).split("\n") == [
        "Name [f1: Ada Lovelace]",
        "Status [Resident: checked] [Retired: not checked]",
        "Country [f4: France]",
        "[Paid]",
    ]


def test_a_line_says_which_pages_gave_no_text():
    damaged, logo = page("not deflated", stream="/Filter /FlateDecode"), PICTURE.replace("300", "30")
    data = pdf(logo + lines("Cover"), PICTURE, PICTURE + lines("Scanned by App"), damaged, lines("End"), lines("Lost"))
    with pytest.warns(UserWarning, match=r"a.pdf gave no text for pages 2-3 \(scanned.* or pages 4, 6 \(blank or dam"):
        assert read(data.replace(b"13 0 R]", b"99 0 R]")) == "Cover\n\nScanned by App\n\nEnd"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (pdf(PICTURE), "a scanned PDF"),
        (pdf(*(PICTURE + lines(f"Scanned by App, {n}") for n in (1, 2))), "a scanned PDF"),
        (pdf(""), "a PDF with no text"),
        (pdf(lines("Secret"), trailer=LOCK), "an encrypted PDF"),
        (pdf(lines("Cut off"))[:60], "damaged"),
        (b"<html>Not found</html>", "not a PDF"),
        (b"", "not a PDF"),
    ],
    ids=["scanned", "stamped", "blank", "encrypted", "cut off", "html", "empty"],
)
def test_a_pdf_that_cannot_be_read_says_why(kvfold, tmp_path, content, cause):
    (tmp_path / "a.PDF").write_bytes(content)
    kvfold("run", "Why?", "--file", tmp_path / "a.PDF").assert_refused("a.PDF is", cause)


@pytest.fixture(scope="module")
def bomb():
    content = zlib.compress(zlib.compress(b"q Q " * 25_000_000, 1), 9).hex()
    return pdf(lines("Cover"), *[page(content, stream="/Filter [/AHx /Fl /Fl]")] * 30)


@pytest.mark.parametrize(
    ("limit", "value", "cause"),
    [
        ("_MEMORY", 80e6, "unpacks to more than the limit of 80.0 MB"),
        ("_SECONDS", 0.2, "takes longer to read than the limit"),
        ("MAX_CHARACTERS", 3, "limit of 3 characters"),
        ("MAX_BYTES", 100, "limit of 100 B"),
    ],
)
def test_a_small_file_that_unpacks_to_gigabytes_is_refused(monkeypatch, bomb, limit, value, cause):
    monkeypatch.setattr(f"kvfold.conversation.pdf.{limit}", value)
    monkeypatch.setattr("kvfold.conversation.pdf._MEMORY_PER_BYTE", 0)
    monkeypatch.setattr("kvfold.conversation.pdf._SECONDS_PER_BYTE", 0)
    with pytest.raises(KvfoldError, match=cause) as refused:
        read(bomb)
    assert refused.value.file == "a.pdf"


def test_a_reader_that_dies_is_an_error(monkeypatch):
    monkeypatch.setattr("sys.executable", "false")
    with pytest.raises(KvfoldError, match=r"a\.pdf could not be read.*status 1"):
        read(pdf(lines("Text")))
