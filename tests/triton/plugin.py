"""A pytest plugin for runs with KVFOLD_BACKEND=triton: it shares tests among processes, and speeds the interpreter."""

import dataclasses

import triton
from triton.runtime import interpreter


def pytest_addoption(parser):
    parser.addoption("--share", default="0/1", metavar="I/N", help="run every Nth test, starting from the Ith")


def pytest_collection_modifyitems(config, items):
    first, step = map(int, config.getoption("share").split("/"))
    items[:] = items[first::step]


def pytest_configure():
    """Nearly half of the interpreter's time goes into two things that change no result."""
    if triton.knobs.runtime.interpret:
        # Each call of a helper patches all of triton.language again, as the kernel's launch has just done.
        interpreter.InterpretedFunction.__call__ = lambda self, *args, **kwargs: self.rewrite()(*args, **kwargs)
        # Each integer sum is repeated in 64 bits, for an assertion that is off outside debug mode.
        builder = interpreter.interpreter_builder
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
