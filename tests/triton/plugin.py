"""A pytest plugin for runs with KVFOLD_BACKEND=triton: it shares tests among processes, and speeds the interpreter."""

import dataclasses
from types import SimpleNamespace

import triton
from triton.runtime import interpreter


def pytest_addoption(parser):
    parser.addoption("--share", default="0/1", metavar="I/N", help="run every Nth test, starting from the Ith")


def pytest_collection_modifyitems(config, items):
    first, step = map(int, config.getoption("share").split("/"))
    items[:] = items[first::step]


def pytest_configure():
    """Half of the interpreter's time goes into two things that change no result."""
    if not triton.knobs.runtime.interpret:
        return
    # Each launch, and each call of a helper, patches all of triton.language. Once for each module is enough.
    patch, patched = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_once
    # Each integer sum is repeated in 64 bits, for an assertion that is off outside debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
