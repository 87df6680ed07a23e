"""Pins everything that users may rely on. A line of `public.txt` goes or changes only with a step in the changelog.

After adding to the public surface, rewrite it with `python -m tests.test_public`.
"""

import dataclasses
import enum
import inspect
from pathlib import Path

import typer

import kvfold
from kvfold.cli import app
from kvfold.engine.options import ChatOptions, GenerateOptions
from kvfold.engine.results import Stats, Timings, TokenLogprob
from kvfold.server.apis import ROUTES
from kvfold.server.app import create_app
from kvfold.server.options import ServerOptions
from kvfold.server.replicas import application

PINNED = Path(__file__).with_name("public.txt")
# Every other member of an exported class is public, so a new one has to be pinned or be listed here.
INTERNAL = {"kvfold.LLM.engine", "kvfold.KvfoldError.spell"}


def describe_call(name, function):
    yield f"{name}()"
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for index, parameter in enumerate(parameters):
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            continue
        place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"position {index}"
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{name}({parameter.name}{default}) {place}"


def describe(name, thing):
    if isinstance(thing, enum.EnumType):
        yield from (f"{name}.{member}" for member in thing.__members__)
    elif inspect.isclass(thing):
        yield name
        if dataclasses.is_dataclass(thing):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(thing) if field.name[0] != "_")
        if inspect.isfunction(thing.__init__) and thing.__module__ != Stats.__module__:  # results are only read
            yield from describe_call(name, thing.__init__)
        for member in dir(thing):
            owner = next(base for base in thing.__mro__ if member in vars(base))
            if owner.__module__.startswith("kvfold") and member[0] != "_" and f"{name}.{member}" not in INTERNAL:
                value = getattr(thing, member)
                yield from describe_call(f"{name}.{member}", value) if callable(value) else [f"{name}.{member}"]
    elif callable(thing):
        yield from describe_call(name, thing)
    else:
        yield f"{name} = {thing!r}"


def describe_command(name, command):
    yield name
    for parameter in command.params:
        yield from (f"{name} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))
    for word, inner in getattr(command, "commands", {}).items():
        yield from describe_command(f"{name} {word}", inner)


def surface():
    for module in (kvfold, kvfold.ops, kvfold.export):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    for result in (Stats, Timings, TokenLogprob):
        yield from describe(result.__name__, result)
    yield from (f"generation option {name}" for name in GenerateOptions.__annotations__)
    yield from (f"chat option {name}" for name in ChatOptions.__annotations__.keys() - GenerateOptions.__annotations__)
    yield from describe_call("kvfold.server.replicas:application", application)
    yield from describe_command("$ kvfold", typer.main.get_command(app))
    for route in create_app(None, ServerOptions()).routes:
        yield from (f"{method} {route.path}" for method in route.methods if not route.path.startswith("/page/"))
    for schema in ROUTES.values():
        yield from (f"{schema.__name__} field {name}" for name in schema.model_fields)


def test_the_public_surface_is_as_pinned():
    now, pinned = set(surface()), set(PINNED.read_text().splitlines())
    assert not pinned - now, "these would break users' programs"
    assert not now - pinned, "these become public for good: if that is meant, pin them"


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(set(surface()))))
