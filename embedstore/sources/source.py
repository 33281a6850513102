"""Turns what the user named into sources, and lists the images in them."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Literal

import pyarrow as pa
from braceexpand import UnbalancedBracesError, braceexpand

from embedstore.errors import EmbedstoreError, a_few
from embedstore.formats.store.fragments import Kind
from embedstore.sources import containers, datasets, files, manifests
from embedstore.sources.columns import USUAL, ColumnNames
from embedstore.sources.items import Failure, Item, Skipped, named_as_image, option_hint, suffix
from embedstore.sources.path_filter import PathFilter
from embedstore.storage.credentials import ambiguous_uris, told_apart, without_credentials
from embedstore.storage.locations import Location, absolute, request_each, storage_for
from embedstore.tables.parquet import open_parquet

log = logging.getLogger(__name__)

SourceKind = Literal["folder", "file", "manifest", "tar", "zip", "dataset"]
Listing = Iterator[Item | Failure]

KIND_BY_SUFFIX: dict[str, SourceKind] = {
    "zip": "zip",
    "parquet": "dataset",  # or a manifest, which only its columns can tell
    "csv": "manifest",
    "tsv": "manifest",
    "txt": "manifest",
    "jsonl": "manifest",
    "xlsx": "manifest",
    "xlsm": "manifest",
}
TAR_SUFFIX = re.compile(r"\.(tar(\.(gz|bz2|xz))?|tgz)$")
GLOB = re.compile(r"[*?\[]")
GLOB_OR_BRACES = re.compile(r"[*?\[{]")

PROBED_ROWS = 20  # a table is a manifest if one of its first rows names an image
# When there is no image, the error says what was skipped among the first entries of the first sources.
EXPLAINED_SOURCES = 3
EXPLAINED_ENTRIES = 1000


@dataclass(frozen=True)
class Source:
    """A folder, file, manifest or container that images are read from."""

    root: str
    kind: SourceKind
    columns: ColumnNames = USUAL
    exclude: tuple[str, ...] = ()
    link: str | None = field(default=None, repr=False)  # the root with its credentials, for a process that lacks them
    kinds: frozenset[Kind] = frozenset()  # with FRAMES, videos are listed too, and with PAGES, PDFs

    @property
    def is_container(self) -> bool:
        return self.kind in containers.KINDS

    def size(self) -> int:
        """Returns the size of the source's file in bytes, or 0 if that cannot be read."""
        with suppress(OSError):  # reading it makes the failure row
            return storage_for(self.root).stat(self.root)[1]
        return 0

    def has_files(self) -> bool:
        """Returns whether the source may hold an image, as far as names tell."""
        if self.kind != "folder":
            return True
        return any(not isinstance(entry, Skipped) for entry in self.list())

    def list(self) -> Listing:
        """Lists the source's images, with whatever failed or was skipped."""
        root = absolute(self.link) if self.link else self.root
        path_filter = PathFilter(self.root, self.exclude, self.kinds)
        if self.is_container:
            entries = containers.list_container(root, self.kind, self.columns, self.kinds)
        elif self.kind == "manifest":
            entries = manifests.list_manifest(root, self.columns)
        elif self.kind == "folder":
            entries = files.list_folder(root, path_filter, self.kinds)
        else:
            entries = files.list_file(root, self.kinds)
            if self.link:  # the process that reads the file needs the credentials too
                entries = (entry._replace(link=self.link) if isinstance(entry, Item) else entry for entry in entries)
        return path_filter.sift(entries, is_container=self.is_container)


def find_sources(
    locations: Sequence[Location], columns: ColumnNames = USUAL, exclude: Sequence[str] = ()
) -> list[Source]:
    """Returns each source that the locations name once, with globs and `{000..127}` ranges expanded.

    All of them are known to exist.
    """
    names = []
    for location in locations:
        names += expand(str(location))
    ambiguous = ambiguous_uris(names)
    names = [told_apart(name, ambiguous) for name in names]
    link_by_root: dict[str, str | None] = {}
    for name in names:
        has_credentials = without_credentials(name) != name
        link_by_root[absolute(name)] = name if has_credentials else None

    roots = list(link_by_root)
    sources = []
    for source in request_each(partial(_open_source, columns=columns), roots, roots):
        if source.kind == "manifest" and not _names_images(source, is_only_source=len(roots) == 1):
            continue
        sources.append(replace(source, exclude=tuple(exclude), link=link_by_root[source.root]))
    return sources


def no_image_error(sources: Sequence[Source]) -> EmbedstoreError:
    """Returns the error for sources that hold no image, with a hint at what they hold instead."""
    roots = a_few([source.root for source in sources]) or "an empty list of sources"
    message = f"No image in {roots}."
    folders = [source.root for source in sources if source.kind == "folder"]
    for folder in folders:
        for uri, _, _ in storage_for(folder).files_in(folder):
            if kind_by_name(uri) in containers.KINDS:
                return EmbedstoreError(f"{message} Containers are read only when named: {folder}/*.{suffix(uri)}")

    reasons = []
    for source in sources[:EXPLAINED_SOURCES]:
        if not source.is_container:
            entries = islice(source.list(), EXPLAINED_ENTRIES)
            reasons += [entry.error for entry in entries if isinstance(entry, Skipped)]
    if reasons:
        message += f" These were skipped: {a_few(dict.fromkeys(reasons), 6)}.{option_hint(reasons)}"
    return EmbedstoreError(message)


def kind_by_name(name: str) -> SourceKind:
    """Returns the kind of source that a file is, judging by its suffix alone."""
    if name.startswith("http"):
        name = name.partition("?")[0]  # a signed link
    if TAR_SUFFIX.search(name.lower()):
        return "tar"
    return KIND_BY_SUFFIX.get(suffix(name), "file")


def _names_images(source: Source, *, is_only_source: bool) -> bool:
    """Returns whether a table or text file is really a manifest. If the only source is not, that is an error.

    `photos/*` in a shell names the notes and the spreadsheets among the photos too.
    """
    try:
        for entry in islice(source.list(), PROBED_ROWS):
            if isinstance(entry, Item) or named_as_image(entry.uri):
                return True
        raise EmbedstoreError(f"{source.root} names no image.")
    except EmbedstoreError as error:
        if is_only_source:
            raise
        log.warning("%s It is skipped.", error)
        return False


def expand(location: str) -> list[str]:
    """Expands the braces and globs in a location, unless a file has that very name."""
    storage = storage_for(location.removeprefix("file://"))
    if not GLOB_OR_BRACES.search(location):
        return [location]
    is_link = location.startswith("http")  # a web server may answer anything to a name with braces
    if not is_link and storage.exists(absolute(location)):
        return [location]

    try:
        patterns = list(braceexpand(location.removeprefix("file://"), escape=False))
    except UnbalancedBracesError:
        patterns = [location]
    names: list[str] = []
    for pattern in patterns:
        if GLOB.search(pattern):
            names += storage.glob(pattern)
        else:
            names.append(pattern)
    if not names:
        raise EmbedstoreError(f"Nothing matches {location}.")
    return names


def _open_source(root: str, columns: ColumnNames) -> Source:
    kind = _detect_kind(root, columns)
    has_columns = kind in ("dataset", "manifest")
    return Source(root, kind, columns if has_columns else USUAL)


def _detect_kind(root: str, columns: ColumnNames) -> SourceKind:
    """Returns the kind of a source, which must exist. A Parquet file is a data set if it holds images' bytes."""
    storage = storage_for(root)
    if storage.is_folder(root):
        return "folder"
    if not storage.exists(root):
        raise EmbedstoreError(f"The source {root} does not exist.")
    kind = kind_by_name(root)
    if kind != "dataset":
        return kind
    try:
        with open_parquet(root) as file:
            return "dataset" if datasets.image_column(file.schema_arrow, columns, root) else "manifest"
    except (OSError, pa.ArrowException):
        return "dataset"  # listing it makes the failure row
