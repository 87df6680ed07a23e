"""The Hugging Face hub and its cache, through the hub's own client, which is imported only when it is needed."""

import glob
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from kvfold.errors import KvfoldError
from kvfold.models.progress import Progress

_OFFLINE = ContextVar("offline", default=False)


def without_host(name: str) -> str:
    """`hf.co/owner/repo`, which model pages give for Ollama, is `owner/repo`."""
    return re.sub(r"^(https://)?(hf|huggingface)\.co/", "", name)


def cached_repos() -> list[str]:
    from huggingface_hub import constants

    folders = Path(constants.HF_HUB_CACHE).glob("models--*")
    return [folder.name.removeprefix("models--").replace("--", "/") for folder in folders]


def all_snapshots(repo: str) -> list[Path]:
    """A repository's folders in the cache, one for each commit, from the most recently changed."""
    folders = filter(Path.is_dir, _repo_folder(repo).glob("snapshots/*"))
    return sorted(folders, key=lambda folder: folder.stat().st_mtime_ns, reverse=True)


def snapshots(repo: str, revision: str | None) -> list[Path]:
    """Those in which to look for a revision's files, in order.

    The client knows only the commit that `main` was last seen at. Fetching one more file can move that, and would hide
    all the others, so with no revision the commits that no other branch or tag names count too.
    """
    root = _repo_folder(repo) / "refs"
    with hub_errors(repo, online=False):
        refs = {ref.relative_to(root).as_posix(): ref.read_text().strip() for ref in root.rglob("*") if ref.is_file()}
    commit, folders = refs.get(revision or "main", revision), all_snapshots(repo)
    earlier = [each for each in folders if each.name not in refs.values()] if commit and revision is None else []
    return [each for each in folders if each.name == commit] + earlier


def _repo_folder(repo: str) -> Path:
    """The client finds a cached file only by its whole name and its commit, so follow the cache's documented layout."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")


def files_in(snapshot: Path) -> list[str]:
    return [file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file()]


def known_files(repo: str, commit: str, cached: str) -> dict[str, int] | None:
    """As `list_files`, but the hub is asked only once for a commit. None if it never was, and is out of reach.

    The client keeps the list when it downloads a snapshot, so it is asked for one of a file that is `cached` already.
    """
    from huggingface_hub import get_cached_repo_tree, snapshot_download
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    with suppress(CachedRepoTreeNotFoundError):
        return {file.path: file.size for file in get_cached_repo_tree(repo, revision=commit)}
    with suppress(KvfoldError), hub_errors(repo):
        bar = reporting_bar(None, 0, 0)
        snapshot_download(repo, revision=commit, allow_patterns=glob.escape(cached), tqdm_class=bar)
        return {file.path: file.size for file in get_cached_repo_tree(repo, revision=commit)}
    return None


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
def offline() -> Iterator[None]:
    """Inside this, a file that the cache lacks is an error, and is never downloaded."""
    before = _OFFLINE.set(True)
    try:
        yield
    finally:
        _OFFLINE.reset(before)


@contextmanager
def hub_errors(repo: str, *, online: bool = True) -> Iterator[None]:
    if online and _OFFLINE.get():
        raise KvfoldError(f"{repo} is not all on disk: `kvfold pull` fetches a model from the hub")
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
