"""Named pages and snapshots on disk, so that prefixes outlive the process.

A file is `_HEADER`, the name, and the bytes of its slot. It appears by a rename, so readers never see half of
one. It is not synced: a file torn by a power cut fails its checksum, and costs only a recomputation.

`folder.py` says where the files lie. A namespace is named by a hash of all that decides a page's bytes besides its
tokens: the weights as loaded, the config, the formats, the back end's arithmetic and the version of the files. A page's
hash is a SHA-256 chain over the salt, all the tokens up to its end, and the digest of any image that starts among them.

Version 1 of a file is this, with little-endian numbers:

    4 bytes     "KVFP"
    4           the version
    8           the size of the data
    4           the CRC-32 of the data
    34          the hash, then the index of the cache group in 2 bytes
    any         the file's suffix, unless it is a page
    the rest    a page: [layers, kv_heads, page bytes], as in `formats/layout.py`. A snapshot: float32 [layers, state],
                in the back end's order. A branch has no data.
"""

import hashlib
import json
import os
import struct
import tempfile
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from kvfold.cache import folder
from kvfold.cache.arena import host_copy
from kvfold.cache.folder import ABOUT, NAMESPACE_DIGITS, PARTIAL_SUFFIX, model_names, names_in, read_about
from kvfold.cache.names import file_name
from kvfold.forks import after_fork, fork_safe_lock

VERSION = 1  # of the files, the names and the layout of a slot
_MAGIC = b"KVFP"
_HEADER = struct.Struct("<4sIQI")  # magic, version, the slot's size, the slot's CRC-32
_MAX_RESCUED = 128 << 20  # bytes of evicted pages that may wait for a slow disk
_PIECE = 4 << 20  # bytes that the writer copies out of the pool at a time, while eviction waits
_READERS = 4  # files that are read at once
_SCANS = 16  # the folder is measured each time this process has written 1/16 of its limit


@dataclass
class _Job:
    slot: Tensor  # of the pool, or a copy once it is rescued
    used: int  # nanoseconds since the epoch
    computed: bool = False  # so any file of that name was not used, and may be damaged
    rescued: bool = False


class _DroppedError(Exception):
    """The slot was given to another use while it was being written."""


class DiskStore:
    """The pages of one `identity`: everything besides the tokens that decides their bytes. `label` is for people.

    Writes happen on a thread of their own, straight from the pool. No failure of the disk is an error.
    """

    def __init__(self, root: Path, identity: Mapping[str, str], label: str, limit: int) -> None:
        about = {"version": VERSION, **identity}
        self._root, self._limit = root, limit
        self._namespace = (
            root / hashlib.sha256(json.dumps(about, sort_keys=True).encode()).hexdigest()[:NAMESPACE_DIGITS]
        )
        self._about, self._label, self._names = about, label, model_names(label)
        self._writer: ThreadPoolExecutor | None = ThreadPoolExecutor(1, "kvfold-disk")  # Python waits for it at exit
        self._lock = fork_safe_lock()  # for `_jobs` and `_rescued`
        self._jobs: dict[bytes, _Job] = {}
        self._rescued = 0
        self._allowance = 0  # bytes that may be written before the folder is measured again
        self._warned: set[str] = set()
        self._usable = True
        after_fork(self, DiskStore._leave_parent)
        try:
            self._prepare()
        except OSError as error:
            self._usable = False
            self._warn("open", f"cannot use {root} for the disk cache, so nothing is kept there: {error}")

    def __contains__(self, name: bytes) -> bool:
        return self._usable and os.path.isfile(self._path(name))

    def read(self, name: bytes, slot: Tensor) -> bool:
        """Fill a slot from disk. If that fails, the slot's bytes are undefined and the file is removed."""
        path = self._path(name)
        host = slot if slot.is_cpu else torch.empty_like(slot, device="cpu")
        data = host.numpy()
        try:
            with open(path, "rb") as file:
                header = file.read(_HEADER.size + len(name))
                size = checksum = 0
                for piece in [data] if data.flags.c_contiguous else data:
                    size += file.readinto(piece.data)
                    checksum = zlib.crc32(piece.data, checksum)
                if size == data.nbytes and not file.read(1) and header == _header(name, size, checksum):
                    if host is not slot:
                        slot.copy_(host)
                    return True
            cause = "it is damaged"
        except FileNotFoundError:  # another process has just trimmed or cleared it
            return False
        except OSError as error:
            cause = str(error.strerror)
        with suppress(OSError):
            os.unlink(path)
        self._warn("read", f"recomputing the cached file {path}: {cause}")
        return False

    def read_all(self, names: Sequence[bytes], slots: Sequence[Tensor]) -> list[bool]:
        """`read` several at once, which keeps the disk busy, and shares out the checksums and the page faults."""
        with suppress(RuntimeError), ThreadPoolExecutor(_READERS, "kvfold-read") as readers:
            return list(readers.map(self.read, names, slots))
        return list(map(self.read, names, slots))  # the main thread has ended, so Python starts no more work

    def keep(self, name: bytes, slot: Tensor, used: int, *, computed: bool = False) -> None:
        """See that a slot is on disk, marked as last used at `used`. Call `rescue` before the slot changes."""
        if self._usable:
            with self._lock:
                job = self._jobs.setdefault(name, _Job(slot, used))
                job.used, job.computed = used, job.computed or computed
            self._submit(lambda: self._store(name))

    def touch(self, name: bytes, used: int) -> None:
        """Mark a file as last used at `used`, if it is there."""
        if self._usable:
            self._submit(lambda: self._stamp(name, used))

    def discard(self, name: bytes) -> None:
        """Remove a file, or call off its writing."""
        if self._usable:
            with self._lock:
                self._end_job(name)
            self._submit(lambda: Path(self._path(name)).unlink(missing_ok=True))

    def rescue(self, name: bytes) -> None:
        """Copy a slot that is being evicted before its turn to be written. If the disk is far behind, drop it."""
        with self._lock:
            job = self._jobs.get(name)
            if job is None or job.rescued:
                return
            if self._rescued + job.slot.nbytes <= _MAX_RESCUED:
                job.slot, job.rescued = host_copy(job.slot), True
                self._rescued += job.slot.nbytes
            else:
                self._end_job(name)

    def close(self) -> None:
        """Wait until every page is written."""
        if self._writer is not None:
            self._writer.shutdown()

    def _leave_parent(self) -> None:
        """The parent finishes its own jobs. A child writes as it goes, since children often end without clean-up."""
        self._writer, self._jobs, self._rescued = None, {}, 0

    def _submit(self, work: Callable[[], None]) -> None:
        if self._writer is not None:
            with suppress(RuntimeError):  # the main thread has ended, so Python starts no more work, but others go on
                self._writer.submit(self._attempt, work)
                return
        self._attempt(work)

    def _attempt(self, work: Callable[[], None]) -> None:
        try:
            with suppress(_DroppedError):
                work()
        except OSError as error:
            self._warn("write", f"cannot write to the disk cache in {self._root}: {error.strerror}")

    def _store(self, name: bytes) -> None:
        if (job := self._jobs.get(name)) is None:
            return
        try:
            if job.computed or name not in self:
                self._write(name, job)
        finally:
            with self._lock:
                if self._jobs.get(name) is job:
                    self._end_job(name)
        self._stamp(name, job.used)

    def _end_job(self, name: bytes) -> None:
        if (job := self._jobs.pop(name, None)) is not None and job.rescued:
            self._rescued -= job.slot.nbytes

    def _stamp(self, name: bytes, used: int) -> None:
        with suppress(FileNotFoundError):
            os.utime(self._path(name), ns=(used, used))

    def _write(self, name: bytes, job: _Job) -> None:
        start, size, checksum = _HEADER.size + len(name), job.slot.nbytes, 0
        if start + size > self._limit:
            self._warn("small", f"a file of {start + size:,} bytes is over the cap on the folder, so it is not kept")
            return
        self._prepare()  # `kvfold cache clear` may have removed the namespace
        if not self._make_room(start + size):
            self._warn("full", f"the disk that holds {self._root} is nearly full, so the cache is not kept there")
            return
        with self._create(self._path(name)) as file:
            file.seek(start)
            for offset in range(0, size, _PIECE):
                with self._lock:
                    if self._jobs.get(name) is not job:
                        raise _DroppedError
                    piece = host_copy(job.slot.view(-1)[offset : offset + _PIECE]).numpy().data
                file.write(piece)
                checksum = zlib.crc32(piece, checksum)
            file.seek(0)
            file.write(_header(name, size, checksum))

    def _make_room(self, size: int) -> bool:
        """Trim the folder to its limit, or to less if the disk is short of room. False if the file still cannot fit."""
        spare = folder.spare_bytes(self._root)
        if size > min(self._allowance, spare):
            cap = self._limit if spare >= self._limit else min(self._limit, spare + folder.stored_bytes(self._root))
            self._allowance = max(size, cap // _SCANS)
            folder.trim(self._root, cap - self._allowance)
            if size > cap:
                return False
        self._allowance -= size
        return True

    def _prepare(self) -> None:
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._namespace.mkdir(mode=0o700, exist_ok=True)
        status = self._namespace.lstat()
        if status.st_uid != os.getuid():  # whoever owns the namespace could read prompts, or plant pages
            raise PermissionError(0, "it belongs to another user", str(self._namespace))
        if status.st_mode & 0o077:
            self._namespace.chmod(0o700)
        with suppress(OSError):  # pages can be read from a namespace that cannot be written
            self._describe()

    def _describe(self) -> None:
        """Let `kvfold cache` find the namespace by this model's names, and by those of the copies before it."""
        found = read_about(self._namespace)
        if not self._names <= (known := names_in(found)):
            about = {"model": found["model"] if known else self._label, "names": sorted(known | self._names)}
            with self._create(str(self._namespace / ABOUT)) as file:
                file.write(json.dumps(about | self._about, indent=2).encode())

    @contextmanager
    def _create(self, path: str) -> Iterator[BinaryIO]:
        descriptor, partial = tempfile.mkstemp(PARTIAL_SUFFIX, dir=self._namespace)  # readable by the user alone
        try:
            with open(descriptor, "wb") as file:
                yield file
            os.replace(partial, path)
        except Exception:
            Path(partial).unlink(missing_ok=True)
            raise

    def _path(self, name: bytes) -> str:
        return f"{self._namespace}/{file_name(name)}"

    def _warn(self, kind: str, message: str) -> None:
        """Warn of the first failure of each kind: a full disk would otherwise be reported for every page."""
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def last_use(started: int, page: int) -> int:
    """A sequence's later files count as a little older, so that a full folder loses a prefix's end before its start."""
    return started - 1000 * page


def _header(name: bytes, size: int, checksum: int) -> bytes:
    return _HEADER.pack(_MAGIC, VERSION, size, checksum) + name
