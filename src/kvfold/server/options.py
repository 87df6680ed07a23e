"""The front's options."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kvfold.errors import KvfoldError, Option
from kvfold.server.hosts import ANY_HOST, host_name

API_KEY_VARIABLE = "KVFOLD_API_KEY"
DRAIN_SECONDS = 120  # how long a stopping server waits for its requests


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    api_key: str | None = field(default=None, repr=False)
    cors_origins: Sequence[str] = ()
    allowed_hosts: Sequence[str] = ()  # names that the `Host` header may have, besides localhost and addresses
    max_requests: int = 256  # running or waiting
    think: bool | None = None  # this and the next are for requests that don't say
    thinking_budget: int | None = None

    def __post_init__(self) -> None:
        if self.api_key is not None and (not self.api_key or self.api_key != self.api_key.strip()):
            raise KvfoldError("the API key is empty, or has white space at one end")
        if isinstance(self.cors_origins, str):
            raise KvfoldError("cors_origins must be a list of origins")
        if type(self.max_requests) is not int or self.max_requests < 1:
            raise KvfoldError(f"max_requests must be a whole number of at least 1, not {self.max_requests!r}")
        if not isinstance(self.allowed_hosts, list | tuple):
            raise KvfoldError("allowed_hosts must be a list of names")
        for host in self.allowed_hosts:
            if host != ANY_HOST and not (isinstance(host, str) and host_name(host)):
                raise KvfoldError(f"an allowed host must be a name such as llm.example.com, or *, not {host!r}")
        if not isinstance(self.think, bool | None):
            raise KvfoldError(Option("think"), f" must be true or false, not {self.think!r}")
        if (budget := self.thinking_budget) is not None and (type(budget) is not int or budget < 0):
            raise KvfoldError(Option("thinking_budget"), f" must be a whole number of at least 0, not {budget!r}")
