"""Local and network file systems."""

import fcntl
import glob
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_ISDIR
from typing import BinaryIO

from embedstore.errors import EmbedstoreError, Locked, first_line
from embedstore.storage.interface import A, B, Entry, Lock, PathFilter, Unlisted, is_hidden

TEMPORARY = ".embedstore-{}.tmp"  # a dot for pyarrow, which skips those; no .parquet for DuckDB, which does not


class Disk:
    def absolute(self, location: str) -> str:
        # A file keeps its own name even if it is a link: Hugging Face's cache links train.parquet to a bare digest.
        path = Path(location).expanduser()
        return (path.resolve() if path.is_dir() else path.parent.resolve() / path.name).as_posix()

    def exists(self, uri: str) -> bool:
        try:
            os.lstat(uri)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def is_folder(self, uri: str) -> bool:
        return os.path.isdir(uri)

    def stat(self, uri: str) -> Entry:
        stat = os.stat(uri)
        return uri, stat.st_size, str(stat.st_mtime_ns)

    def glob(self, pattern: str) -> list[str]:
        return sorted(glob.glob(os.path.expanduser(pattern), recursive=True))

    def open(self, uri: str) -> BinaryIO:
        return open(uri, "rb")

    def read(self, uri: str, limit: int | None = None) -> bytes:
        with open(uri, "rb") as file:
            return file.read(limit)

    def files_in(self, folder: str) -> list[Entry]:
        if not os.path.isdir(folder):
            return []
        entries = []
        for name in sorted(name for name in os.listdir(folder) if not is_hidden(name)):
            try:
                entries.append(self.stat(f"{folder}/{name}"))
            except FileNotFoundError:  # a writer has just removed it, unless it is a link to a disk that is not there
                if os.path.islink(f"{folder}/{name}"):
                    raise
        return entries

    def walk(self, root: str, sieve: PathFilter) -> Iterator[Entry | Unlisted]:
        pending, linked = [root], [Path(root)]
        while pending:
            subfolders: list[str] = []
            try:
                yield from _scan(folder := pending.pop(), sieve, subfolders)
            except OSError as error:
                yield Unlisted(folder, error)
            pending += reversed([sub for sub in sorted(subfolders) if not os.path.islink(sub) or _follow(sub, linked)])

    def map(self, request: Callable[[A], B], arguments: Sequence[A]) -> list[B]:
        return [request(argument) for argument in arguments]

    @contextmanager
    def writing(self, uri: str) -> Iterator[BinaryIO]:
        target = Path(uri)
        temporary = target.with_name(TEMPORARY.format(uuid.uuid4().hex))
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with _held(temporary) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file
                os.replace(temporary, target)
        except OSError as error:
            raise EmbedstoreError(f"Cannot write {uri}: {first_line(error)}. What was saved is intact.") from error
        finally:
            with suppress(OSError):
                temporary.unlink()

    def create(self, uri: str, data: bytes | memoryview) -> bool:
        """Under a lock of the folder's, because exFAT and many network disks have no hard links."""
        import filelock

        folder = os.path.dirname(uri)
        try:
            held = filelock.FileLock(f"{folder}/.lock", thread_local=False).acquire(poll_interval=0.005)
        except OSError as error:
            raise EmbedstoreError(f"Cannot write in {folder}: {first_line(error)}.") from error
        with held:
            if self.exists(uri):
                return False
            self.publish(uri, data)
        return True

    def remove(self, uri: str) -> None:
        Path(uri).unlink(missing_ok=True)

    def publish(self, uri: str, data: bytes | memoryview) -> None:
        with self.writing(uri) as file:
            file.write(data)

    @contextmanager
    def lock(self, root: str, folders: Sequence[str]) -> Iterator[Lock]:
        """The kernel's lock, which ends with its process however that ends."""
        import filelock

        try:
            held = filelock.FileLock(f"{root}/.lock", thread_local=False).acquire(blocking=False)
        except filelock.Timeout:
            raise Locked(root) from None
        except OSError as error:
            raise EmbedstoreError(f"Cannot write in {root}: {first_line(error)}.") from error
        with held:
            sweep(*folders)
            yield self


def sweep(*folders: str | Path) -> list[Path]:
    """Remove the temporary files of writers that were killed. A live writer holds a lock on its own."""
    leftovers = [each for folder in folders for each in Path(folder).glob(TEMPORARY.format("*"))]
    for leftover in leftovers:
        with suppress(OSError), leftover.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            leftover.unlink()
    return leftovers


def _held(temporary: Path) -> BinaryIO:
    file = temporary.open("wb")
    with suppress(OSError):  # where there are no locks, nothing is swept either
        fcntl.flock(file, fcntl.LOCK_EX)
    return file if temporary.exists() else _held(temporary)  # it was swept before it was locked


def _scan(folder: str, sieve: PathFilter, subfolders: list[str]) -> Iterator[Entry | Unlisted]:
    """Through a descriptor, so that the kernel does not look up the whole path again for each file."""
    wants = sieve.wants
    prefix, descriptor = f"{folder.rstrip('/')}/", os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with os.scandir(descriptor) as entries:
            for entry in entries:
                name = entry.name
                try:
                    if entry.is_file():  # and not a pipe, which would block its reader for ever
                        if name[0] != "." and wants(name):
                            stat = entry.stat()
                            yield prefix + name, stat.st_size, str(stat.st_mtime_ns)
                    elif S_ISDIR(entry.stat().st_mode) and sieve.enters(prefix + name):
                        subfolders.append(prefix + name)
                except OSError as error:
                    if name[0] != "." and wants(name):
                        yield Unlisted(prefix + name, error)
    finally:
        os.close(descriptor)


def _follow(link: str, walked: list[Path]) -> bool:
    """Whether a linked folder is new ground. One inside, or around, what is walked anyway would repeat or loop."""
    target = Path(link).resolve()
    if any(target.is_relative_to(other) or other.is_relative_to(target) for other in walked):
        return False
    walked.append(target)
    return True
