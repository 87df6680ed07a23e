"""Asking which of this machine's models to chat with."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from kvfold.cache.sizes import format_size
from kvfold.cli.options import DEFAULT_MODEL
from kvfold.cli.terminal import note
from kvfold.errors import KvfoldError

if TYPE_CHECKING:
    from kvfold.models.files.installed import Installed


def choose_model(read: Callable[[str], str | None]) -> str | None:
    """Nothing is asked if there is only the default to choose. None means that the person left."""
    from kvfold.models.files.installed import installed_models

    note("[looking for models on this machine]")
    models = [model for model in installed_models() if _can_chat(model)]
    if not (names := [model.name for model in models]) or names == [DEFAULT_MODEL]:
        return DEFAULT_MODEL
    width = max(map(len, names))
    for number, model in enumerate(models, 1):
        note(f"{number:>3}  {model.name:<{width}}  {format_size(model.bytes):>8}  {model.source}")
    choices = {str(number): name for number, name in enumerate(names, 1)}
    while True:
        note("Which model? Type its number, or a part of its name.")
        if (typed := read("")) is None or (typed := typed.strip()) == "/exit":
            return None
        named = [name for name in names if typed == name] or [name for name in names if typed.lower() in name.lower()]
        if typed in choices or (len(named) == 1 and not typed.isdecimal()):
            return choices.get(typed) or named[0]


def _can_chat(model: "Installed") -> bool:
    from kvfold.models.files.encoder import plan_encoder

    with suppress(KvfoldError, OSError):
        return plan_encoder(model.open()) is None and model.problem() is None
    return False
