"""After a whole run: removing the rows, and the failures, of images that the sources no longer hold."""

import logging
from collections.abc import Collection, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.encoding.catalog import Catalog
from embedstore.encoding.coordinator import Coordinator
from embedstore.formats.store.failures import FailureLog
from embedstore.formats.store.writer import Writer
from embedstore.sources.source import Source

log = logging.getLogger(__name__)


def prune_rows(sources: Sequence[Source], run: Coordinator, catalog: Catalog, writer: Writer) -> int:
    roots, pruned = [], 0
    for source in sources:
        if source in run.incomplete:
            log.warning("Nothing is pruned from %s, because it could not be listed completely.", source.root)
        elif not run.listed[source]:
            log.warning("Nothing is pruned from %s, because it lists no image and may be unmounted.", source.root)
        else:
            roots.append(source.root)
    for part in catalog.parts_with_unlisted(roots):
        table = writer.read(part)
        named = pc.is_in(table["source"], pa.array(roots, pa.string())).to_numpy()
        if (gone := named & ~catalog.was_listed(table["uri"].to_pylist())).any():
            writer.replace(part, table.filter(~gone))
            pruned += int(gone.sum())
    return pruned


def prune_failures(failures: FailureLog, roots: Collection[str], run: Coordinator, catalog: Catalog) -> None:
    """Those of earlier runs that this one has tried again, or would have if they were still below `roots`."""
    below, earlier = tuple(f"{root}{mark}" for root in roots for mark in "/#"), list(failures.uris - run.failed.keys())
    for uri, listed in zip(earlier, catalog.was_listed(earlier), strict=True):
        if listed or f"{uri}/".startswith(below):
            failures.remove(uri)
    failures.publish()
