"""An image looks to the model as it does to a person."""

import base64
import contextlib
import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image as pillow

from kvfold import KvfoldError
from kvfold.images import Image
from tests.vision.tiny import picture

GREY = np.linspace(0, 255, 32).round().astype(np.uint8).repeat(16).reshape(32, 16)
COLOURS = np.stack([GREY, GREY[::-1], np.full_like(GREY, 90)], axis=-1)


def seen(source, format, **options):
    source.save(file := io.BytesIO(), format, **options)
    return np.asarray(Image.of(file.getvalue()).decode()).astype(int)


@pytest.mark.parametrize(
    ("mode", "format", "error"),
    [("RGB", "PNG", 0), ("RGB", "JPEG", 8), ("RGB", "WEBP", 12), ("P", "GIF", 0), ("P", "PNG", 0), ("CMYK", "JPEG", 8)],
)
def test_colours(mode, format, error):
    source = pillow.fromarray(COLOURS)
    assert np.abs(seen(source.quantize() if mode == "P" else source.convert(mode), format) - COLOURS).max() <= error


@pytest.mark.parametrize("levels", [GREY, GREY.astype(np.uint16) * 257], ids=["8 bits", "16 bits"])
def test_grey(levels):
    assert (seen(pillow.fromarray(levels), "PNG") == GREY[..., None]).all()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_photograph_is_turned_upright(format):
    (exif := pillow.Exif())[0x0112] = 6
    assert np.abs(seen(pillow.fromarray(np.rot90(COLOURS)), format, exif=exif) - COLOURS).max() <= 12


@pytest.mark.parametrize(("mode", "format"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "WEBP"), ("RGBA", "GIF")])
def test_black_ink_on_nothing_is_on_white(mode, format):
    alpha = (GREY > 128).astype(np.uint8) * 255
    ink = pillow.fromarray(np.dstack([0 * COLOURS, alpha])).convert(mode)
    assert np.abs(seen(ink, format) - (255 - alpha[..., None])).max() <= 2


def test_an_animation_is_its_first_frame_and_a_broken_profile_is_ignored():
    first = pillow.fromarray(COLOURS)
    assert (seen(first.quantize(), "GIF", save_all=True, append_images=[first.rotate(180).quantize()]) == COLOURS).all()
    assert (seen(first, "PNG", icc_profile=b"not a profile") == COLOURS).all()


@pytest.mark.parametrize("side", [9000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    data = picture(0)
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with pytest.raises(KvfoldError, match=r"limit.*67,108,864"):
        Image.of(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]).decode()


def test_base64_as_clients_write_it():
    data = picture(0) + b"\0"
    plain = base64.b64encode(data).decode()
    for text in (plain, plain.rstrip("="), base64.encodebytes(data).decode(), f"data:image/jpeg;base64,{plain}"):
        assert Image.from_base64(text).data == data
    with pytest.raises(KvfoldError, match="never fetches"):
        Image.from_base64("http://127.0.0.1/a.png")


@given(st.sampled_from(["PNG", "JPEG", "WEBP", "GIF"]), st.integers(0, 400), st.binary(max_size=4), st.booleans())
def test_damage_gives_a_picture_or_a_clear_error(format, at, noise, cut):
    data = picture(0, (20, 20), format)
    with contextlib.suppress(KvfoldError):
        assert Image.of(data[:at] + noise + (b"" if cut else data[at + len(noise) :])).decode().mode == "RGB"
