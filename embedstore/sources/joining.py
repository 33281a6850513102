"""Joining a user's table to a store as one change: which cells take its values, and in which type."""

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
from embedstore.formats.store.reader import Store
from embedstore.formats.store.rows import column_without_credentials
from embedstore.formats.store.value_types import are_equal, converted, exact_type
from embedstore.sources.attachments import Attachment
from embedstore.sources.cells import explain_text, typed
from embedstore.vectors import Indices

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Join:
    table: Attachment
    rows: Mapping[str, Indices]  # by part: for each image, the table's row that names it, or ABSENT
    origin: Origin = Origin.FILE
    clear_empty: bool = False


def join(store: Store, about: About, given: Join | None, drop: Collection[str] = ()) -> int:
    """Drops some columns, then sets the table's. Gives the number of empty cells that left a value as it was."""
    updates: dict[str, ColumnUpdate] = {}

    def decide(file: str, rows: pa.Table) -> dict[str, Cells]:
        dropped = {name: Cells.empty(len(rows), pa.null()) for name in drop}
        return dropped | {name: update.cells(file, rows) for name, update in updates.items()}

    def propose(snapshot: Store) -> Proposal:
        files = [*snapshot.parts, *snapshot.departed]
        if given:
            for heading, name in given.table.names_in(snapshot).items():
                updates[name] = ColumnUpdate(snapshot, given, heading, name, starts_empty=name in drop)
            files = files if drop else [part for part, rows in given.rows.items() if (rows != ABSENT).any()]
        types = dict.fromkeys(drop, pa.null()) | {name: update.kind for name, update in updates.items()}
        return Proposal(types, decide, files)

    commit(store, about, propose)
    if given and (overruled := sum(update.overruled for update in updates.values())):
        message = "%d values that you set earlier stay, though %s has others. To replace them, `attach` it."
        log.warning(message, overruled, given.table.file)
    return sum(update.spared for update in updates.values())


def join_manifest(store: Store, table: Attachment, dropped: Collection[str], about: About) -> None:
    """A manifest replaces no value of the user's, and brings back no column that was dropped."""
    names = table.names_in(store)
    table.columns = {heading: each for heading, each in table.columns.items() if names[heading].lower() not in dropped}
    if table.columns:
        rows = dict(zip(store.parts, table.match(store, is_manifest=True), strict=True))
        join(store, about, Join(table, rows, Origin.MANIFEST))


class ColumnUpdate:
    """One column of the table, typed together with those of the store's values that stay."""

    def __init__(self, store: Store, given: Join, heading: str, name: str, *, starts_empty: bool) -> None:
        if name.lower() != heading.lower():
            log.warning("embedstore has a column %r of its own, so yours is called %r.", heading, name)
        self.spared = 0  # values beside an empty cell of the table
        self.overruled = 0  # values that outrank the table's, and differ
        self._store = store
        self._given = given
        self._name = name
        self._starts_empty = starts_empty
        self._retyped: tuple[pa.Array, pa.Array] | None = None  # the store's texts, and what each becomes

        written = column_without_credentials(given.table.columns[heading].combine_chunks())
        self._texts = written if given.table.is_text and written.type == pa.string() else None
        self._values = written if self._texts is None else self._typed(written)
        if self._values.null_count == len(self._values):
            self._values = pa.nulls(len(self._values))
        elif self._texts is not None and self._values.type == pa.string():
            explain_text(self._texts, name)
        self.kind = self._choose_type(pa.null() if starts_empty else store.type_of(name))
        self._values = converted(self._values, self.kind)

    def cells(self, file: str, rows: pa.Table) -> Cells:
        """The column of some stored rows, as it is afterwards."""
        present = Cells.empty(len(rows), self.kind) if self._starts_empty else Cells.of(rows, self._name)
        offer, is_given, is_replaced = self._offer(file, present)
        if present.values.type != self.kind:
            present = self._in_new_type(present, is_replaced)
        after = after_offer(present, offer, is_given, Rule.REPLACING if self._is_users else Rule.BY_RANK)
        self.spared += int((offer.is_set & ~is_given & np.asarray(present.values.is_valid(), bool)).sum())
        if not self._is_users:
            self.overruled += int((is_given & ~are_equal(after.values, offer.values)).sum())
        return after

    @property
    def _is_users(self) -> bool:
        return self._given.origin == Origin.FILE

    def _offer(self, file: str, present: Cells) -> tuple[Cells, Mask, Mask]:
        """The table's cell for each row, whether it says anything, and whether it replaces the present one."""
        positions = self._given.rows.get(file, np.full(len(present.origins), ABSENT))
        is_named = positions != ABSENT
        values = self._values.take(pa.array(positions, mask=~is_named))
        offer = Cells(values, np.where(is_named, self._given.origin, Origin.NOBODY).astype(np.int8))
        is_given = is_named if self._given.clear_empty else np.asarray(values.is_valid(), bool)
        return offer, is_given, is_given & (self._is_users | outranks(offer.origins, present.origins))

    def _in_new_type(self, present: Cells, is_replaced: Mask) -> Cells:
        """A value that is about to be replaced need not fit the new type, and is left out."""
        staying = present.without(is_replaced).values
        if self._retyped:
            texts, values = self._retyped
            return Cells(values.take(pc.index_in(staying, texts)), present.origins)
        return Cells(converted(staying, self.kind), present.origins)

    def _choose_type(self, old: pa.DataType) -> pa.DataType:
        new = self._values.type
        if old in (new, pa.null()):
            return pa.string() if new == pa.null() else new
        staying = [values for values in self._stored_values(only_staying=True) if len(values)]
        if not staying:
            return old if new == pa.null() else new
        if old == pa.string() and self._texts is not None:
            return self._mended_type(self._texts, pa.chunked_array(staying).unique())
        kind = exact_type([*staying, self._values])
        if kind == pa.string() != old:
            file = self._given.table.file
            log.warning("The column %r becomes text, because the values in %s are not %s.", self._name, file, old)
            self._values = self._values if self._texts is None else self._texts
        return kind

    def _mended_type(self, texts: pa.Array, staying: pa.Array) -> pa.DataType:
        """A column that some odd cells had made text gets its proper type once they are all replaced."""
        together = self._typed(pa.concat_arrays([staying, texts]))
        if together.type != pa.string():
            before = pa.chunked_array(list(self._stored_values(only_staying=False))).unique()
            if self._typed(before).type == pa.string():
                self._retyped = staying, together[: len(staying)]
                self._values = together[len(staying) :]
                return together.type
        self._values = texts
        return pa.string()

    def _stored_values(self, *, only_staying: bool) -> Iterator[pa.Array]:
        for file in [*self._store.parts, *self._store.departed]:
            present = Cells.of(self._store.read_work(file, [self._name]), self._name)
            if only_staying:
                present = present.without(self._offer(file, present)[2])
            yield present.values.drop_null()

    def _typed(self, texts: pa.Array) -> pa.Array:
        return typed(texts, has_semicolons=self._given.table.has_semicolons)
