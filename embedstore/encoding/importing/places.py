"""Turns the paths in a table of vectors into the addresses that encode-images would give the same images."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import pyarrow as pa

from embedstore.encoding.importing.shards import Shard
from embedstore.formats.store.identity import common_folder, file_exists
from embedstore.sources.fetch import container_of
from embedstore.sources.names import spellings_of
from embedstore.storage.credentials import ambiguous_uris, told_apart, without_credentials
from embedstore.storage.locations import absolute, is_link
from embedstore.tables.reading import normalise_typed_path

PROBED_NAMES = 16  # the paths that are looked for, to tell which folder they start from


class Address(NamedTuple):
    """Where an image is, as in the store's columns."""

    uri: str
    source: str
    path: str


@dataclass(frozen=True)
class Place:
    """The folder that holds the images of some tables."""

    prefix: str  # how the tables name that folder, with a slash at the end. It may be empty.
    root: str  # where that folder is
    ambiguous: set[str]  # as for `told_apart`

    def address(self, name: str, table: str) -> Address:
        """Returns the address of a `written_name`. An image outside the folder has its table as its source."""
        if is_link(name):
            uri = without_credentials(told_apart(name, self.ambiguous))
            return Address(uri, table, uri)
        path = name.removeprefix(self.prefix)
        if _is_absolute(path):
            address = Address(path, table, path)
        elif path.startswith("../"):
            address = Address(os.path.normpath(f"{self.root}/{path}"), table, path)
        else:
            if not path.isascii():
                path = self._as_on_disk(path)
            address = Address(f"{self.root}/{path}", self.root, path)

        if "#" in path and (container := container_of(address.uri)):
            return Address(address.uri, container, address.uri.removeprefix(f"{container}#"))
        return address

    def _as_on_disk(self, path: str) -> str:
        """Returns the spelling of a path's accents under which a local file exists, if there is one."""
        existing = (spelling for spelling in spellings_of(path) if os.path.lexists(f"{self.root}/{spelling}"))
        return next(existing, path)


def written_names(cells: pa.ChunkedArray) -> list[str]:
    """Returns the paths in a table's cells, with forward slashes and without any `.` or `..` in the middle."""
    names = [normalise_typed_path(cell.strip()) for cell in cells.to_pylist()]
    return [name if "://" in name else os.path.normpath(name) for name in names]


class PlaceFinder:
    """Looks at every path of an import, and then finds the folder of each shard's images."""

    def __init__(self, source: str | None) -> None:
        """`source` is the folder that the user has named, if any."""
        self._source = source
        # Tables that lie side by side share one folder, so both of these go by `Shard.bases`.
        self._prefixes: dict[tuple[str, ...], str] = {}
        self._probes: dict[tuple[str, ...], list[str]] = defaultdict(list)
        self._secret_links: list[str] = []

    def note(self, shard: Shard, names: Sequence[str]) -> None:
        """Takes in some `written_names` of a shard."""
        files = []
        for name in names:
            if not is_link(name):
                files.append(container_of(name) or name if "#" in name else name)
            elif without_credentials(name) != name:
                self._secret_links.append(name)
        if not files:
            return
        self._probes[shard.bases] += files[:: max(1, len(files) // PROBED_NAMES)]
        if shard.bases in self._prefixes:
            files.append(self._prefixes[shard.bases])
        self._prefixes[shard.bases] = common_folder(files)

    def places(self, shards: Sequence[Shard]) -> list[Place]:
        """Returns the place of each shard: of those that it could be, the first where the most of its files exist."""
        ambiguous = ambiguous_uris(self._secret_links)
        by_bases = {}
        for bases in {shard.bases for shard in shards}:
            candidates = [Place(prefix, root, ambiguous) for prefix, root in self._candidates(bases)]
            probes = self._probes[bases]
            by_bases[bases] = _likeliest(candidates, probes[:: max(1, len(probes) // PROBED_NAMES)])
        return [by_bases[shard.bases] for shard in shards]

    def _candidates(self, bases: tuple[str, ...]) -> list[tuple[str, str]]:
        """Returns each prefix that the paths share, with the folder that it could mean."""
        shared = self._prefixes.get(bases, "")
        if not self._source:
            folders = [shared] if _is_absolute(shared) else [f"{base}/{shared}" for base in bases]
            return [(shared, _resolved(folder)) for folder in folders]

        # The user's folder may be any of those on the way to the images, also if they were encoded on another machine.
        prefixes = list(accumulate(f"{folder}/" for folder in shared.split("/")[:-1]))
        if not _is_absolute(shared):
            prefixes.insert(0, "")
        elif shared.startswith(f"{self._source}/"):
            prefixes = [f"{self._source}/"]
        else:
            prefixes.reverse()
        return [(prefix, self._source) for prefix in prefixes]


def _likeliest(candidates: list[Place], names: list[str]) -> Place:
    if len(candidates) == 1:
        return candidates[0]

    def existing_files(place: Place) -> int:
        return sum(file_exists(place.address(name, table="").uri) for name in names)

    return max(candidates, key=existing_files)


def _resolved(folder: str) -> str:
    return absolute(folder.rstrip("/") if "://" in folder else os.path.normpath(folder))


def _is_absolute(name: str) -> bool:
    return name.startswith("/") or "://" in name
