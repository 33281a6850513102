"""From what the user named to the images in it."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Literal

import pyarrow as pa
from braceexpand import UnbalancedBracesError, braceexpand

from embedstore.errors import EmbedstoreError, a_few
from embedstore.files.locations import Location, absolute, request_each, storage_for
from embedstore.files.parquet import open_parquet
from embedstore.sources import containers, datasets, files, manifests
from embedstore.sources.columns import USUAL, Columns
from embedstore.sources.items import Failure, Item, named_as_image, suffix

log = logging.getLogger(__name__)

Kind = Literal["folder", "file", "manifest", "tar", "zip", "dataset"]
Listing = Iterator[Item | Failure]

KINDS: dict[str, Kind] = {"zip": "zip", "parquet": "dataset"}
KINDS |= dict.fromkeys(["csv", "tsv", "txt", "jsonl"], "manifest")


@dataclass(frozen=True)
class Source:
    root: str
    kind: Kind
    columns: Columns = USUAL

    @property
    def is_container(self) -> bool:
        return self.kind in containers.KINDS

    def size(self) -> int:
        with suppress(OSError):  # reading it makes the failure row
            return storage_for(self.root).stat(self.root)[1]
        return 0

    def has_files(self) -> bool:
        """Whether it may hold an image, as far as names tell."""
        return self.kind != "folder" or any(self.list())

    def list(self) -> Listing:
        if self.is_container:
            return containers.list_container(self.root, self.kind, self.columns)
        if self.kind == "manifest":
            return manifests.list_manifest(self.root, self.columns)
        return files.list_folder(self.root) if self.kind == "folder" else files.list_file(self.root)


def find_sources(locations: Sequence[Location], columns: Columns = USUAL) -> list[Source]:
    """Globs and `{000..127}` ranges expanded, each source once, and all of them known to exist."""
    roots = list(dict.fromkeys(absolute(name) for location in locations for name in _expand(str(location))))
    sources = request_each(partial(_source, columns=columns), roots, roots)
    return [source for source in sources if source.kind != "manifest" or _is_manifest(source, alone=len(roots) == 1)]


def no_image_error(sources: Sequence[Source]) -> EmbedstoreError:
    message = f"No image in {a_few([source.root for source in sources]) or 'an empty list of sources'}."
    for root in (source.root for source in sources if source.kind == "folder"):
        for uri, _, _ in storage_for(root).files_in(root):
            if kind_by_name(uri) in containers.KINDS:
                return EmbedstoreError(f"{message} Containers are read only when named: {root}/*.{suffix(uri)}")
    return EmbedstoreError(message)


def kind_by_name(name: str) -> Kind:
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


def _source(root: str, columns: Columns) -> Source:
    kind = _kind(root, columns)
    return Source(root, kind, columns if kind in ("dataset", "manifest") else USUAL)


def _kind(root: str, columns: Columns) -> Kind:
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
