"""Removes the rows and the failures of images that the sources no longer hold, after a whole run."""

import logging
from collections.abc import Collection, Sequence
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from embedstore.encoding.catalog import Catalog
from embedstore.encoding.coordinator import Coordinator
from embedstore.formats.store.failures import FailureLog
from embedstore.formats.store.fragments import Kind, are_fragments, split_name
from embedstore.formats.store.writer import Writer
from embedstore.sources.items import kind_of_file
from embedstore.sources.source import Source
from embedstore.storage.credentials import without_credentials

log = logging.getLogger(__name__)


def prune_rows(sources: Sequence[Source], coordinator: Coordinator, catalog: Catalog, writer: Writer) -> int:
    """Removes the rows of these sources that the run did not list, and returns their number."""
    roots = _prunable_roots(sources, coordinator)
    store = writer.store
    pruned = 0
    spared = 0
    unsought = 0
    kinds = {kind for source in sources for kind in source.kinds}
    for part in catalog.parts_with_unlisted(roots):
        table = store.read(writer.parts[part], ["uri", "source", "version"])
        uris = table["uri"].to_pylist()
        is_prunable = pc.is_in(table["source"], pa.array(roots, pa.string())).to_numpy()
        is_gone = is_prunable & ~catalog.was_listed(uris)
        if len(catalog.fragments):
            is_unsought = is_gone & _are_unsought(table, kinds)
            is_gone &= ~is_unsought
            unsought += int(is_unsought.sum())
        if coordinator.system_folders:  # they were not listed, so their images may well be there
            for position in np.flatnonzero(is_gone):
                if _is_within(uris[position], coordinator.system_folders):
                    is_gone[position] = False
                    spared += 1
        if is_gone.any():
            writer.remove(part, table["uri"].filter(is_gone).to_pylist())
            pruned += int(is_gone.sum())

    if spared:
        fix = "To remove them, name those folders with --exclude."
        message = "%d rows are from recycle bins, snapshots or thumbnail folders, and are not pruned. %s"
        log.warning(message, spared, fix)
    if unsought:
        log.info("%d rows are of videos or PDFs, which this run did not look for, and are not pruned.", unsought)
    return pruned


def _are_unsought(rows: pa.Table, kinds: Collection[Kind]) -> NDArray[np.bool_]:
    """Returns whether each row is a fragment of a file that a listing of these `kinds` skips by its name."""
    is_unsought = are_fragments(rows["version"]).copy()
    for position in np.flatnonzero(is_unsought).tolist():
        file, _ = split_name(rows["uri"][position].as_py())
        is_unsought[position] = kind_of_file(file) not in (None, *kinds)
    return is_unsought


def _prunable_roots(sources: Sequence[Source], coordinator: Coordinator) -> list[str]:
    """Returns the roots of the sources whose listing can be trusted, and warns of the others."""
    roots = []
    for source in sources:
        if source in coordinator.incomplete:
            log.warning("Nothing is pruned from %s, because it could not be listed completely.", source.root)
        elif not coordinator.listed[source]:
            log.warning("Nothing is pruned from %s, because it lists no image and may be unmounted.", source.root)
        else:
            roots.append(source.root)
    return roots


def _is_within(uri: str, folders: set[str]) -> bool:
    """Returns whether a uri is one of the folders, or lies below one."""
    prefixes = accumulate(uri.split("/"), "{}/{}".format)  # a, a/b, a/b/c
    return not folders.isdisjoint(prefixes)


def prune_failures(failures: FailureLog, roots: Collection[str], coordinator: Coordinator, catalog: Catalog) -> None:
    """Removes the earlier failures that this run has tried again, or would have if they were still below `roots`."""
    folder_prefixes = [f"{root}/" for root in roots]
    member_prefixes = [f"{root}#" for root in roots]
    prefixes = tuple(folder_prefixes + member_prefixes)
    earlier_uris = list(failures.uris - coordinator.failed.keys())
    for uri, was_listed in zip(earlier_uris, catalog.was_listed(earlier_uris), strict=True):
        if was_listed or without_credentials(uri) != uri or f"{uri}/".startswith(prefixes):
            failures.remove(uri)
    failures.publish()
