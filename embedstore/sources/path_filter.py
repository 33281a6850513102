"""What is left out of a source: folders that hold a system's own copies of images, and what the user excludes."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from pathspec import GitIgnoreSpec

from embedstore.errors import EmbedstoreError
from embedstore.sources.items import EXCLUDED, SKIPPED, Failure, Item, Skipped

SYSTEM_FOLDER = re.compile(
    r"/(\.[^/]*|__MACOSX|lost\+found"
    r"|@eaDir|#recycle|#snapshot|@sharesnap|@tmp|@SynologyDrive"  # Synology
    r"|@Recycle|@Recently-Snapshot|@Transcode|@__thumb|Network Trash Folder"  # QNAP
    r"|\$RECYCLE\.BIN|RECYCLER|System Volume Information|~snapshot|[^/]*\.lrdata"  # Windows, NetApp, Lightroom
    r"|[^/]*\.(photos?library|aplibrary)/(?!(originals|Masters)$)[^/]*)$",  # Apple Photos
    re.IGNORECASE,
)


class PathFilter:
    """For one listing of one source."""

    def __init__(self, root: str, exclude: Sequence[str]) -> None:
        try:
            self._excluded = GitIgnoreSpec.from_lines(exclude).match_file if exclude else None
        except ValueError as error:
            raise EmbedstoreError(f"Cannot use --exclude: {error}.") from None
        self._root, self._suffixes, self._folders = root, Counter[str](), list[Skipped]()

    def wants(self, name: str) -> bool:
        """With --exclude, every name goes on to `sift`, so that an excluded file is not also counted by its suffix."""
        if is_skipped := (ending := name.rpartition(".")[2].lower()) in SKIPPED and not self._excluded:
            self._suffixes[ending] += 1
        return not is_skipped

    def enters(self, folder: str) -> bool:
        path = folder[len(self._root.rstrip("/")) + 1 :]
        if kind := EXCLUDED if self._excluded and self._excluded(f"{path}/") else _system_name(folder):
            self._folders.append(Skipped(folder, path, kind))
        return not kind

    def sift(self, entries: Iterator[Item | Failure], *, is_container: bool = False) -> Iterator[Item | Failure]:
        """The entries, with a `Skipped` in place of each that is left out, and then all that a walk passed over."""
        if not self._excluded and not is_container:
            yield from entries
        for entry in entries:
            parts = entry.path.split("/") if is_container else ()
            names = (_system_name("/".join(["", *parts[:n]])) for n in range(1, len(parts)) if parts[n - 1] != "..")
            kind = EXCLUDED if self._excluded and self._excluded(entry.path) else next(filter(None, names), None)
            yield Skipped(entry.uri, entry.path, kind) if kind else entry
        yield from self._folders
        yield from (Skipped(self._root, "", f".{ending}", count=count) for ending, count in self._suffixes.items())


def _system_name(folder: str) -> str | None:
    return f"{found[1]}/" if (found := SYSTEM_FOLDER.search(folder)) else None
