"""`kvfold info`."""

import platform
from importlib.metadata import version

from kvfold import __version__
from kvfold.cache.sizes import available_memory, format_size
from kvfold.cli.options import Device, Threads, default_kv_dir


def info(device: Device = "auto", threads: Threads = None) -> None:
    """Show the CPU path, the threads and the versions in use."""
    from kvfold.kernels import get_backend
    from kvfold.kernels.cpu import supported_isas

    backend = get_backend(device, threads)
    facts = {
        "kvfold": __version__,
        "back end": backend.name,
        "path": backend.path,
        "CPU paths": ", ".join(supported_isas()),
        "threads": backend.threads,
        "free memory": format_size(available_memory()),
        "disk cache": default_kv_dir(),
        "system": platform.platform(),
        "python": platform.python_version(),
        **{package: version(package) for package in ("torch", "transformers")},
    }
    for name, value in facts.items():
        print(f"{name:<14}{value}")
