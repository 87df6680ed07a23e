"""Whether documents fit the context, and which of them take the room when they do not."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import ceil
from typing import TYPE_CHECKING

from kvfold.cli.options import LlmOptions
from kvfold.cli.terminal import progress_bars, shares
from kvfold.conversation.document import Document
from kvfold.errors import ContextLengthError

if TYPE_CHECKING:
    from kvfold.models import Tokenizer

_QUICK_CHARACTERS = 1 << 18  # a fraction of a second to tokenize


def check_before_loading(documents: Sequence[Document], options: LlmOptions) -> None:
    """Refuse documents that cannot fit, before any weights are downloaded or read."""
    if not documents:
        return
    from kvfold.models import load_tokenizer, open_files, read_spec

    with progress_bars() as progress:
        files = open_files(options.model, options.revision, progress)
        limit = options.max_context or read_spec(files).max_context
        # A token is at least a byte, so a short text need not wait for the tokenizer.
        if not 0 < limit <= sum(len(document.text.encode()) for document in documents):
            return
        tokenizer = load_tokenizer(files)
    if tokenizer is not None:
        least, sizes, exact = _measure(documents, tokenizer, max(_QUICK_CHARACTERS, 8 * limit))
        if least >= limit:
            tokens = sum(count for _, count in sizes)
            total = f"{tokens:,}" if exact else f"about {round(tokens, 2 - len(str(tokens))):,}"
            raise ContextLengthError(
                f"the documents have {total} tokens, and the context is {limit:,}: {shares(sizes)}"
            )


@contextmanager
def with_shares(documents: Sequence[Document], tokenizer: "Tokenizer") -> Iterator[None]:
    """To an error about a prompt's length, add each document's share."""
    try:
        yield
    except ContextLengthError as error:
        if not documents:
            raise
        _, sizes, exact = _measure(documents, tokenizer, _QUICK_CHARACTERS)
        sharing = f"; the documents' tokens{'' if exact else ', roughly'}: {shares(sizes)}"
        raise ContextLengthError(*error.args, sharing, lengths=error.lengths) from error


def _measure(
    documents: Sequence[Document], tokenizer: "Tokenizer", characters: int
) -> tuple[int, list[tuple[str, int]], bool]:
    """The tokens that were counted, each document's tokens, and whether that is all of them.

    Of more than `characters`, the same part of each document is counted, and stands for the rest.
    """
    part = min(1, characters / max(1, sum(len(document.text) for document in documents)))
    least, sizes = 0, []
    for document in documents:
        text = document.text.rstrip()
        sample = text[: ceil(part * len(text))]
        count = len(tokenizer.encode(sample, add_special_tokens=False))
        least += count
        sizes.append((document.name, round(count * len(text) / max(1, len(sample)))))
    return least, sizes, part == 1
