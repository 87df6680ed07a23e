"""The library's errors name its keywords, such as `kv_memory`. On the command line they are spelled as flags."""

from kvfold.errors import KvfoldError, Option


def with_flags(error: Exception) -> str:
    return error.spell(_as_flag) if isinstance(error, KvfoldError) else str(error)


def _as_flag(part: str) -> str:
    if not isinstance(part, Option):
        return part
    flag = f"--{part.name.replace('_', '-')}"
    return flag if part.value is None else f"{flag} {part.value}"
