"""Triton decides on the interpreter when it is imported, so tests that run kernels get a process of their own."""

import os

_RUNS_KERNELS = os.environ.get("KVFOLD_BACKEND") == "triton"

collect_ignore_glob = ["test_*.py"] if _RUNS_KERNELS else ["running"]
