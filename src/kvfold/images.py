"""An image in a chat: the bytes of its file, and the picture that a person would see in them."""

import base64
import hashlib
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

from kvfold.errors import KvfoldError

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

MAX_BYTES, MAX_PIXELS = 64 << 20, 1 << 26
_SIGNATURES = re.compile(rb"\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP", re.DOTALL)


@dataclass(frozen=True)
class Image:
    data: bytes = field(repr=False, compare=False)
    digest: bytes

    @classmethod
    def of(cls, data: bytes) -> Self:
        if not is_image(data):
            raise KvfoldError("an image must be a PNG, a JPEG, a WebP or a GIF")
        if len(data) > MAX_BYTES:
            raise KvfoldError(f"an image's file is over the limit of {MAX_BYTES:,} bytes")
        return cls(data, hashlib.sha256(data).digest())

    @classmethod
    def from_base64(cls, text: str) -> Self:
        """Bare, or as a `data:` URL."""
        digits = "".join((text.partition(";base64,")[2] if text.startswith("data:") else text).split()).rstrip("=")
        try:
            data = base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
        except ValueError:
            raise KvfoldError(
                "an image must be given as base64 data: kvfold never fetches a URL or opens a path"
            ) from None
        return cls.of(data)

    def decode(self) -> "Picture":
        """In RGB, upright, on white where it is transparent. Of an animation, the first frame."""
        from PIL import Image as pillow
        from PIL import ImageOps

        with _decoding(), pillow.open(io.BytesIO(self.data), formats=("PNG", "JPEG", "WEBP", "GIF")) as opened:
            if opened.width * opened.height > MAX_PIXELS:
                raise KvfoldError(
                    f"an image has {opened.width:,} by {opened.height:,} pixels; the limit is {MAX_PIXELS:,}"
                )
            return _as_seen(ImageOps.exif_transpose(opened))


def is_image(start: bytes) -> bool:
    return _SIGNATURES.match(start) is not None


@contextmanager
def _decoding() -> Iterator[None]:
    from PIL.Image import DecompressionBombError, DecompressionBombWarning

    warnings.simplefilter("ignore", DecompressionBombWarning)  # our own limit is lower
    try:
        yield
    except DecompressionBombError:
        raise KvfoldError(f"an image has more pixels than the limit of {MAX_PIXELS:,}") from None
    except KvfoldError:
        raise
    except Exception as error:  # a decoder can raise anything
        raise KvfoldError("an image is damaged or cut off") from error


def _as_seen(picture: "Picture") -> "Picture":
    from PIL import Image as pillow

    if picture.mode.startswith("I"):  # 16 bits of grey, which a conversion would clip
        return picture.point(lambda level: level / 257 + 0.5).convert("L").convert("RGB")
    profile, alpha = picture.info.get("icc_profile"), None
    if picture.has_transparency_data:
        alpha = (picture := picture.convert("RGBA")).getchannel("A")
    colours = _in_srgb(picture if picture.mode == "CMYK" else picture.convert("RGB"), profile)
    return colours if alpha is None else pillow.composite(colours, pillow.new("RGB", colours.size, "white"), alpha)


def _in_srgb(picture: "Picture", profile: bytes | None) -> "Picture":
    """A profile that cannot be applied is ignored, as viewers ignore it."""
    from PIL import ImageCms

    try:
        if profile and "sRGB" not in ImageCms.getProfileDescription(
            own := ImageCms.getOpenProfile(io.BytesIO(profile))
        ):
            return ImageCms.profileToProfile(picture, own, ImageCms.createProfile("sRGB"), outputMode="RGB") or picture
    except ImageCms.PyCMSError:
        pass
    return picture.convert("RGB")
