"""Finds the "image not available" pictures that dead links redirect to, which must not be taken for the images."""

import re
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.encoding.catalog import Catalog
from embedstore.encoding.pending_writes import PendingWrites
from embedstore.formats.store.labels import is_set_by_user
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.writer import Writer
from embedstore.sources.items import UNVERSIONED, Failure
from embedstore.sources.link_versions import without_validators
from embedstore.vectors import with_columns

MIN_LINKS = 5  # a picture is a placeholder once this many links end at one address, and get the same bytes there
REASON = "it redirects to {}, as many other links do"
KEYS = ["version", "content_hash"]  # the version of a redirected link holds the address where it ended


def drop_placeholders(
    writer: Writer, catalog: Catalog, pending: PendingWrites, earlier_errors: Iterable[str]
) -> list[Failure]:
    """Removes the listed rows that show a placeholder, and returns a failure for each.

    They also leave the run's counts. A row that the user has labelled stays.
    """
    store = writer.store
    placeholders = _find_placeholders(store, earlier_errors)
    if not len(placeholders):
        return []

    failures = []
    seen_hashes = set()
    for part, file in enumerate(store.parts):
        rows = _read_redirects(store, file, ["uri", "path", "origin", *KEYS]).join(
            placeholders, KEYS, join_type="inner"
        )
        was_listed = catalog.was_listed(rows["uri"].to_pylist())
        rows = rows.filter(~is_set_by_user(rows["origin"]) & was_listed)
        uris = rows["uri"].to_pylist()
        writer.remove(part, uris)

        for row, catalog_row in zip(rows.to_pylist(), catalog.find(uris), strict=True):
            content_hash = row["content_hash"]
            _, rows_with_content = pending.contents.stored_rows([content_hash])  # when the run began
            is_copy = content_hash in seen_hashes or len(rows_with_content) > 0
            seen_hashes.add(content_hash)
            if catalog_row in rows_with_content:
                pending.counts["unchanged"] -= 1
            elif is_copy:
                pending.counts["reused"] -= 1
            else:
                pending.counts["encoded"] -= 1
            target = row["version"].partition(" ")[2]
            failures.append(Failure(row["uri"], row["path"], REASON.format(target)))
    return failures


def _read_redirects(store: Snapshot, file: str, columns: list[str]) -> pa.Table:
    """Reads a part's rows of redirected links, with versions that hold only the address where each ended."""
    is_redirected = pc.starts_with(pc.field("version"), f"{UNVERSIONED} ")
    rows = store.read(file, columns).filter(is_redirected)
    return with_columns(rows, version=without_validators(rows["version"]))


def _find_placeholders(store: Snapshot, earlier_errors: Iterable[str]) -> pa.Table:
    """Returns the `KEYS` of each placeholder. An address that an earlier run's error names is one already."""
    redirects = pa.concat_tables(_read_redirects(store, file, KEYS) for file in store.parts)
    link_counts = redirects.group_by(KEYS).aggregate([([], "count_all")])

    pattern = re.compile(REASON.format("(.*)"))
    known_versions = []
    for error in earlier_errors:
        if match := pattern.fullmatch(error):
            known_versions.append(f"{UNVERSIONED} {match[1]}")
    is_known = pc.field("version").isin(pa.array(known_versions, pa.string()))
    return link_counts.filter((pc.field("count_all") >= MIN_LINKS) | is_known)
