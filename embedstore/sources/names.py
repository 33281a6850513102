"""Which image a name means: in a table of labels or captions, or in a query."""

import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import chain
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.errors import EmbedstoreError, a_few
from embedstore.formats.store.hash_index import ABSENT, HashIndex, hashes
from embedstore.formats.store.rows import column_without_credentials, nfc_column
from embedstore.sources.columns import ADDRESSES
from embedstore.storage.credentials import without_credentials
from embedstore.tables.reading import nfc, typed_path
from embedstore.vectors import Indices

log = logging.getLogger(__name__)

# What Label Studio makes of a file that is uploaded, and of one in local storage.
LABEL_STUDIO = re.compile(r"(?:https?://[^/]+)?/data/(?:upload/(?:\d+/)?(?:[0-9a-f]{8}-)?(.+)|local-files/\?d=(.+))")
SPLIT = re.compile(r"(?i)(?<![a-z])(train|val|valid|validation|test|dev|eval)(ing)?(?![a-z])")
Spelling = Callable[[str, str], str]  # an image's uri and path -> a name that a table may give it


def spelled(cell: str) -> str:
    name = nfc(typed_path(cell))
    if "/" in name and (rewritten := LABEL_STUDIO.fullmatch(name)):
        return nfc(unquote(rewritten[1] or rewritten[2]))
    return without_credentials(name) if "://" in name else name


def spellings_of(name: str) -> list[str]:
    """As it is written, and with its accents composed and taken apart."""
    return list(dict.fromkeys([name, nfc(name), unicodedata.normalize("NFD", name)]))


class NameMatcher:
    """The names stay in Arrow and are found by their hashes, which takes about 60 bytes a row."""

    def __init__(
        self, names: pa.ChunkedArray, file: str, column: str, folders: Sequence[str] = (), places: Sequence[str] = ()
    ) -> None:
        """`names` are `spelled`. `column` is the heading that they stood under. They may start at any of `folders`.

        `places` are the files that they name, where that is known. Otherwise a bare name is looked for beside `file`.
        """
        self.names = names.cast(pa.large_string()).combine_chunks()
        self._file = file
        keys = np.concatenate([hashes(chunk.to_pylist()) for chunk in names.chunks])
        self._index = HashIndex(keys, np.arange(len(keys)))
        self.firsts = self._index.first(keys)  # for each row, the first row with its name
        self._exact, self._loose = _spellings([file.rpartition("/")[0], *folders], column, self.names)
        if not places and column not in ("uri", "url"):
            places = _beside(file, self.names)
        real = cache(os.path.realpath)  # a source may have been named through a link, which its uris resolve
        both = chain(places, (each and f"{real(os.path.dirname(each))}/{os.path.basename(each)}" for each in places))
        self._places, self._by_place = places, HashIndex(hashes(map(nfc, both)), np.tile(np.arange(len(places)), 2))
        around = os.path.commonpath([os.path.dirname(each) for each in places if each] or ["/"])
        self._data_set = f"{os.path.dirname(around).rstrip('/')}/"
        self._matches = np.zeros(len(keys), np.int32)
        self._is_loose = np.zeros(len(keys), bool)
        self._loosely_matched: list[tuple[Indices, pa.Array]] = []  # rows, and the uris that they named

    def match(self, table: pa.Table) -> Indices:
        """For each image the first row that names it, or ABSENT. Each image is to be asked about once a `report`."""
        images = _images(table)
        rows = self._by_place.first(hashes(uri for uri, _ in images)) if self._places else np.full(len(table), ABSENT)
        np.add.at(self._matches, rows[rows != ABSENT], 1)
        for spelling in (*self._exact, *self._loose):
            asking = np.flatnonzero(rows == ABSENT)
            names = [spelling(*images[n]) for n in asking.tolist()]
            found = self._index.first(hashes(names))
            confirmed = pc.equal(self.names.take(found.clip(min=0)), pa.array(names, pa.large_string()))
            hits = (found != ABSENT) & confirmed.to_numpy(zero_copy_only=False)
            for n in np.flatnonzero(hits).tolist() if self._places else ():
                hits[n] = not self._is_a_namesake(found[n], *images[asking[n]])
            rows[asking[hits]] = found[hits]
            np.add.at(self._matches, found[hits], 1)
            if spelling in self._loose and hits.any():
                self._is_loose[found[hits]] = True
                self._loosely_matched.append((found[hits], pa.array([images[n][0] for n in asking[hits].tolist()])))
        if len(shared := rows[(rows != ABSENT) & self._is_loose[rows] & (self._matches[rows] > 1)]):
            raise self._ambiguous(shared[0])
        return rows

    def report(self) -> None:
        """Warn of the rows that named no image, or several."""
        if len(unmatched := np.flatnonzero(self._matches[self.firsts] + self._matches == 0)):
            message = "%d of the rows of %s match no image, such as %s. Paths are relative to the source folder."
            log.warning(message, len(unmatched), self._file, a_few(self.names.take(unmatched[:3]).to_pylist()))
        if len(shared := np.flatnonzero(self._matches > 1)):
            message = "%d of the paths in %s are in several sources and label each, such as %s. A uri names just one."
            log.warning(message, len(shared), self._file, a_few(self.names.take(shared[:3]).to_pylist()))
        self._matches[:], self._is_loose[:], self._loosely_matched = 0, False, []

    def _is_a_namesake(self, row: int, uri: str, path: str) -> bool:
        """Whether the image merely shares its name with the file that the row means, and is not a copy of it."""
        if not (place := self._places[row]) or not uri.startswith(self._data_set):
            return False
        ours, theirs = ({*SPLIT.findall(os.path.dirname(x.removeprefix(self._data_set)))} for x in (uri, place))
        return bool(self._matches[row] or place.startswith(uri.removesuffix(path)) or ours - theirs)

    def _ambiguous(self, row: int) -> EmbedstoreError:
        named = [uri for rows, uris in self._loosely_matched for uri in uris.filter(rows == row).to_pylist()]
        first, second, *_ = *named, self.names[row]  # an image that it fits exactly has the name itself as its path
        return EmbedstoreError(
            f"{self._file} names {self.names[row]}, which could be {first} or {second}. "
            "Write the whole path, with its suffix, in a column called path."
        )


def images_named(names: Iterable[str], table: pa.Table, column: str = "path") -> dict[str, list[int]]:
    """The other way round: for each name that fits any, the rows of `table` that it fits best."""
    wanted, images, found = {name: spelled(name) for name in names}, _images(table), dict[str, list[int]]()
    for spelling in chain(*_spellings([os.getcwd()], column, pa.array(wanted.values(), pa.string()))):
        rows = defaultdict(list)
        for n, image in enumerate(images):
            rows[spelling(*image)].append(n)
        found = {name: rows[key] for name, key in wanted.items() if key in rows} | found
    return found


def _beside(file: str, names: pa.Array) -> list[str]:
    """Where each name is a file beside the table, or else "". Nothing if the first names show that few are."""
    folder = os.path.dirname(file)

    def place(name: str) -> str:
        return path if os.path.isfile(path := os.path.normpath(os.path.join(folder, name))) else ""

    return list(map(place, names.to_pylist())) if any(map(place, names[:50].to_pylist())) else []


def _images(table: pa.Table) -> list[tuple[str, str]]:
    return list(
        zip(*(column_without_credentials(nfc_column(table[name])).to_pylist() for name in ("uri", "path")), strict=True)
    )


def _spellings(folders: Sequence[str], column: str, names: pa.Array) -> tuple[list[Spelling], list[Spelling]]:
    """In order of preference: those that are meant for one image, and those that could fit two."""

    def starting_at(folder: str) -> Spelling:
        return lambda uri, _: uri.removeprefix(folder)

    def ending(folders: int) -> list[Spelling]:
        def last(uri: str, path: str) -> str:
            return "/".join((path if path.count("/") >= folders else uri).split("/")[-1 - folders :])

        return [last, lambda uri, path: _without_suffix(last(uri, path))]

    # A name may also start at the table's own folder, as Hugging Face's file_name always does.
    below: list[Spelling] = [lambda _, path: path, *(starting_at(nfc(f"{each}/")) for each in dict.fromkeys(folders))]
    below[:2] = below[1::-1] if column == "file_name" else below[:2]
    loose: list[Spelling] = [lambda _, path: _without_suffix(path)]
    if column not in ADDRESSES:
        loose += [spelling for n in pc.count_substring(names, "/").unique().to_pylist() for spelling in ending(n)]
    if column == "image":  # as Label Studio names an upload
        loose.append(lambda _, path: re.sub(r"[^-\w.]", "", path.rpartition("/")[2].strip().replace(" ", "_")))
    return [lambda uri, _: uri, *below], loose


def _without_suffix(path: str) -> str:
    stem, _, suffix = path.rpartition(".")
    return path if "/" in suffix else stem
