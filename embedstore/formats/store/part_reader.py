"""Assembles the rows of one part from its files and the history, as a snapshot of the store sees them."""

from collections.abc import Collection
from typing import TYPE_CHECKING

import pyarrow as pa

from embedstore.formats.footer import read_footer
from embedstore.formats.store.change import KEYS, Change
from embedstore.formats.store.column_types import read_metadata
from embedstore.formats.store.extras import EXTRAS, Extra
from embedstore.formats.store.files import metadata_file, read_store_file, sheet_of, sidecar_file
from embedstore.formats.store.labels import LABEL, Cells, column_behind
from embedstore.formats.store.metadata import DEPARTURE, aligned, unpacked
from embedstore.formats.store.rows import PART_COLUMNS, nfc_column
from embedstore.formats.store.value_types import conformed
from embedstore.vectors import with_columns

if TYPE_CHECKING:
    from embedstore.formats.store.reader import Snapshot

MAX_READS = 3  # of one part: the first, one more if a row has moved, and one more if a later change needs the keys


def read_part(store: "Snapshot", part: str, wanted: set[str]) -> pa.Table:
    """Reads at least the wanted columns of a part, under the names that they are stored by."""
    extras = [extra for extra in EXTRAS if extra.column in wanted or extra.has_column in wanted]
    names = {column_behind(name) for name in wanted}
    for extra in extras:
        names -= {extra.column, extra.has_column}
    sidecar_columns = names.difference(PART_COLUMNS)
    changeable = sidecar_columns | (names & {LABEL})  # the columns that a change in the history can set
    sheet = sheet_of(part)

    # A sidecar is joined by uri. Extra vectors, changes and the inbox need the content hash too.
    keys = {"uri"} if sidecar_columns else set()
    if extras or store.log.affecting(sheet, changeable) or (LABEL in names and store.inbox.files):
        keys = set(KEYS)

    for attempt in range(MAX_READS):
        part_columns = [name for name in PART_COLUMNS if name in names or name in keys]
        rows = unpacked(read_store_file(store.root, part, part_columns))
        rows, has_every_row = _join_metadata(store, part, rows, sidecar_columns)
        later = _later_changes(store, sheet, changeable)
        if later and keys != set(KEYS):
            keys = set(KEYS)  # read again, since a change finds its rows by their keys
        elif has_every_row or attempt > 0:
            break
        # Otherwise a writer has moved a row between the reads of the part and of its sidecar.

    space, _ = read_footer(rows.schema, "store", part)
    store.space.require(space, ours=store.root, theirs=part, fix=f"Run: embedstore verify {store.root}")
    for extra in extras:
        rows = _join_extra(store, part, rows, extra, with_values=extra.column in wanted)
    if LABEL in names:
        rows = with_columns(rows, label=nfc_column(rows[LABEL]))
        if store.inbox.files:
            rows = store.inbox.applied(rows)
    return _as_of_snapshot(store, rows, sheet, changeable, later)


def read_departed(store: "Snapshot", file: str, columns: Collection[str]) -> pa.Table:
    """Reads the keys, the departure and these columns from a file of `departed/`."""
    rows = unpacked(read_store_file(store.root, file, [*KEYS, DEPARTURE, *columns]))
    return _as_of_snapshot(store, rows, sheet_of(file), columns, store.log.later())


def _later_changes(store: "Snapshot", sheet: str, columns: set[str]) -> list[Change]:
    """Returns the changes to these columns that were committed after the snapshot."""
    if not columns:
        return []
    return [change for change in store.log.later() if change.affects(sheet, columns)]


def _as_of_snapshot(
    store: "Snapshot", rows: pa.Table, sheet: str, columns: Collection[str], later: list[Change]
) -> pa.Table:
    """Brings columns that were just read to the snapshot's state: applies pending changes, and reverts later ones."""
    for change in store.log.affecting(sheet, columns):
        rows = change.applied(rows, sheet, columns)
    for change in reversed(later):
        rows = change.applied(rows, sheet, columns, backward=True)
    for name in columns:
        # The cells are empty if a source has brought the column, or another type of it, since the snapshot.
        cells = Cells.of(rows, name).as_type_or_empty(store.type_of(name))
        rows = cells.put_into(rows, name)
    return rows


def _join_metadata(store: "Snapshot", part: str, rows: pa.Table, names: set[str]) -> tuple[pa.Table, bool]:
    """Adds those of the columns that the part's file in `metadata/` has. Also returns whether it had every row."""
    file = metadata_file(part)
    if not names or file not in store.sidecars:
        return rows, True
    sidecar = unpacked(read_metadata(store.root, store.sidecars[file], ["uri", *names]))
    sidecar = aligned(sidecar, rows["uri"])
    columns = {name: sidecar[name] for name in sidecar.column_names if name != "uri"}
    has_every_row = sidecar["uri"].null_count == 0
    return with_columns(rows, **columns), has_every_row


def _join_extra(store: "Snapshot", part: str, rows: pa.Table, extra: Extra, *, with_values: bool) -> pa.Table:
    """Adds the column that says which rows have this kind of extra vectors, and with `with_values` the vectors too."""
    fields = {"content_hash": pa.string()}
    if with_values:
        fields[extra.column] = pa.binary()
    schema = pa.schema(fields)

    file = sidecar_file(part, extra.folder)
    has_file = file in store.extra_files(extra)
    sidecar = read_store_file(store.root, file, schema.names) if has_file else schema.empty_table()
    sidecar = conformed(aligned(sidecar, rows["content_hash"], "content_hash"), schema)

    columns = {extra.has_column: sidecar["content_hash"].is_valid()}
    if with_values:
        columns[extra.column] = sidecar[extra.column]
    return with_columns(rows, **columns)
