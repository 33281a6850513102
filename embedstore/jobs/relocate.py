"""relocate: tells a store where its images are now."""

import logging
from dataclasses import dataclass

from embedstore.encoding.catalog import Catalog
from embedstore.encoding.relocation import carry_out, find_moves, refuse_merging
from embedstore.errors import EmbedstoreError, a_few
from embedstore.formats.store.failures import FailureLog
from embedstore.formats.store.folding import fold, writing
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.restore import restore_work
from embedstore.formats.store.rows import VectorRequirements
from embedstore.storage.locations import Location, absolute, storage_for

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RelocateSummary:
    """Says which sources were found in the new place, and what became of their rows."""

    sources: dict[str, str]
    """The new address of each source, by its old one."""
    moved: int
    merged: int
    """The rows whose image had a second row at the new address. That one stays, and gets their labels and columns."""
    kept: int
    """The rows that keep their old address, because the row at the new one has other values."""


def relocate(store: Location, place: Location, *, old: Location | None = None) -> RelocateSummary:
    """Gives the rows of each source that is now in `place` their new address, whether or not the old one still exists.

    `place` is the source itself, or a folder above it. A source is recognised by a sample of its files. With `old`,
    only the sources at or below that address are looked for. No image is encoded, and labels and columns stay.
    """
    opened = Snapshot.open(store)
    new_place = absolute(place)
    if not storage_for(new_place).exists(new_place):
        raise EmbedstoreError(f"{new_place} does not exist. Expected the folder or the archive that holds the images.")

    with writing(opened.root, opened.space) as writer:
        catalog = Catalog(writer.store, VectorRequirements())
        roots = catalog.sources if old is None else _sources_at(old, catalog)
        found = find_moves(catalog, new_place, roots)
        if not found:
            raise EmbedstoreError(
                f"{new_place} does not hold the images of {a_few(roots) or 'any source'} under the same names. "
                "Name the source's new place, or a folder above it. Nothing was changed."
            )
        moves = [move for move in found if move.old != move.new]
        refuse_merging(moves)
        counts = carry_out(moves, catalog, writer)
        restore_work(writer, fold)

        failures = FailureLog(writer)  # the next run finds those that still fail, at their new address
        for uri in list(failures.uris):
            if any(move.applied(uri) != uri for move in moves):
                failures.remove(uri)
        failures.publish()

    found_roots = {move.source for move in found}
    if others := [root for root in roots if root not in found_roots]:
        log.info("These sources are not in %s, and stay as they are: %s.", new_place, a_few(others))
    if counts["kept"]:
        message = "%d rows keep their old address, because the row at the new one has another label or value."
        log.warning(message, counts["kept"])
    sources = {move.source: move.applied(move.source) for move in moves}
    return RelocateSummary(sources, counts["moved"], counts["merged"], counts["kept"])


def _sources_at(old: Location, catalog: Catalog) -> list[str]:
    """Returns the stored sources at or below an address. It may be spelled as stored, though it is a link by now."""
    spellings = {str(old).rstrip("/"), absolute(old)}
    prefixes = tuple(f"{spelling}/" for spelling in spellings)
    roots = [root for root in catalog.sources if f"{root}/".startswith(prefixes)]
    if not roots:
        raise EmbedstoreError(f"{catalog.store.root} has no source {old}. It has {a_few(catalog.sources, 6)}.")
    return roots
