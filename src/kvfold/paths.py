"""Paths as people read them."""

import os
from pathlib import Path


def short_path(path: Path) -> str:
    """The whole path, with `~` for the home folder."""
    path, home = Path(os.path.abspath(path)), Path(os.path.expanduser("~"))
    return str("~" / path.relative_to(home) if path.is_relative_to(home) else path)
