"""Small PDFs, written out in full."""

PICTURE = "q 300 0 0 300 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G /F /AHx ID 80> EI Q "
FONT = "/Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding"


def lines(*texts):
    return "BT /F 12 Tf 14 TL 20 200 Td " + " ".join(f"({text}) Tj T*" for text in texts) + " ET"


def page(content, entries="", stream=""):
    """With more entries for the page's dictionary, and for that of its content."""
    return content, entries, stream


def pdf(*pages, trailer="", catalog="", font="", more=()):
    """The objects in `more` are numbered from 3."""
    first = 3 + len(more)
    kids = " ".join(f"{first + 2 * index} 0 R" for index in range(len(pages)))
    objects = [f"<< /Type /Catalog /Pages 2 0 R {catalog} >>", f"<< /Type /Pages /Count {len(pages)} /Kids [{kids}] >>"]
    objects += more
    for content, entries, stream in (page(each) if isinstance(each, str) else each for each in pages):
        own = f"/MediaBox [0 0 300 300] /Resources << /Font << /F << {FONT} {font} >> >> >> {entries}"
        objects += [f"<< /Type /Page /Parent 2 0 R {own} /Contents {len(objects) + 2} 0 R >>", packed(content, stream)]
    body, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, each in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{each}\nendobj\n"
    end = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R {trailer} >>\nstartxref\n{len(body)}\n%%EOF\n"
    return (body + table + end).encode("cp1252")


def packed(content, entries=""):
    return f"<< /Length {len(content)} {entries} >>\nstream\n{content}\nendstream"
