"""--where: which rows of each part meet an SQL condition."""

from collections.abc import Sequence

import duckdb
import numpy as np

from embedstore.analysis.database import connect
from embedstore.errors import EmbedstoreError, first_line
from embedstore.files.locations import Location
from embedstore.formats.predictions import Predictions
from embedstore.formats.store.reader import Part
from embedstore.vectors import Indices


class Condition:
    """On the store's columns, and on those of a predictions or tags file if there is one."""

    def __init__(self, where: str, predictions: Location | None = None) -> None:
        if not where.strip():
            raise EmbedstoreError('--where is empty. Expected an SQL condition, such as "width > 500".')
        self._where = where
        self._answers = Predictions.open(predictions).file if predictions else None
        self._known: dict[Part, Indices] = {}

    def rows(self, parts: Sequence[Part]) -> dict[Part, Indices]:
        """The ascending row numbers in each part. Only the parts that have changed since the last call are read."""
        known = self._known
        if unknown := [part for part in parts if part not in known]:
            try:
                found = self._evaluate(unknown)
            finally:  # a part that is replaced under DuckDB may fail the query, or give the wrong rows
                for part in unknown:
                    part.check()
            known = known | found
        self._known = rows = {part: known[part] for part in parts}
        return rows

    def _evaluate(self, parts: list[Part]) -> dict[Part, Indices]:
        with connect() as db:
            rows = db.read_parquet([part.uri for part in parts], filename=True, file_row_number=True)
            if self._answers:
                answers = db.read_parquet([self._answers])
                own = ", ".join(f'"{name}"' for name in answers.columns if name == "uri" or name not in rows.columns)
                rows = rows.set_alias("store").join(answers.select(own).set_alias("answers"), "uri", "left")
            try:  # `filter` parses one expression, so the condition cannot become a statement of its own
                table = rows.filter(self._where).aggregate("filename, list(file_row_number)").to_arrow_table()
            except duckdb.Error as error:
                hint = (
                    ""
                    if self._answers or "not found" not in str(error)
                    else " A prediction's columns need --predictions."
                )
                raise EmbedstoreError(f"Cannot use --where {self._where!r}: {first_line(error)}{hint}") from error
        found = {file.as_py(): np.sort(numbers.values.to_numpy()) for file, numbers in zip(*table.columns, strict=True)}
        return {part: found.get(part.uri, np.empty(0, np.int64)) for part in parts}
