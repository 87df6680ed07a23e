"""How slow work is reported."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]  # (stage, done, total)
