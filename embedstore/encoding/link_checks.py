"""Asks web servers, once a week, whether the images behind a source's stored links have changed."""

from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, cast

import numpy as np
import pyarrow.compute as pc

from embedstore.encoding.catalog import Catalog
from embedstore.errors import EmbedstoreError
from embedstore.formats.store.rows import Row
from embedstore.formats.store.writer import Writer
from embedstore.sources.items import Item
from embedstore.sources.link_versions import revision_in
from embedstore.sources.source import Source
from embedstore.storage.locations import request_each, storage_for
from embedstore.vectors import Indices

if TYPE_CHECKING:
    from embedstore.storage.http import Web

INTERVAL = timedelta(weeks=1)


class LinkChecker:
    """Finds the stored links that must be downloaded again.

    The time of the last check is kept for each source and not for each row, so that a check rewrites no part.
    """

    def __init__(self, catalog: Catalog, writer: Writer) -> None:
        self._catalog = catalog
        self._writer = writer
        self._now = datetime.now(UTC)
        self._checked_sources: set[Source] = set()

    def start_check(self, source: Source) -> bool:
        """Returns whether this run checks the links of a source, which it does unless a run did so this week."""
        last_check = self._writer.state.links_checked.get(source.root)
        if last_check and self._is_recent(datetime.fromisoformat(last_check)):
            return False
        self._checked_sources.add(source)
        return True

    def stale(self, source: Source, links: list[Item], rows: Indices) -> list[bool]:
        """Returns whether each link may have changed. `rows` are the links' rows in the catalog."""
        stored = self._stored(links, rows)
        was_checked_before = source.root in self._writer.state.links_checked

        def is_stale(link: Item) -> bool:
            row = stored.get(link.uri)
            if row is None:  # this run has removed it meanwhile
                return True
            if row["size"] is None:  # its vector was imported, so there are no bytes that could have changed
                return False
            is_just_downloaded = not was_checked_before and row["added"] and self._is_recent(row["added"])
            return not is_just_downloaded and _may_have_changed(link, row["version"])

        return request_each(is_stale, links, [link.uri for link in links])

    def finish(self, incomplete: set[Source]) -> None:
        """Records the time of this run's checks, for the sources that were listed to their end."""
        complete = self._checked_sources - incomplete
        for source in complete:
            self._writer.state.links_checked[source.root] = self._now.isoformat()
        if complete:
            self._writer.save_state()

    def _is_recent(self, time: datetime) -> bool:
        return self._now - time < INTERVAL

    def _stored(self, links: list[Item], rows: Indices) -> dict[str, Row]:
        """Reads the links' sizes and versions, and when they were added, by uri."""
        store = self._catalog.store
        uris = [link.uri for link in links]
        stored = {}
        for part in np.unique(self._catalog.rows["part"][rows]).tolist():
            table = store.read(store.parts[part], ["uri", "size", "version", "added"])
            for row in table.filter(pc.field("uri").isin(uris)).to_pylist():
                stored[row["uri"]] = row
        return stored


def _may_have_changed(link: Item, version: str) -> bool:
    """Asks the server. If it cannot say, the image is downloaded, and that records any failure."""
    revision = revision_in(version)
    if not revision.validator:
        return True
    web = cast("Web", storage_for(link.uri))
    try:
        return not web.is_unchanged(link.link or link.uri, revision)
    except (OSError, EmbedstoreError):
        return True
