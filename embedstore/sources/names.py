"""Decides which image a name means: in a table of labels or captions, or in a query."""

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
from embedstore.formats.store.fragments import split_name
from embedstore.formats.store.hash_index import ABSENT, HashIndex, hashes
from embedstore.formats.store.rows import nfc_column, strip_column_credentials
from embedstore.sources.columns import ADDRESSES
from embedstore.storage.credentials import without_credentials
from embedstore.tables.reading import nfc, normalise_typed_path
from embedstore.vectors import Indices

log = logging.getLogger(__name__)

# What Label Studio makes of a file that is uploaded, and of one in local storage.
LABEL_STUDIO = re.compile(r"(?:https?://[^/]+)?/data/(?:upload/(?:\d+/)?(?:[0-9a-f]{8}-)?(.+)|local-files/\?d=(.+))")
# The name of a data set's split, as a word of its own.
SPLIT = re.compile(r"(?i)(?<![a-z])(train|val|valid|validation|test|dev|eval)(ing)?(?![a-z])")
PROBED_NAMES = 50  # how many names are tried, to tell whether a table's images lie next to it

Spelling = Callable[[str, str], str]  # an image's uri and path -> a name that a table may give it
ImageAddress = tuple[str, str]  # an image's uri and path


def spelled(cell: str) -> str:
    """Returns a name in the form in which names are compared: in NFC, without credentials or Label Studio's prefix."""
    name = nfc(normalise_typed_path(cell))
    if "/" in name and (rewritten := LABEL_STUDIO.fullmatch(name)):
        return nfc(unquote(rewritten[1] or rewritten[2]))
    return without_credentials(name) if "://" in name else name


def spellings_of(name: str) -> list[str]:
    """Returns a name as it is written, with its accents composed, and with them taken apart."""
    return list(dict.fromkeys([name, nfc(name), unicodedata.normalize("NFD", name)]))


class NameMatcher:
    """Finds the row of a table that names each image.

    The names stay in Arrow and are found by their hashes, which takes about 60 bytes a row.
    """

    def __init__(
        self, names: pa.ChunkedArray, file: str, column: str, folders: Sequence[str] = (), places: Sequence[str] = ()
    ) -> None:
        """Indexes `names`, which are `spelled` and stood under the heading `column` in `file`.

        The names may be relative to any of `folders`. `places` are the files that they mean, or "" where that is not
        known. Without `places`, each name is looked for next to `file`.
        """
        self.names = names.cast(pa.large_string()).combine_chunks()
        self._file = file
        name_hashes = np.concatenate([hashes(chunk.to_pylist()) for chunk in names.chunks])
        self._by_name = HashIndex(name_hashes, np.arange(len(name_hashes)))
        self.first_rows = self._by_name.first(name_hashes)  # for each row, the first row with its name

        base_folders = [file.rpartition("/")[0], *folders]
        self._exact_spellings = _exact_spellings(base_folders, column)
        self._loose_spellings = _loose_spellings(column, self.names)

        if not places and column not in ("uri", "url"):
            places = _files_next_to(file, self.names)
        self._places = places
        self._by_place = _index_places(places)
        self._data_set_folder = _data_set_folder(places)

        # What has been matched since the last report.
        self._match_counts = np.zeros(len(name_hashes), np.int32)  # the images that each row has named
        self._is_loose = np.zeros(len(name_hashes), bool)  # whether it named one by a loose spelling
        self._loose_matches: list[tuple[Indices, pa.Array]] = []  # those rows, and the uris that they named
        self._rows_of_files: dict[ImageAddress, int] = {}  # so that a file counts once for all its fragments

    def match(self, table: pa.Table) -> Indices:
        """Returns for each image the first row that names it, or else its file if it is a fragment, or ABSENT.

        Matches are counted, so ask about each image only once between two calls of `report`.
        """
        rows, _ = self.match_with_files(table)
        return rows

    def match_with_files(self, table: pa.Table) -> tuple[Indices, Indices]:
        """Returns what `match` does, and for each fragment the row that names its file. Other images have ABSENT."""
        images = _image_addresses(table)
        rows = self._match_images(images)
        file_rows = np.full(len(rows), ABSENT)
        files = _files_of_fragments(images)
        if not files:
            return rows, file_rows
        new_files = [file for file in dict.fromkeys(files.values()) if file not in self._rows_of_files]
        self._rows_of_files.update(zip(new_files, self._match_images(new_files).tolist(), strict=True))
        file_rows[list(files)] = [self._rows_of_files[file] for file in files.values()]
        return np.where(rows == ABSENT, file_rows, rows), file_rows

    def _match_images(self, images: Sequence[ImageAddress]) -> Indices:
        rows = self._by_place.first(hashes(uri for uri, _ in images)) if self._places else np.full(len(images), ABSENT)
        np.add.at(self._match_counts, rows[rows != ABSENT], 1)

        for spelling in (*self._exact_spellings, *self._loose_spellings):
            unmatched = np.flatnonzero(rows == ABSENT)
            positions, new_rows = self._match_spelling(spelling, images, unmatched)
            rows[positions] = new_rows
            np.add.at(self._match_counts, new_rows, 1)
            if spelling in self._loose_spellings and len(new_rows):
                self._is_loose[new_rows] = True
                uris = pa.array([images[position][0] for position in positions.tolist()])
                self._loose_matches.append((new_rows, uris))

        is_ambiguous = (rows != ABSENT) & self._is_loose[rows] & (self._match_counts[rows] > 1)
        if is_ambiguous.any():
            raise self._ambiguity_error(rows[is_ambiguous][0])
        return rows

    def report(self) -> None:
        """Warns of the rows that named no image, or several, and starts counting afresh."""
        # A repeated name is matched through its first row.
        unmatched = np.flatnonzero(self._match_counts[self.first_rows] + self._match_counts == 0)
        if len(unmatched):
            message = "%d of the rows of %s match no image, such as %s. Paths are relative to the source folder."
            log.warning(message, len(unmatched), self._file, self._some_names(unmatched))
        shared = np.flatnonzero(self._match_counts > 1)
        if len(shared):
            message = "%d of the paths in %s are in several sources and label each, such as %s. A uri names just one."
            log.warning(message, len(shared), self._file, self._some_names(shared))
        self._match_counts[:] = 0
        self._is_loose[:] = False
        self._loose_matches = []
        self._rows_of_files = {}

    def _match_spelling(
        self, spelling: Spelling, images: Sequence[ImageAddress], positions: Indices
    ) -> tuple[Indices, Indices]:
        """Looks up the images at `positions` by one spelling. Returns the positions that match, and their rows."""
        names = [spelling(*images[position]) for position in positions.tolist()]
        rows = self._by_name.first(hashes(names))
        # Two names may share a hash, so the names themselves are compared too.
        is_same_name = pc.equal(self.names.take(rows.clip(min=0)), pa.array(names, pa.large_string()))
        is_match = (rows != ABSENT) & is_same_name.to_numpy(zero_copy_only=False)
        if self._places:
            for n in np.flatnonzero(is_match).tolist():
                uri, path = images[positions[n]]
                is_match[n] = not self._is_a_namesake(rows[n], uri, path)
        return positions[is_match], rows[is_match]

    def _is_a_namesake(self, row: int, uri: str, path: str) -> bool:
        """Returns whether the image merely shares its name with the file that the row means, and is no copy of it."""
        place = self._places[row]
        if not place or not uri.startswith(self._data_set_folder):
            return False
        if self._match_counts[row]:  # the row has found its image already
            return True
        source_folder = uri.removesuffix(path)
        if place.startswith(source_folder):  # the same source holds the file that is meant
            return True
        other_splits = self._splits_of(uri) - self._splits_of(place)
        return bool(other_splits)

    def _splits_of(self, file: str) -> set[tuple[str, str]]:
        """Returns the words such as train and val in the names of a file's folders, within the data set."""
        folder = os.path.dirname(file.removeprefix(self._data_set_folder))
        return set(SPLIT.findall(folder))

    def _some_names(self, rows: Indices) -> str:
        return a_few(self.names.take(rows[:3]).to_pylist())

    def _ambiguity_error(self, row: int) -> EmbedstoreError:
        """Returns the error for a row that fits two images."""
        candidates = []
        for rows, uris in self._loose_matches:
            candidates += uris.filter(rows == row).to_pylist()
        candidates.append(self.names[row])  # an image that it fits exactly has the name itself as its path
        return EmbedstoreError(
            f"{self._file} names {self.names[row]}, which could be {candidates[0]} or {candidates[1]}. "
            "Write the whole path, with its suffix, in a column called path."
        )


def images_named(names: Iterable[str], table: pa.Table, column: str = "path") -> dict[str, list[int]]:
    """Returns, for each name that fits any image, the rows of `table` that it fits best."""
    normalized = {name: spelled(name) for name in names}
    images = _image_addresses(table)
    exact = _exact_spellings([os.getcwd()], column)
    loose = _loose_spellings(column, pa.array(normalized.values(), pa.string()))
    best: dict[str, list[int]] = {}
    for spelling in (*exact, *loose):
        rows_by_name = defaultdict(list)
        for row, image in enumerate(images):
            rows_by_name[spelling(*image)].append(row)
        matches = {name: rows_by_name[key] for name, key in normalized.items() if key in rows_by_name}
        best = matches | best  # an earlier spelling wins
    return best


def _image_addresses(table: pa.Table) -> list[ImageAddress]:
    """Returns each row's uri and path, in NFC and without credentials."""
    uris = strip_column_credentials(nfc_column(table["uri"])).to_pylist()
    paths = strip_column_credentials(nfc_column(table["path"])).to_pylist()
    return list(zip(uris, paths, strict=True))


def _files_of_fragments(images: Sequence[ImageAddress]) -> dict[int, ImageAddress]:
    """Returns the file of each image that is a fragment, by the image's position."""
    files = {}
    for position, (uri, path) in enumerate(images):
        if "#" in path:
            file_path, fragment = split_name(path)
            if fragment:
                files[position] = split_name(uri)[0], file_path
    return files


def _files_next_to(table_file: str, names: pa.Array) -> list[str]:
    """Returns the file that each name means from the table's folder, or "" where there is none.

    If none of the first names is a file, the rest are not tried, and the list is empty.
    """
    folder = os.path.dirname(table_file)

    def existing_file(name: str) -> str:
        path = os.path.normpath(os.path.join(folder, name))
        return path if os.path.isfile(path) else ""

    if not any(map(existing_file, names[:PROBED_NAMES].to_pylist())):
        return []
    return list(map(existing_file, names.to_pylist()))


def _index_places(places: Sequence[str]) -> HashIndex:
    """Returns an index from each file to its row, both as it is written and with its folder's links resolved."""
    real_path = cache(os.path.realpath)  # a source may have been named through a link, which its uris resolve
    resolved = (place and f"{real_path(os.path.dirname(place))}/{os.path.basename(place)}" for place in places)
    place_hashes = hashes(map(nfc, chain(places, resolved)))
    return HashIndex(place_hashes, np.tile(np.arange(len(places)), 2))


def _data_set_folder(places: Sequence[str]) -> str:
    """Returns the folder above the one that holds all the files, with a slash at its end."""
    folders = [os.path.dirname(place) for place in places if place]
    common_folder = os.path.commonpath(folders or ["/"])
    return os.path.dirname(common_folder).rstrip("/") + "/"


def _exact_spellings(folders: Sequence[str], column: str) -> list[Spelling]:
    """Returns the spellings that are meant for one image, in order of preference."""
    first_folder, *other_folders = [_relative_to(nfc(f"{folder}/")) for folder in dict.fromkeys(folders)]
    if column == "file_name":  # Hugging Face's file_name always starts at the table's own folder
        return [_by_uri, first_folder, _by_path, *other_folders]
    return [_by_uri, _by_path, first_folder, *other_folders]


def _loose_spellings(column: str, names: pa.Array) -> list[Spelling]:
    """Returns the spellings that could fit two images, in order of preference."""
    spellings: list[Spelling] = [_by_path_without_suffix]
    if column not in ADDRESSES:
        for depth in pc.count_substring(names, "/").unique().to_pylist():
            spellings += _by_ending(depth)
    if column == "image":
        spellings.append(_as_label_studio_upload)
    return spellings


def _by_uri(uri: str, path: str) -> str:
    return uri


def _by_path(uri: str, path: str) -> str:
    return path


def _by_path_without_suffix(uri: str, path: str) -> str:
    return _without_suffix(path)


def _as_label_studio_upload(uri: str, path: str) -> str:
    name = path.rpartition("/")[2].strip().replace(" ", "_")
    return re.sub(r"[^-\w.]", "", name)


def _relative_to(folder: str) -> Spelling:
    return lambda uri, _: uri.removeprefix(folder)


def _by_ending(depth: int) -> list[Spelling]:
    """Returns the spellings by a file's name and its last `depth` folders: with its suffix, and without."""

    def ending(uri: str, path: str) -> str:
        address = path if path.count("/") >= depth else uri
        return "/".join(address.split("/")[-1 - depth :])

    def ending_without_suffix(uri: str, path: str) -> str:
        return _without_suffix(ending(uri, path))

    return [ending, ending_without_suffix]


def _without_suffix(path: str) -> str:
    stem, dot, suffix = path.rpartition(".")
    is_fragment = "#" in path and split_name(path)[1]  # the dot in #t=1.5 starts no suffix
    return stem if dot and "/" not in suffix and not is_fragment else path
