"""After a whole run: removing the rows, and the failures, of images that the sources no longer hold."""

import logging
from collections.abc import Collection, Sequence
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.encoding.catalog import Catalog
from embedstore.encoding.coordinator import Coordinator
from embedstore.formats.store.failures import FailureLog
from embedstore.formats.store.writer import Writer
from embedstore.sources.source import Source
from embedstore.storage.credentials import without_credentials

log = logging.getLogger(__name__)


def prune_rows(sources: Sequence[Source], run: Coordinator, catalog: Catalog, writer: Writer) -> int:
    roots, pruned, kept = [], 0, 0
    for source in sources:
        if source in run.incomplete:
            log.warning("Nothing is pruned from %s, because it could not be listed completely.", source.root)
        elif not run.listed[source]:
            log.warning("Nothing is pruned from %s, because it lists no image and may be unmounted.", source.root)
        else:
            roots.append(source.root)
    store = writer.store
    for part in catalog.parts_with_unlisted(roots):
        table = store.read(writer.parts[part], ["uri", "source"])
        named = pc.is_in(table["source"], pa.array(roots, pa.string())).to_numpy()
        gone = named & ~catalog.was_listed(uris := table["uri"].to_pylist())
        spared = [n for n in np.flatnonzero(gone) if run.system_places and _is_within(uris[n], run.system_places)]
        gone[spared], kept = False, kept + len(spared)
        if gone.any():
            writer.remove(part, table["uri"].filter(gone).to_pylist())
            pruned += int(gone.sum())
    if kept:
        fix = "To remove them, name those folders with --exclude."
        log.warning("%d rows are from recycle bins, snapshots or thumbnail folders, and are not pruned. %s", kept, fix)
    return pruned


def _is_within(uri: str, places: set[str]) -> bool:
    return not places.isdisjoint(accumulate(uri.split("/"), "{}/{}".format))


def prune_failures(failures: FailureLog, roots: Collection[str], run: Coordinator, catalog: Catalog) -> None:
    """Those of earlier runs that this one has tried again, or would have if they were still below `roots`."""
    below, earlier = tuple(f"{root}{mark}" for root in roots for mark in "/#"), list(failures.uris - run.failed.keys())
    for uri, listed in zip(earlier, catalog.was_listed(earlier), strict=True):
        if listed or without_credentials(uri) != uri or f"{uri}/".startswith(below):
            failures.remove(uri)
    failures.publish()
