"""Joins a user's table to a store as one change, and decides which cells take its values, and in which type."""

import logging
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.formats.store.change import About
from embedstore.formats.store.commit import Proposal, commit
from embedstore.formats.store.hash_index import ABSENT
from embedstore.formats.store.labels import Cells, Mask, Origin, Rule, after_offer, outranks
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.rows import strip_column_credentials
from embedstore.formats.store.value_types import are_equal, converted, exact_type
from embedstore.sources.attachments import Attachment
from embedstore.sources.cells import infer_type, warn_of_unread_values
from embedstore.vectors import Indices

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Join:
    """A table, matched with the images of a store."""

    table: Attachment
    rows: Mapping[str, Indices]  # by part: for each image, the table's row that names it, or ABSENT
    origin: Origin = Origin.FILE
    clear_empty: bool = False  # whether an empty cell clears the stored value


def join(store: Snapshot, about: About, matched: Join | None, drop: Collection[str] = ()) -> int:
    """Drops some columns, then sets the table's. Returns the number of empty cells that left a value as it was."""
    updates: dict[str, ColumnUpdate] = {}

    def decide(file: str, rows: pa.Table) -> dict[str, Cells]:
        dropped = {name: Cells.empty(len(rows), pa.null()) for name in drop}
        updated = {name: update.cells(file, rows) for name, update in updates.items()}
        return dropped | updated

    def propose(snapshot: Snapshot) -> Proposal:
        files = [*snapshot.parts, *snapshot.departed]
        if matched:
            for heading, name in matched.table.names_in(snapshot).items():
                updates[name] = ColumnUpdate(snapshot, matched, heading, name, starts_empty=name in drop)
            if not drop:  # then only the parts in which the table names an image can change
                files = [part for part, rows in matched.rows.items() if (rows != ABSENT).any()]
        dropped_types = dict.fromkeys(drop, pa.null())
        updated_types = {name: update.data_type for name, update in updates.items()}
        return Proposal(dropped_types | updated_types, decide, files)

    commit(store, about, propose)
    overruled = sum(update.overruled for update in updates.values())
    if matched and overruled:
        message = "%d values that you set earlier stay, though %s has others. To replace them, `attach` it."
        log.warning(message, overruled, matched.table.file)
    return sum(update.spared for update in updates.values())


def join_manifest(store: Snapshot, table: Attachment, dropped: Collection[str], about: About) -> None:
    """Adds a manifest's columns to the store. It replaces no value of the user's, and revives no dropped column."""
    names = table.names_in(store)
    table.columns = {
        heading: column for heading, column in table.columns.items() if names[heading].lower() not in dropped
    }
    if table.columns:
        rows = dict(zip(store.parts, table.match(store, is_manifest=True), strict=True))
        join(store, about, Join(table, rows, Origin.MANIFEST))


class ColumnUpdate:
    """The change to one column, in a type that fits both the table's values and the stored values that stay."""

    def __init__(self, store: Snapshot, matched: Join, heading: str, name: str, *, starts_empty: bool) -> None:
        """`heading` is what the table calls the column, and `name` is what the store does."""
        if name.lower() != heading.lower():
            log.warning("embedstore has a column %r of its own, so yours is called %r.", heading, name)
        self.spared = 0  # stored values that stay because the table's cell is empty
        self.overruled = 0  # stored values that outrank the table's, and differ
        self._store = store
        self._join = matched
        self._name = name
        self._starts_empty = starts_empty
        self._is_from_user = matched.origin == Origin.FILE
        self._retyped: tuple[pa.Array, pa.Array] | None = None  # the store's texts, and what each becomes

        column = strip_column_credentials(matched.table.columns[heading].combine_chunks())
        needs_typing = matched.table.is_text and column.type == pa.string()
        self._texts = column if needs_typing else None  # kept in case the column has to stay text
        self._values = self._infer_type(column) if needs_typing else column
        if self._values.null_count == len(self._values):
            self._values = pa.nulls(len(self._values))
        elif needs_typing and self._values.type == pa.string():
            warn_of_unread_values(column, name)
        stored_type = pa.null() if starts_empty else store.type_of(name)
        self.data_type = self._choose_type(stored_type)
        self._values = _in_type(self._values, self.data_type)

    def cells(self, file: str, rows: pa.Table) -> Cells:
        """Returns the column of one file's stored rows as it is after the change."""
        stored = Cells.empty(len(rows), self.data_type) if self._starts_empty else Cells.of(rows, self._name)
        offer, is_offered, is_replaced = self._offer(file, stored)
        if stored.values.type != self.data_type:
            stored = self._in_new_type(stored, is_replaced)
        rule = Rule.REPLACING if self._is_from_user else Rule.BY_RANK
        updated = after_offer(stored, offer, is_offered, rule)

        has_value = np.asarray(stored.values.is_valid(), bool)
        is_spared = offer.is_set & ~is_offered & has_value
        self.spared += int(is_spared.sum())
        if not self._is_from_user:
            is_overruled = is_offered & ~are_equal(updated.values, offer.values)
            self.overruled += int(is_overruled.sum())
        return updated

    def _offer(self, file: str, stored: Cells) -> tuple[Cells, Mask, Mask]:
        """Returns the table's cell for each row, whether it says anything, and whether it replaces the stored one."""
        table_rows = self._join.rows.get(file, np.full(len(stored.origins), ABSENT))
        is_named = table_rows != ABSENT
        values = self._values.take(pa.array(table_rows, mask=~is_named))
        is_inherited = np.zeros(len(table_rows), bool)
        if (file_rows := self._join.table.file_rows.get(file)) is not None:
            # A fragment has its file's value, unless its own row has one.
            is_inherited = (file_rows != ABSENT) & ((table_rows == file_rows) | np.asarray(values.is_null(), bool))
            values = self._values.take(pa.array(np.where(is_inherited, file_rows, table_rows), mask=~is_named))
        origins = np.where(is_named, self._join.origin, Origin.NOBODY).astype(np.int8)
        if self._is_from_user:
            origins[is_inherited] = Origin.INHERITED
        is_offered = is_named if self._join.clear_empty else np.asarray(values.is_valid(), bool)
        may_replace = (self._is_from_user & ~is_inherited) | outranks(origins, stored.origins)
        return Cells(values, origins), is_offered, is_offered & may_replace

    def _in_new_type(self, stored: Cells, is_replaced: Mask) -> Cells:
        """Converts the stored cells. A value that is about to be replaced need not fit the type, and is left out."""
        staying = stored.without(is_replaced).values
        if self._retyped:
            texts, values = self._retyped
            return Cells(values.take(pc.index_in(staying, texts)), stored.origins)
        return Cells(_in_type(staying, self.data_type), stored.origins)

    def _choose_type(self, old_type: pa.DataType) -> pa.DataType:
        """Returns the type that the column gets. If that is text, the table's values stay as they were written."""
        new_type = self._values.type
        if old_type in (new_type, pa.null()):
            return pa.string() if new_type == pa.null() else new_type
        staying = [values for values in self._stored_values(only_staying=True) if len(values)]
        if not staying:
            return old_type if new_type == pa.null() else new_type
        if new_type != pa.null() and pa.types.is_list(old_type) != pa.types.is_list(new_type):
            return self._choose_list_type(staying)
        if old_type == pa.string() and self._texts is not None:
            return self._retype_text_column(self._texts, pa.chunked_array(staying).unique())

        common_type = exact_type([*staying, self._values])
        if common_type == pa.string() and old_type != pa.string():
            file = self._join.table.file
            log.warning("The column %r becomes text, because the values in %s are not %s.", self._name, file, old_type)
            if self._texts is not None:
                self._values = self._texts
        return common_type

    def _choose_list_type(self, staying: list[pa.Array]) -> pa.DataType:
        """Returns the type of a column in which lists meet single values, which become lists of one."""
        columns = [*staying, self._values]
        item_type = exact_type(column.flatten() if pa.types.is_list(column.type) else column for column in columns)
        if item_type == pa.string() and self._texts is not None:
            self._values = self._texts
        return pa.list_(item_type)

    def _retype_text_column(self, texts: pa.Array, staying: pa.Array) -> pa.DataType:
        """Returns the proper type of a column that some odd cells had made text, if they are all replaced now.

        A column that was text although it had no odd cells stays text.
        """
        combined = self._infer_type(pa.concat_arrays([staying, texts]))
        if combined.type != pa.string():
            all_stored = pa.chunked_array(list(self._stored_values(only_staying=False))).unique()
            had_odd_cells = self._infer_type(all_stored).type == pa.string()
            if had_odd_cells:
                self._retyped = (staying, combined[: len(staying)])
                self._values = combined[len(staying) :]
                return combined.type
        self._values = texts
        return pa.string()

    def _stored_values(self, *, only_staying: bool) -> Iterator[pa.Array]:
        """Yields the column's values in each file of the store, without nulls."""
        for file in [*self._store.parts, *self._store.departed]:
            stored = Cells.of(self._store.read_work(file, [self._name]), self._name)
            if only_staying:
                _, _, is_replaced = self._offer(file, stored)
                stored = stored.without(is_replaced)
            yield stored.values.drop_null()

    def _infer_type(self, texts: pa.Array) -> pa.Array:
        return infer_type(texts, has_semicolons=self._join.table.has_semicolons)


def _in_type(values: pa.Array, data_type: pa.DataType) -> pa.Array:
    """Converts values to a type. If that is a list, a single value becomes a list of one."""
    if not pa.types.is_list(data_type) or pa.types.is_list(values.type):
        return converted(values, data_type)
    items = converted(values, data_type.value_type)
    return pa.ListArray.from_arrays(np.arange(len(items) + 1), items, mask=items.is_null())
