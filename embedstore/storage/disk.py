"""Reads, writes and locks files on local and network file systems."""

import fcntl
import glob
import os
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_ISDIR
from typing import BinaryIO

from embedstore.errors import EmbedstoreError, Locked, first_line
from embedstore.storage.interface import A, B, Entry, Lock, PathFilter, Unlisted, is_hidden

# The name of a file while it is being written. It starts with a dot, because pyarrow skips such files. DuckDB does
# not, so the name also does not end in .parquet.
TEMPORARY_NAME = ".embedstore-{}.tmp"
CHANGE_TIME = re.compile(r"\+\d+")  # in the version of a source's file
ICLOUD_STUB = "an iCloud stub: download the file in Finder"
ICLOUD_SUFFIX = ".icloud"


class NotDownloaded(FileNotFoundError):
    """A file is only in iCloud, and a stub lies in its place."""

    def __init__(self) -> None:
        super().__init__(ICLOUD_STUB)


class Disk:
    """Implements `Storage` for paths.

    A file's version is its modification time in nanoseconds. `walk` and `stat_source` add `+` and its change time,
    which no program can set back. A store's own files go without that, so that a copied store keeps its indexes.
    """

    def absolute(self, location: str) -> str:
        path = Path(location).expanduser()
        if path.is_dir():
            return path.resolve().as_posix()
        # A file keeps its name even if it is a link: Hugging Face's cache links train.parquet to a bare digest.
        return (path.parent.resolve() / path.name).as_posix()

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

    def stat_source(self, uri: str) -> Entry:
        """Returns a file's entry as `walk` does, with the change time in its version."""
        try:
            return source_entry(uri, os.stat(uri))
        except FileNotFoundError:
            folder, _, name = uri.rpartition("/")
            if os.path.exists(f"{folder}/.{name}{ICLOUD_SUFFIX}"):
                raise NotDownloaded from None
            raise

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
        for name in sorted(os.listdir(folder)):
            if is_hidden(name):
                continue
            path = f"{folder}/{name}"
            try:
                entries.append(self.stat(path))
            except FileNotFoundError:
                # A writer has just removed the file, unless it is a link to a disk that is not there.
                if os.path.islink(path):
                    raise
        return entries

    def walk(self, root: str, path_filter: PathFilter) -> Iterator[Entry | Unlisted]:
        """Walks the folders depth first, in order of name. It follows links to folders that it would not reach."""
        pending = [root]  # a stack
        walked_roots = [Path(root)]  # the root, and the target of each link that was followed
        while pending:
            folder = pending.pop()
            subfolders: list[str] = []
            try:
                yield from _scan_folder(folder, path_filter, subfolders)
            except OSError as error:
                yield Unlisted(folder, error)
            pending.extend(reversed(_folders_to_enter(subfolders, walked_roots)))

    def map(self, request: Callable[[A], B], arguments: Sequence[A]) -> list[B]:
        return [request(argument) for argument in arguments]

    @contextmanager
    def writing(self, uri: str) -> Iterator[BinaryIO]:
        """Yields a temporary file in the target's folder, and renames it to `uri` when the block ends."""
        target = Path(uri)
        temporary = target.with_name(TEMPORARY_NAME.format(uuid.uuid4().hex))
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with _create_locked(temporary) as file:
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
        """Writes a file unless it exists, and returns whether it did.

        It holds a lock on the folder meanwhile. A hard link would need no lock, but exFAT and many network disks have
        no hard links.
        """
        import filelock

        folder = os.path.dirname(uri)
        try:
            held_lock = filelock.FileLock(f"{folder}/.lock", thread_local=False).acquire(poll_interval=0.005)
        except OSError as error:
            raise EmbedstoreError(f"Cannot write in {folder}: {first_line(error)}.") from error
        with held_lock:
            if self.exists(uri):
                return False
            self.publish(uri, data)
        return True

    def remove(self, uri: str) -> None:
        Path(uri).unlink(missing_ok=True)

    def publish(self, uri: str, data: bytes | memoryview) -> None:
        """Replaces or creates a file atomically."""
        with self.writing(uri) as file:
            file.write(data)

    @contextmanager
    def lock(self, root: str, folders: Sequence[str]) -> Iterator[Lock]:
        """Takes the kernel's lock on `root`, and removes what killed writers left in `folders`.

        The kernel releases the lock when its process ends, however that happens.
        """
        import filelock

        try:
            held_lock = filelock.FileLock(f"{root}/.lock", thread_local=False).acquire(blocking=False)
        except filelock.Timeout:
            raise Locked(root) from None
        except OSError as error:
            raise EmbedstoreError(f"Cannot write in {root}: {first_line(error)}.") from error
        with held_lock:
            sweep(*folders)
            yield self


def without_change_time(version: str) -> str:
    """Returns the version of a source's file, or of a container's member, less the change time."""
    return CHANGE_TIME.sub("", version, count=1)


def name_behind_stub(name: str) -> str | None:
    """Returns `a.jpg` for its iCloud stub `.a.jpg.icloud`, and None for any other name or for a hidden file's stub."""
    if not name.startswith(".") or name.startswith(("..", "._")) or not name.endswith(ICLOUD_SUFFIX):
        return None
    return name[1 : -len(ICLOUD_SUFFIX)] or None


def source_entry(uri: str, stat: os.stat_result) -> Entry:
    """Returns the entry of a source's file, whose version has its change time."""
    return uri, stat.st_size, f"{stat.st_mtime_ns}+{stat.st_ctime_ns}"


def sweep(*folders: str | Path) -> list[Path]:
    """Removes the temporary files of writers that were killed, and returns all the temporary files that it saw.

    A live writer holds a lock on its temporary file, so that file stays.
    """
    temporaries: list[Path] = []
    for folder in folders:
        temporaries.extend(Path(folder).glob(TEMPORARY_NAME.format("*")))
    for temporary in temporaries:
        with suppress(OSError), temporary.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            temporary.unlink()
    return temporaries


def _create_locked(temporary: Path) -> BinaryIO:
    """Opens a new file for writing, and locks it so that `sweep` leaves it alone."""
    while True:
        file = temporary.open("wb")
        with suppress(OSError):  # on a file system without locks, nothing is swept either
            fcntl.flock(file, fcntl.LOCK_EX)
        if temporary.exists():
            return file
        file.close()  # it was swept before it was locked, so try again


def _scan_folder(folder: str, path_filter: PathFilter, subfolders: list[str]) -> Iterator[Entry | Unlisted]:
    """Yields the files of one folder that pass the filter, and appends the folders that pass it to `subfolders`."""
    wants = path_filter.wants
    prefix = f"{folder.rstrip('/')}/"
    # With a descriptor, the kernel does not look up the whole path again for each file.
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with os.scandir(descriptor) as entries:
            for entry in entries:
                name = entry.name
                try:
                    if entry.is_file():  # and not a pipe, which would block its reader for ever
                        if name[0] != "." and wants(name):
                            yield source_entry(prefix + name, entry.stat())
                        elif name[0] == ".":
                            yield from _evicted_file(prefix, name, path_filter)
                    elif S_ISDIR(entry.stat().st_mode) and path_filter.enters(prefix + name):
                        subfolders.append(prefix + name)
                except OSError as error:
                    if name[0] != "." and wants(name):
                        yield Unlisted(prefix + name, error)
    finally:
        os.close(descriptor)


def _evicted_file(prefix: str, hidden_name: str, path_filter: PathFilter) -> Iterator[Unlisted]:
    """Yields the file that a dot file stands in for, if it is an iCloud stub and that file is missing."""
    name = name_behind_stub(hidden_name)
    if name and not os.path.lexists(prefix + name) and path_filter.wants(name):
        yield Unlisted(prefix + name, NotDownloaded())


def _folders_to_enter(subfolders: list[str], walked_roots: list[Path]) -> list[str]:
    """Returns the subfolders in order of name, without the links that would make a walk repeat itself or loop.

    Such a link leads inside or above one of `walked_roots`. The target of any other link is appended to that list.
    """
    folders = []
    for folder in sorted(subfolders):
        if os.path.islink(folder):
            target = Path(folder).resolve()
            if any(target.is_relative_to(root) or root.is_relative_to(target) for root in walked_roots):
                continue
            walked_roots.append(target)
        folders.append(folder)
    return folders
