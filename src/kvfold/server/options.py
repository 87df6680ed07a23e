"""The front's options."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kvfold.errors import KvfoldError

API_KEY_VARIABLE = "KVFOLD_API_KEY"
DRAIN_SECONDS = 120  # how long a stopping server waits for its requests


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    api_key: str | None = field(default=None, repr=False)
    cors_origins: Sequence[str] = ()
    max_requests: int = 256  # running or waiting

    def __post_init__(self) -> None:
        if self.api_key is not None and (not self.api_key or self.api_key != self.api_key.strip()):
            raise KvfoldError("the API key is empty, or has white space at one end")
        if isinstance(self.cors_origins, str):
            raise KvfoldError("cors_origins must be a list of origins")
        if type(self.max_requests) is not int or self.max_requests < 1:
            raise KvfoldError(f"max_requests must be a whole number of at least 1, not {self.max_requests!r}")
