"""What is left out of a source: folders that hold a system's own copies of images, and what the user excludes."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from pathspec import GitIgnoreSpec

from embedstore.errors import EmbedstoreError
from embedstore.formats.store.fragments import Kind
from embedstore.sources.items import EXCLUDED, SKIPPED_SUFFIXES, Failure, Item, Skipped, is_opened

SYSTEM_FOLDER = re.compile(
    r"/(\.[^/]*|__MACOSX|lost\+found"
    r"|@eaDir|#recycle|#snapshot|@sharesnap|@tmp|@SynologyDrive"  # Synology
    r"|@Recycle|@Recently-Snapshot|@Transcode|@__thumb|Network Trash Folder"  # QNAP
    r"|\$RECYCLE\.BIN|RECYCLER|System Volume Information|~snapshot|[^/]*\.lrdata"  # Windows, NetApp, Lightroom
    r"|[^/]*\.(photos?library|aplibrary)/(?!(originals|Masters)$)[^/]*)$",  # Apple Photos
    re.IGNORECASE,
)


class PathFilter:
    """Decides what one listing of one source leaves out, and keeps count of it."""

    def __init__(self, root: str, exclude: Sequence[str], kinds: Collection[Kind] = ()) -> None:
        """`exclude` holds patterns as in a .gitignore file, relative to `root`. `kinds` are as in `Source`."""
        try:
            self._is_excluded = GitIgnoreSpec.from_lines(exclude).match_file if exclude else None
        except ValueError as error:
            raise EmbedstoreError(f"Cannot use --exclude: {error}.") from None
        self._root = root
        self._kinds = kinds
        self._skipped_suffixes = Counter[str]()
        self._skipped_folders: list[Skipped] = []

    def wants(self, name: str) -> bool:
        """Returns whether a walk should list the file called `name`."""
        suffix = name.rpartition(".")[2].lower()
        # With --exclude, every name goes on to `sift`, so that an excluded file is not also counted by its suffix.
        if suffix in SKIPPED_SUFFIXES and not self._is_excluded and not is_opened(name, self._kinds):
            self._skipped_suffixes[suffix] += 1
            return False
        return True

    def enters(self, folder: str) -> bool:
        """Returns whether a walk should go into `folder`."""
        path_start = len(self._root.rstrip("/")) + 1
        path = folder[path_start:]
        is_excluded = self._is_excluded and self._is_excluded(f"{path}/")
        reason = EXCLUDED if is_excluded else _system_name(folder)
        if reason:
            self._skipped_folders.append(Skipped(folder, path, reason))
            return False
        return True

    def sift(self, entries: Iterator[Item | Failure], *, is_container: bool = False) -> Iterator[Item | Failure]:
        """Yields the entries, with a `Skipped` in place of each that is left out, and then all that a walk skipped."""
        if self._is_excluded or is_container:
            for entry in entries:
                if self._is_excluded and self._is_excluded(entry.path):
                    yield Skipped(entry.uri, entry.path, EXCLUDED)
                elif is_container and (folder := _system_folder_in(entry.path)):
                    yield Skipped(entry.uri, entry.path, folder)
                else:
                    yield entry
        else:
            yield from entries
        yield from self._skipped_folders
        for suffix, count in self._skipped_suffixes.items():
            yield Skipped(self._root, "", f".{suffix}", count=count)


def _system_folder_in(path: str) -> str | None:
    """Returns the name of the outermost system folder in a member's path, or None."""
    folder = ""
    for part in path.split("/")[:-1]:
        folder = f"{folder}/{part}"
        if part != ".." and (name := _system_name(folder)):
            return name
    return None


def _system_name(folder: str) -> str | None:
    """Returns the name of a system folder with a slash at its end, or None for any other folder."""
    match = SYSTEM_FOLDER.search(folder)
    return f"{match[1]}/" if match else None
