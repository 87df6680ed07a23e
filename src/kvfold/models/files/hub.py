"""The Hugging Face hub and its cache, through the hub's own client, which is imported only when it is needed."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kvfold.errors import KvfoldError

Progress = Callable[[str, int, int], None]  # (stage, done, total)


def download(repo: str, revision: str | None, sizes: dict[str, int], progress: Progress | None) -> list[Path]:
    """Fetch files, given with their sizes, into the cache. All come from one commit, even if `main` moves."""
    from huggingface_hub import hf_hub_download

    paths: list[Path] = []
    done, total = 0, sum(sizes.values())
    for name, size in sizes.items():
        bar = reporting_bar(progress, done, total)
        with hub_errors(repo):
            paths.append(Path(hf_hub_download(repo, name, revision=revision, tqdm_class=bar)))
        done, revision = done + size, paths[-1].parents[name.count("/")].name
    if progress is not None and sizes:
        progress("download", total, total)
    return paths


def list_files(repo: str, revision: str | None) -> dict[str, int]:
    from huggingface_hub import RepoFile, list_repo_tree

    with hub_errors(repo):
        entries = list_repo_tree(repo, revision=revision, recursive=True)
        return {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}


@contextmanager
def hub_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except KvfoldError:
        raise
    except Exception as error:  # the client passes on the errors of whichever HTTP library its version uses
        # It reports most failures as a missing local file, with what really happened as the cause.
        cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
        reason = " ".join(str(cause).split())
        raise KvfoldError(f"{repo} is not a folder, and cannot be fetched from the hub: {reason}") from error


def reporting_bar(progress: Progress | None, before: int, total: int) -> Any:
    """The hub's client reports only to a tqdm class, so give it one that calls `progress` and draws nothing."""
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        furthest = 0  # a file can have two bars: for bytes received, and for bytes written

        def __init__(self, **options: Any) -> None:
            counts = {"total": options.get("total"), "initial": options.get("initial", 0)}
            super().__init__(file=io.StringIO(), **counts)  # type: ignore[no-untyped-call]

        def display(self, *_: object, **__: object) -> None:
            Bar.furthest = max(Bar.furthest, int(self.n))
            if progress is not None and before + Bar.furthest < total:
                progress("download", before + Bar.furthest, total)

    return Bar
