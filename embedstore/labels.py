"""True classes, from a table or from the folders that images lie in."""

import logging
from collections import Counter

from embedstore.errors import EmbedstoreError, a_few
from embedstore.storage import Location, absolute
from embedstore.tables import read_rows, typed_path

log = logging.getLogger(__name__)


class FolderLabels:
    def get(self, uri: str, path: str) -> str | None:
        return path.rpartition("/")[0] or None

    def report(self) -> None:
        """Folders cannot name an image that is not there."""


class FileLabels:
    """A row names an image by its `uri` or its `path`. One with an empty label says nothing."""

    def __init__(self, location: Location) -> None:
        self.file = absolute(location)
        self.by_name: dict[str, str] = {}
        self._matches: Counter[str] = Counter()
        for name, label in read_rows(self.file, [("uri", "path"), ("label",)]):
            name = typed_path(name)
            if label and self.by_name.setdefault(name, label) != label:
                raise EmbedstoreError(f"{self.file} labels {name} both {self.by_name[name]!r} and {label!r}. Keep one.")
        if not self.by_name:
            raise EmbedstoreError(f"{self.file} has no row with a label.")

    def get(self, uri: str, path: str) -> str | None:
        name = uri if uri in self.by_name else path
        if (label := self.by_name.get(name)) is not None:
            self._matches[name] += 1
        return label

    def report(self) -> None:
        """Warn of the rows that `get` matched with no image, or with several."""
        self.warn(
            unmatched=[name for name in self.by_name if name not in self._matches],
            ambiguous=[name for name, count in self._matches.items() if count > 1],
        )

    def warn(self, *, unmatched: list[str], ambiguous: list[str]) -> None:
        if unmatched:
            message = "%d of the rows of %s match no image: %s. A path is the name below the source."
            log.warning(message, len(unmatched), self.file, a_few(unmatched))
        if ambiguous:
            message = "%d of the paths in %s are in several sources, and label each: %s. A uri names just one."
            log.warning(message, len(ambiguous), self.file, a_few(ambiguous))


Labels = FolderLabels | FileLabels


def open_labels(labels: Location | None) -> Labels | None:
    if labels is None:
        return None
    return FolderLabels() if labels == "folders" else FileLabels(labels)
