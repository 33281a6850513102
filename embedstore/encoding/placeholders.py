"""Dead links often redirect to one "image not available" picture, which must not be taken for the image."""

import re
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.encoding.catalog import Catalog
from embedstore.encoding.pending_writes import PendingWrites
from embedstore.formats.store.hash_index import ABSENT
from embedstore.formats.store.labels import is_users
from embedstore.formats.store.writer import Writer
from embedstore.sources.items import UNVERSIONED, Failure

MANY = 5  # links that end at one address, and get the same bytes there
REASON = "it redirects to {}, as many other links do"


def drop_placeholders(writer: Writer, catalog: Catalog, ledger: PendingWrites, errors: Iterable[str]) -> list[Failure]:
    """Their rows become failures, and leave the run's counts. A row that the user has labelled stays.

    An address that the `errors` of earlier runs name is a placeholder already.
    """
    store, keys, failures, seen = writer.store, ["version", "content_hash"], list[Failure](), set[str]()
    redirected = pc.starts_with(pc.field("version"), f"{UNVERSIONED} ")
    ends = pa.concat_tables(store.read(file, keys).filter(redirected) for file in store.parts)
    known = [f"{UNVERSIONED} {found[1]}" for each in errors if (found := re.fullmatch(REASON.format("(.*)"), each))]
    is_shared = (pc.field("count_all") >= MANY) | pc.field("version").isin(pa.array(known, pa.string()))
    shared = ends.group_by(keys).aggregate([([], "count_all")]).filter(is_shared)
    for part, file in enumerate(store.parts if len(shared) else ()):
        rows = store.read(file, ["uri", "path", "origin", *keys]).join(shared, keys, join_type="inner")
        rows = rows.filter(~is_users(rows["origin"]) & catalog.was_listed(rows["uri"].to_pylist()))
        writer.remove(part, rows["uri"].to_pylist())
        for row, found in zip(rows.to_pylist(), catalog.find(rows["uri"].to_pylist()), strict=True):
            is_copy = row["content_hash"] in seen or len(ledger.contents.stored_rows([row["content_hash"]])[0])
            ledger.counts["unchanged" if found != ABSENT else "reused" if is_copy else "encoded"] -= 1
            seen.add(row["content_hash"])
            reason = REASON.format(row["version"].partition(" ")[2])
            failures.append(Failure(row["uri"], row["path"], reason))
    return failures
