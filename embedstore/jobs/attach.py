"""Joins a table of the user's own columns to a store, or the work in another store. It needs no image and no model."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from embedstore.errors import EmbedstoreError, a_few
from embedstore.formats.store.carry_over import carry_over
from embedstore.formats.store.change import About
from embedstore.formats.store.folding import writing
from embedstore.formats.store.hash_index import ABSENT
from embedstore.formats.store.metadata import RECORDED
from embedstore.formats.store.reader import Snapshot, condition_of
from embedstore.formats.store.suggested import note_suggested, suggested
from embedstore.formats.store.writer import Writer
from embedstore.sources.attachments import Attachment
from embedstore.sources.columns import ColumnNames
from embedstore.sources.joining import Join, join
from embedstore.storage.locations import Location, absolute, listed, storage_for
from embedstore.tables.in_memory import TableInput, as_file
from embedstore.vectors import Indices

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AttachSummary:
    """Says how many images the table named, and which columns were attached and dropped."""

    images: int
    columns: list[str]
    """The attached columns, under the names that they have in the store."""
    dropped: list[str]


def attach(
    store: Location,
    file: TableInput | None = None,
    *,
    path_column: str | None = None,
    drop: Sequence[str] = (),
    clear_empty: bool = False,
    where: str | None = None,
) -> AttachSummary:
    """Removes the columns `drop`, then adds or updates the columns of the table `file`, for the images that it names.

    An empty cell changes nothing, unless `clear_empty`. It is all one change, which `undo` takes back.
    With `where`, an SQL condition, only the images that meet it get values.

    `file` may be another store. Its labels and columns then go to the images with the same bytes, with their ranks.
    """
    file = as_file(file)
    if file is not None and storage_for(absolute(file)).is_folder(absolute(file)):
        if path_column or drop or clear_empty:
            raise EmbedstoreError("--path-column, --drop and --clear-empty are for a table, and not for a store.")
        return _attach_store(Snapshot.open(store), Snapshot.open(file), where)
    if drop and where is not None:
        raise EmbedstoreError("A column is dropped from every image. Drop it without a condition.")
    opened = Snapshot.open(store)
    table = _read_table(file, path_column, clear_empty=clear_empty) if file else None
    if not table and not drop:
        raise EmbedstoreError("Give a FILE, or --drop COLUMN.")

    with writing(opened.root, opened.space) as writer:
        snapshot = writer.store
        dropped = _columns_to_drop(snapshot, listed(drop), writer.state.dropped)
        matched = None
        images = 0
        columns = []
        arguments = []  # as the history shows them
        if table:
            matched, images = _match_images(snapshot, table, where, clear_empty=clear_empty)
            columns = list(table.names_in(snapshot).values())
            arguments.append(table.name)
        dropped_user_columns = [name for name in dropped if name in snapshot.user_columns]
        arguments += [f"--drop {name}" for name in dropped_user_columns]
        empty_cells = join(snapshot, About("attach", " ".join(arguments)), matched, dropped_user_columns)
        _drop_recorded(writer, [name for name in dropped if name in RECORDED.names])
    if empty_cells:
        message = "%d cells of %s are empty, and their values stay. To clear them, add --clear-empty."
        log.warning(message, empty_cells, file)
    return AttachSummary(images, columns, dropped)


def _read_table(file: Location, path_column: str | None, *, clear_empty: bool) -> Attachment:
    """Reads the table to attach, with one row for each image."""
    table = Attachment(absolute(file), ColumnNames(path_column).attachment_names)
    if not table.columns:
        raise EmbedstoreError(f"{file} has no other column to attach.")
    table.refuse_conflicts()
    if not clear_empty:
        table.warn_of_bare_rows()
    table.merge_shared_images()
    return table


def _attach_store(store: Snapshot, other: Snapshot, where: str | None) -> AttachSummary:
    """Carries another store's labels and columns over, and its note of which images were picked for labelling."""
    if store.root == other.root:
        raise EmbedstoreError(f"{store.root} cannot be attached to itself. Give the new store, and then the old one.")
    with writing(store.root, store.space) as writer:
        snapshot = writer.store
        wanted = None
        if condition := condition_of(where):
            wanted = pa.concat_tables(snapshot.read(part, ["uri"], condition) for part in snapshot.parts)["uri"]
        carried = carry_over(other, snapshot, About("attach", other.root), wanted)
    if not carried.images and carried.missing:
        raise EmbedstoreError(f"{store.root} has no image that has a label or a value in {other.root}. Encode them.")
    note_suggested(store, suggested(other))

    if not carried.images:
        log.warning("%s has no label or value for any of these images.", other.root)
    if carried.missing:
        message = "%d images with a label or a value in %s are missing here, such as %s. Encode them, and attach again."
        log.warning(message, len(carried.missing), other.root, a_few(carried.missing))
    if carried.overruled:
        log.warning("%d values stay as they are, because they outrank those of %s.", carried.overruled, other.root)
    return AttachSummary(carried.images, carried.columns, dropped=[])


def _columns_to_drop(store: Snapshot, names: Sequence[str], dropped_before: Sequence[str]) -> list[str]:
    """Returns the names as the store spells them, and raises if one cannot be dropped.

    A column that is already gone is not an error, so that a command can be repeated.
    """
    columns = [name if name.lower() in dropped_before else store.column(name) for name in names]
    for name in columns:
        if name not in store.metadata.names and name.lower() not in dropped_before and name not in RECORDED.names:
            raise EmbedstoreError(f"{name} is not one of your columns, and cannot be dropped.")
    return columns


def _match_images(store: Snapshot, table: Attachment, where: str | None, *, clear_empty: bool) -> tuple[Join, int]:
    """Matches the table's rows to the store's images. Returns the join, and the number of images that it names."""
    rows = dict(zip(store.parts, table.match(store), strict=True))
    table.names.report()
    named = _count_named(rows)
    if not named:
        raise EmbedstoreError(f"{table.file} names no image of {store.root}. Check --path-column.")
    if condition := condition_of(where):
        for part, table_rows in rows.items():
            meeting = condition(store.read(part, condition.needs(store.columns)))
            rows[part] = np.full_like(table_rows, ABSENT)
            rows[part][meeting] = table_rows[meeting]
    images = _count_named(rows)
    if images < named:
        log.warning("%d of the named images do not meet the condition, and are left as they are.", named - images)
    return Join(table, rows, clear_empty=clear_empty), images


def _count_named(rows: dict[str, Indices]) -> int:
    """Counts the images that have a row of the table, over all parts."""
    return sum(int((table_rows != ABSENT).sum()) for table_rows in rows.values())


def _drop_recorded(writer: Writer, names: list[str]) -> None:
    """Drops columns that were recorded from the images. They may be private, so the history keeps no copy."""
    if not names:
        return

    def without_columns(rows: pa.Table) -> pa.Table:
        return rows.drop_columns([name for name in names if name in rows.column_names])

    for part in range(len(writer.parts)):
        writer.change_columns(part, without_columns)
