"""Optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager

from kvfold.errors import KvfoldError


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a missing module, imported inside the block, into an error that gives the command to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise KvfoldError(
            f"{error.name} is not installed: run `pip install '.[{extra}]'` in kvfold's source folder"
        ) from error
