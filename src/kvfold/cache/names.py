"""What a sequence leaves in the cache is named by a hash of every token before it, and found again by that name."""

import hashlib
import struct
from bisect import bisect_left
from collections.abc import Sequence

from kvfold.cache.folder import BRANCH_SUFFIX, IMAGE_SUFFIX, PAGE_SUFFIX, SNAPSHOT_SUFFIX
from kvfold.formats.catalog import PAGE

_PAGE_TOKENS = struct.Struct(f"<{PAGE}I")
_STEM = 34  # bytes of a hash and a group's index


class Names:
    """The names along `tokens`, which may grow. `group` is an index into the pool's groups."""

    def __init__(self, tokens: Sequence[int], salt: str, images: Sequence[tuple[int, bytes]] = ()) -> None:
        """`images` has the first position and the digest of each, since their tokens are all alike."""
        self._tokens, self.images = tokens, images
        self._hashes = [hashlib.sha256(salt.encode("utf-8", "surrogatepass")).digest()]

    def hash(self, pages: int) -> bytes:
        """Of the salt and the first `pages` pages of tokens."""
        for page in range(len(self._hashes) - 1, pages):
            tokens = _PAGE_TOKENS.pack(*self._tokens[page * PAGE : (page + 1) * PAGE])
            tokens += b"".join(bytes([at % PAGE]) + digest for at, digest in self.images if at // PAGE == page)
            self._hashes.append(hashlib.sha256(self._hashes[-1] + tokens).digest())
        return self._hashes[pages]

    def page(self, page: int, group: int) -> bytes:
        return self._stem(page + 1, group)

    def open_copy(self, page: int, group: int) -> bytes:
        """Of a packed page's f16 form, which stays in memory."""
        return self.page(page, group) + b".open"

    def snapshot(self, pages: int, group: int) -> bytes:
        """Of the state after `pages` pages."""
        return self._stem(pages, group) + SNAPSHOT_SUFFIX.encode()

    def branch(self, pages: int, group: int) -> bytes:
        """Of the mark which says that prompts branch at that snapshot."""
        return self._stem(pages, group) + BRANCH_SUFFIX.encode()

    def image(self, digest: bytes) -> bytes:
        """Of an image's rows, which are the same wherever it comes."""
        return hashlib.sha256(self.hash(0) + digest).digest() + bytes(2) + IMAGE_SUFFIX.encode()

    def common_pages(self, other: "Names", limit: int) -> int:
        """How many pages two sequences have in common, up to `limit`."""
        limit = min(limit, len(self._tokens) // PAGE, len(other._tokens) // PAGE)
        return bisect_left(range(1, limit + 1), True, key=lambda pages: self.hash(pages) != other.hash(pages))

    def _stem(self, pages: int, group: int) -> bytes:
        return self.hash(pages) + group.to_bytes(2, "little")


def file_name(name: bytes) -> str:
    return name[:_STEM].hex() + (name[_STEM:].decode() or PAGE_SUFFIX)
