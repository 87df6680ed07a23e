"""`kvfold cache`."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated

from typer import Argument, Option

from kvfold.cache.folder import Namespace, clear, list_namespaces
from kvfold.cache.sizes import format_size
from kvfold.cli.options import KvDir, default_kv_dir
from kvfold.cli.report import Json, print_json, print_table
from kvfold.cli.terminal import printable
from kvfold.errors import KvfoldError

_SHOWN = ("model", "weights", "kv", "path")


class Action(StrEnum):
    LIST = "list"
    CLEAR = "clear"


def cache(
    action: Annotated[Action, Argument(help="Show what is stored, or remove it.")] = Action.LIST,
    model: Annotated[str | None, Option("--model", "-m", metavar="NAME", help="Only this model's pages.")] = None,
    kv_dir: KvDir = None,
    json: Json = False,
) -> None:
    """List or clear the prefixes that are kept on disk."""
    root = (kv_dir or default_kv_dir()).expanduser()
    if root.exists() and not root.is_dir():
        raise KvfoldError(f"--kv-dir {root} is not a folder")
    namespaces = list_namespaces(root)
    if model is not None:
        # Pages give prompts away and can be computed again, so those that may be this model's are cleared too.
        namespaces = [
            namespace
            for namespace in namespaces
            if namespace.is_of(model) or (namespace.anonymous and action is Action.CLEAR)
        ]
    if action is Action.CLEAR:
        for namespace in namespaces:
            clear(namespace)
    pages, total = sum(namespace.pages for namespace in namespaces), sum(namespace.bytes for namespace in namespaces)
    snapshots = sum(namespace.snapshots for namespace in namespaces)
    stored = f"{pages:,} pages" + (f" and {snapshots:,} snapshots" if snapshots else "") + f" ({format_size(total)})"
    if json:
        models = [_describe(namespace) for namespace in namespaces]
        print_json(kv_dir=str(root), pages=pages, snapshots=snapshots, bytes=total, models=models)
    elif action is Action.CLEAR:
        print(f"Removed {stored} from {printable(str(root))}")
        if model is not None and (doubtful := sum(namespace.pages for namespace in namespaces if namespace.anonymous)):
            print(f"{doubtful:,} of the pages may have been another model's: their about.json was damaged")
    else:
        if filled := [namespace for namespace in namespaces if namespace.pages or namespace.snapshots]:
            print_table([*_SHOWN, "pages", "snapshots", "size", "last used"], map(_cells, filled), labels=len(_SHOWN))
            print()
        print(f"{stored} in {printable(str(root))}")


def _describe(namespace: Namespace) -> dict[str, object]:
    about = {name: namespace.about.get(name) for name in _SHOWN}
    return about | {
        "pages": namespace.pages,
        "snapshots": namespace.snapshots,
        "bytes": namespace.bytes,
        "last_used": namespace.last_used,
    }


def _cells(namespace: Namespace) -> list[str]:
    about = (printable(str(namespace.about.get(name, "?"))) for name in _SHOWN)
    used = f"{datetime.fromtimestamp(namespace.last_used):%Y-%m-%d %H:%M}"
    return [*about, f"{namespace.pages:,}", f"{namespace.snapshots:,}", format_size(namespace.bytes), used]
