"""Finds the stored sources whose files are in a place that the user has named, and gives their rows that address."""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import pyarrow.compute as pc

from embedstore.encoding.addresses import readdress
from embedstore.encoding.catalog import Catalog
from embedstore.errors import EmbedstoreError, a_few
from embedstore.formats.store.fragments import split_row
from embedstore.formats.store.hash_index import ABSENT
from embedstore.formats.store.identity import common_folder, is_stand_in
from embedstore.formats.store.rows import Row
from embedstore.formats.store.writer import Writer
from embedstore.sources.fetch import container_of
from embedstore.sources.items import UNVERSIONED
from embedstore.sources.source import Source
from embedstore.storage.locations import storage_for

log = logging.getLogger(__name__)

SAMPLED_ROWS = 8  # of each source, whose files are looked for
MAX_HINTED_SOURCES = 20  # in a store with more, encode-images does not look whether a new folder is a copy of one


@dataclass(frozen=True)
class Move:
    """Says that the files of a source, which were at or below `old`, are now at or below `new`."""

    source: str
    old: str
    new: str

    def applied(self, address: str) -> str:
        """Returns an address as it is after the move. One that was elsewhere stays."""
        rest = address.removeprefix(self.old)
        is_member = self.old == self.source and rest.startswith("#")
        if address.startswith(self.old) and (not rest or rest.startswith("/") or is_member):
            return self.new + rest
        return address


@dataclass
class StoredSource:
    """What is needed to recognise a source's files elsewhere."""

    root: str
    folder: str | None = None  # the deepest one that holds all of its files, with a slash at the end
    sample: list[Row] = field(default_factory=list)

    def find_at(self, place: str) -> Move | None:
        """Returns the move after which at least half of the sample is there, if `place` is any folder above it."""
        sample = self.sample[:: max(1, len(self.sample) // SAMPLED_ROWS)]
        for old in self._old_places():
            move = Move(self.root, old, place)
            if 2 * sum(_is_there(row, move) for row in sample) >= len(sample):
                return move
        return None

    def _old_places(self) -> Iterator[str]:
        """Yields the source itself if the images lie in it, and then each folder above them."""
        if self.folder is None:  # it has only links
            return
        uri = self.sample[0]["uri"]
        holds_its_images = uri == self.root or uri.startswith((f"{self.root}/", f"{self.root}#"))
        place = self.root if holds_its_images else self.folder.removesuffix("/")
        while place and not place.endswith(":/"):
            yield place
            place = place.rpartition("/")[0]


def find_moves(catalog: Catalog, place: str, roots: Sequence[str]) -> list[Move]:
    """Returns a move for each of these sources whose files are in `place`. It changes nothing if they always were."""
    moves = (source.find_at(place) for source in _stored_sources(catalog, roots))
    return [move for move in moves if move]


def refuse_merging(moves: Sequence[Move]) -> None:
    """Raises an error if several sources would become one, since only one of them can have moved there."""
    by_new_source = defaultdict(list)
    for move in moves:
        by_new_source[move.applied(move.source)].append(move.source)
    for new_source, sources in by_new_source.items():
        if len(sources) > 1:
            raise EmbedstoreError(f"{new_source} could be {a_few(sources)}. Say which with --from.")


def carry_out(moves: Sequence[Move], catalog: Catalog, writer: Writer) -> Counter[str]:
    """Rewrites the addresses. Counts the rows that were `moved`, `merged` with a row at their new uri, or `kept`."""
    move_of = {move.source: move for move in moves}
    moving_codes = {catalog.source_code(source) for source in move_of}
    counts: Counter[str] = Counter()
    for part in sorted({part for source in move_of for part in catalog.parts_of[source]}):
        table = writer.store.read(writer.parts[part], ["uri", "source", "path"])
        addresses = {}
        for row in table.filter(pc.field("source").isin(list(move_of))).to_pylist():
            address = {name: move_of[row["source"]].applied(value) for name, value in row.items()}
            if address["uri"] != row["uri"]:
                addresses[row["uri"]] = address

        # A row at the new uri is a copy to merge with, unless it is about to move on itself.
        occupants = catalog.find([address["uri"] for address in addresses.values()]).tolist()
        free = {}
        for uri, occupant in zip(addresses, occupants, strict=True):
            if occupant == ABSENT or catalog.rows["source"][occupant] not in moving_codes:
                free[uri] = addresses[uri]
        moved, merged = readdress(part, free, catalog, writer)
        counts.update(moved=moved, merged=merged, kept=len(addresses) - moved - merged)
    return counts


def warn_of_copied_sources(sources: Sequence[Source], catalog: Catalog) -> None:
    """Warns if a folder that is new to the store holds the files of a stored source, whose rows it would double."""
    named_roots = {source.root for source in sources}
    other_roots = [root for root in catalog.sources if root not in named_roots]
    new_folders = [source.root for source in sources if source.kind == "folder" and source.root not in catalog.parts_of]
    if not new_folders or not 0 < len(other_roots) <= MAX_HINTED_SOURCES:
        return
    for stored in _stored_sources(catalog, other_roots):
        for folder in new_folders[:MAX_HINTED_SOURCES]:
            move = stored.find_at(folder)
            if move and move.old != move.new:
                message = (
                    "%s seems to hold a copy of %s, so each image gets a second row, without its labels and columns. "
                    "If the copy takes the place of the original, run: embedstore relocate %s %s"
                )
                log.warning(message, folder, stored.root, catalog.store.root, folder)


def _stored_sources(catalog: Catalog, roots: Sequence[str]) -> list[StoredSource]:
    """Reads the sources' rows, one part at a time. Links are left out, since they do not move with their manifest."""
    sources = {root: StoredSource(root) for root in roots}
    store = catalog.store
    for part in sorted({part for root in roots for part in catalog.parts_of[root]}):
        table = store.read(store.parts[part], ["uri", "source", "size", "version", "content_hash"])
        is_single_link = pc.starts_with(pc.field("version"), UNVERSIONED)
        table = table.filter(pc.field("source").isin(list(roots)) & ~is_single_link)
        positions_by_root = defaultdict(list)
        for position, root in enumerate(table["source"].to_pylist()):
            positions_by_root[root].append(position)

        for root, positions in positions_by_root.items():
            source = sources[root]
            extremes = pc.min_max(table["uri"].take(positions)).as_py().values()
            files = [container_of(uri) or uri for uri in extremes]
            source.folder = common_folder(files if source.folder is None else [*files, source.folder])
            source.sample += table.take(positions[:: max(1, len(positions) // SAMPLED_ROWS)]).to_pylist()
    return list(sources.values())


def _is_there(row: Row, move: Move) -> bool:
    """Returns whether a row's file is at its new address.

    A single image must have the same bytes. A container or a video is too large to read, and an unread row's bytes
    are not known, so those need only exist.
    """
    file, fragment = split_row(move.applied(row["uri"]), row["version"])
    container = container_of(file)
    storage = storage_for(file)
    try:
        _, size, _ = storage.stat(container or file)
        if container or fragment or is_stand_in(row["content_hash"]):
            return not storage.is_folder(container or file)
        return bool(size == row["size"] and hashlib.sha256(storage.read(file)).hexdigest() == row["content_hash"])
    except OSError:
        return False
