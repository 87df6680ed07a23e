"""The server's options: those of the front, and those that say which models it serves."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvfold.cache.sizes import parse_size
from kvfold.errors import KvfoldError, Option
from kvfold.server.hosts import ANY_HOST, host_name

API_KEY_VARIABLE = "KVFOLD_API_KEY"
DRAIN_SECONDS = 120  # how long a stopping server waits for its requests
KEEP_SECONDS = 300  # how long one of several models stays loaded with no requests

_UNITS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20}"
_SPAN = rf"({_NUMBER})({'|'.join(_UNITS)})"


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    api_key: str | None = field(default=None, repr=False)
    cors_origins: Sequence[str] = ()
    allowed_hosts: Sequence[str] = ()  # names that the `Host` header may have, besides localhost and addresses
    max_requests: int = 256  # running or waiting
    think: bool | None = None  # this and the next are for requests that don't say
    thinking_budget: int | None = None
    on_loopback: bool = False  # whether only this machine can reach the server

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


@dataclass(frozen=True, kw_only=True)
class RegistryOptions:
    models: Mapping[str, str]  # from the name that clients use to the one that `LLM` takes
    all: bool = False  # also serve what is installed
    memory: int | str | None = None
    keep_alive: float | str | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)  # of `LLM`, for every model

    def __post_init__(self) -> None:
        if not isinstance(self.all, bool) or not (self.models or self.all):
            raise KvfoldError("name a model to serve, or ask for ", Option("all"))
        if self.memory is not None:
            parse_size(self.memory, "memory")
        if self.arguments.get("revision") is not None and not self.single:
            raise KvfoldError(Option("revision"), " is for one model, so it cannot be given with several")
        try:
            _ = self.keep_seconds
        except ValueError as error:
            raise KvfoldError(Option("keep_alive"), f" {error}, not {self.keep_alive!r}") from None

    @property
    def single(self) -> bool:
        return len(self.models) == 1 and not self.all

    @property
    def keep_seconds(self) -> float:
        if self.keep_alive is None:
            return math.inf if self.single else KEEP_SECONDS
        return duration(self.keep_alive)


def duration(given: object) -> float:
    """Seconds, from a number of them or from a duration as Go writes it. A negative one is for ever."""
    if isinstance(given, str) and re.fullmatch(rf"[-+]?(?:{_NUMBER})", given):
        given = float(given)
    elif isinstance(given, str) and re.fullmatch(rf"[-+]?(?:{_SPAN}){{1,8}}", given):
        seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_SPAN, given))
        given = -seconds if given.startswith("-") else seconds
    if isinstance(given, bool) or not isinstance(given, int | float) or given != given:
        raise ValueError('must be a number of seconds, or a duration such as "5m" or "1h30m"')
    return float(given) if 0 <= given < 2**32 else math.inf
