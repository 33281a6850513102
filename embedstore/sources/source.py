"""From what the user named to the images in it."""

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
from embedstore.sources import containers, datasets, files, manifests
from embedstore.sources.columns import USUAL, ColumnNames
from embedstore.sources.items import Failure, Item, Skipped, named_as_image, suffix
from embedstore.sources.path_filter import PathFilter
from embedstore.storage.credentials import without_credentials
from embedstore.storage.locations import Location, absolute, request_each, storage_for
from embedstore.tables.parquet import open_parquet

log = logging.getLogger(__name__)

AnswerKind = Literal["folder", "file", "manifest", "tar", "zip", "dataset"]
Listing = Iterator[Item | Failure]

KINDS: dict[str, AnswerKind] = {"zip": "zip", "parquet": "dataset"}
KINDS |= dict.fromkeys(["csv", "tsv", "txt", "jsonl"], "manifest")


@dataclass(frozen=True)
class Source:
    root: str
    kind: AnswerKind
    columns: ColumnNames = USUAL
    exclude: tuple[str, ...] = ()
    link: str | None = field(default=None, repr=False)  # the root with its credentials, for a process that lacks them

    @property
    def is_container(self) -> bool:
        return self.kind in containers.KINDS

    def size(self) -> int:
        with suppress(OSError):  # reading it makes the failure row
            return storage_for(self.root).stat(self.root)[1]
        return 0

    def has_files(self) -> bool:
        """Whether it may hold an image, as far as names tell."""
        return self.kind != "folder" or any(not isinstance(each, Skipped) for each in self.list())

    def list(self) -> Listing:
        root, sieve = absolute(self.link) if self.link else self.root, PathFilter(self.root, self.exclude)
        if self.is_container:
            return sieve.sift(containers.list_container(root, self.kind, self.columns), is_container=True)
        if self.kind == "manifest":
            return sieve.sift(manifests.list_manifest(root, self.columns))
        return sieve.sift(files.list_folder(root, sieve) if self.kind == "folder" else files.list_file(root))


def find_sources(
    locations: Sequence[Location], columns: ColumnNames = USUAL, exclude: Sequence[str] = ()
) -> list[Source]:
    """Globs and `{000..127}` ranges expanded, each source once, and all of them known to exist."""
    names = [name for location in locations for name in _expand(str(location))]
    roots = {absolute(name): name if without_credentials(name) != name else None for name in names}
    sources = request_each(partial(_source, columns=columns), list(roots), list(roots))
    usable = (each for each in sources if each.kind != "manifest" or _is_manifest(each, alone=len(roots) == 1))
    return [replace(each, exclude=tuple(exclude), link=roots[each.root]) for each in usable]


def no_image_error(sources: Sequence[Source]) -> EmbedstoreError:
    message = f"No image in {a_few([source.root for source in sources]) or 'an empty list of sources'}."
    for root in (source.root for source in sources if source.kind == "folder"):
        for uri, _, _ in storage_for(root).files_in(root):
            if kind_by_name(uri) in containers.KINDS:
                return EmbedstoreError(f"{message} Containers are read only when named: {root}/*.{suffix(uri)}")
    found = (each for source in sources[:3] if not source.is_container for each in islice(source.list(), 1000))
    kinds = dict.fromkeys(each.error for each in found if isinstance(each, Skipped))
    return EmbedstoreError(message + f" These were skipped: {a_few(kinds, 6)}." * bool(kinds))


def kind_by_name(name: str) -> AnswerKind:
    name = name.partition("?")[0] if name.startswith("http") else name  # a signed link
    if re.search(r"\.(tar(\.(gz|bz2|xz))?|tgz)$", name.lower()):
        return "tar"
    return KINDS.get(suffix(name), "file")


def _is_manifest(source: Source, *, alone: bool) -> bool:
    """`photos/*` in a shell names the notes and the spreadsheets among the photos too."""
    try:
        if any(isinstance(entry, Item) or named_as_image(entry.uri) for entry in islice(source.list(), 20)):
            return True
        raise EmbedstoreError(f"{source.root} names no image.")
    except EmbedstoreError as error:
        if alone:
            raise
        log.warning("%s It is skipped.", error)
        return False


def _expand(location: str) -> list[str]:
    storage = storage_for(location.removeprefix("file://"))
    is_link = location.startswith("http")  # whose server may answer anything to a name with braces
    if not re.search(r"[*?\[{]", location) or (not is_link and storage.exists(absolute(location))):
        return [location]
    try:
        patterns = list(braceexpand(location.removeprefix("file://"), escape=False))
    except UnbalancedBracesError:
        patterns = [location]
    names = [name for each in patterns for name in (storage.glob(each) if re.search(r"[*?\[]", each) else [each])]
    if not names:
        raise EmbedstoreError(f"Nothing matches {location}.")
    return names


def _source(root: str, columns: ColumnNames) -> Source:
    kind = _kind(root, columns)
    return Source(root, kind, columns if kind in ("dataset", "manifest") else USUAL)


def _kind(root: str, columns: ColumnNames) -> AnswerKind:
    storage = storage_for(root)
    if storage.is_folder(root):
        return "folder"
    if not storage.exists(root):
        raise EmbedstoreError(f"The source {root} does not exist.")
    if (kind := kind_by_name(root)) != "dataset":
        return kind
    try:
        with open_parquet(root) as file:
            return "dataset" if datasets.image_column(file.schema_arrow, columns, root) else "manifest"
    except (OSError, pa.ArrowException):
        return "dataset"  # listing it makes the failure row
