"""Builds the store's rows for imported vectors, and appends them a whole part at a time."""

import logging
from collections import Counter
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa

from embedstore.encoding.catalog import REPEATED, Catalog
from embedstore.encoding.importing.path_tables import PathTable
from embedstore.encoding.importing.places import Address, Place, written_names
from embedstore.encoding.importing.shards import Batch
from embedstore.encoding.unread import FILE_COLUMNS, read_file_columns, unread_columns
from embedstore.errors import a_few
from embedstore.formats.store.hash_index import ABSENT
from embedstore.formats.store.labels import LABEL, Cells, Origin
from embedstore.formats.store.metadata import ADDED, UPDATED
from embedstore.formats.store.rows import IMPORTED, VectorRequirements, strip_column_credentials
from embedstore.formats.store.value_types import conformed, stacked
from embedstore.formats.store.writer import Writer
from embedstore.sources.attachments import stored_names, warn_of_renamed_columns
from embedstore.vectors import to_column

log = logging.getLogger(__name__)


class Appender:
    """Adds the images that the store lacks. A row and its columns are one write, so a rerun resumes by uri alone."""

    def __init__(self, writer: Writer, *, read_files: bool) -> None:
        self.counts: Counter[str] = Counter()
        self.column_names: dict[str, str] = {}  # from the tables' headings to the store's
        self._writer = writer
        self._read_files = read_files
        self._catalog = Catalog(writer.store, VectorRequirements())
        self._user_columns = self._catalog.store.user_columns
        self._waiting: list[pa.Table] = []  # rows that do not fill a part yet
        self._first_repeat = ""

    def add(self, batch: Batch, table: PathTable, place: Place) -> None:
        """Queues the new images of a batch, and writes a part whenever there are enough."""
        addresses = [place.address(name, table.file) for name in written_names(batch.rows[table.path_heading])]
        catalog_rows = self._catalog.mark_listed([address.uri for address in addresses])
        is_new = catalog_rows == ABSENT
        is_repeated = catalog_rows == REPEATED
        self.counts.update(
            imported=int(is_new.sum()), repeated=int(is_repeated.sum()), unchanged=int((catalog_rows >= 0).sum())
        )
        if is_repeated.any() and not self._first_repeat:
            self._first_repeat = addresses[is_repeated.argmax()].uri
        if not is_new.any():
            return
        if not is_new.all():
            addresses = [addresses[position] for position in np.flatnonzero(is_new)]
            batch = batch._replace(rows=batch.rows.filter(is_new), vectors=batch.vectors[is_new])

        self._waiting.append(self._build_rows(addresses, batch, table))
        while sum(map(len, self._waiting)) >= (room := self._writer.room):
            rows = stacked(self._waiting)
            self._writer.append(rows.slice(0, room))
            self._waiting = [rows.slice(room)] if len(rows) > room else []

    def finish(self) -> None:
        """Writes the remaining rows, and warns of whatever was not stored as the tables had it."""
        if self._waiting:
            self._writer.append(stacked(self._waiting))
            self._waiting = []
        if self._first_repeat:
            message = "%d rows name the same image as an earlier row, such as %s. Its first row counts."
            log.warning(message, self.counts["repeated"], self._first_repeat)
        warn_of_renamed_columns(self.column_names)
        if dropped := [name for name in self.column_names.values() if name not in self.columns]:
            log.warning("These columns are left out, because you have dropped them: %s.", a_few(dropped, 10))

    @property
    def columns(self) -> list[str]:
        """The user's columns that the imported rows have."""
        names = dict.fromkeys(self.column_names.values())
        return [name for name in names if name.lower() not in self._writer.state.dropped]

    def _build_rows(self, addresses: list[Address], batch: Batch, table: PathTable) -> pa.Table:
        uris, sources, paths = zip(*addresses, strict=True)
        files = read_file_columns(uris, only_local=True) if self._read_files else unread_columns(uris)
        self.counts["unread"] += files["size"].null_count
        now = pa.repeat(pa.scalar(datetime.now(UTC), ADDED.type), len(uris))
        columns = {
            "uri": uris,
            "source": sources,
            "path": paths,
            "embedding": to_column(batch.vectors),
            "encoder": pa.repeat(IMPORTED, len(uris)),
            ADDED.name: now,
            UPDATED.name: now,
            **{name: files[name] for name in FILE_COLUMNS.names},
        }
        rows = conformed(pa.table(columns), self._writer.schema)

        rows = _as_manifest_cells(table.labels_of(batch.rows)).put_into(rows, LABEL)
        self.column_names |= stored_names(table.other_headings, [*self._user_columns, *self.column_names.values()])
        for heading in table.other_headings:
            if self.column_names[heading] in self.columns:
                values = strip_column_credentials(batch.rows[heading].combine_chunks())
                rows = _as_manifest_cells(values).put_into(rows, self.column_names[heading])
        return rows


def _as_manifest_cells(values: pa.Array) -> Cells:
    """Gives a table's values the rank of a manifest's, so that whatever the user has set outranks them."""
    origins = np.where(values.is_valid(), Origin.MANIFEST, Origin.NOBODY).astype(np.int8)
    return Cells(values, origins)
