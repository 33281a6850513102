"""Evaluates --where: finds the rows that meet an SQL condition."""

import duckdb
import numpy as np
import pyarrow as pa

from embedstore.errors import EmbedstoreError, first_line
from embedstore.tables.database import Database, mentioned, quoted
from embedstore.vectors import Indices


class Condition:
    """An SQL condition on the store's columns, and on those of a predictions or tags file if there is one."""

    def __init__(self, where: str, answers: str | None = None) -> None:
        if not where.strip():
            raise EmbedstoreError('--where is empty. Expected an SQL condition, such as "width > 500".')
        self.where = where
        self._answers_file = answers
        self._db = Database()

    def needs(self, columns: list[str]) -> list[str]:
        """Returns those of the store's columns that must be read to evaluate the condition."""
        needed = mentioned(columns, self.where)
        if self._answers_file:
            needed = ["uri", *needed]  # to join the answers
        if not needed:
            return ["size"]  # any small column gives the number of rows
        return list(dict.fromkeys(needed))

    def __call__(self, table: pa.Table) -> Indices:
        """Returns the numbers of the rows that meet the condition, ascending."""
        numbered = table.append_column("row number", [np.arange(len(table))])
        rows = self._db.connection.from_arrow(numbered)
        if self._answers_file:
            answers = self._answers_by_image(self._answers_file, rows.columns)
            rows = rows.set_alias("store").join(answers.set_alias("answers"), "uri", "left")
        try:
            # `filter` parses one expression, so the condition cannot become a statement of its own.
            matches = rows.filter(self.where).select('"row number"').to_arrow_table()
        except duckdb.Error as error:
            message = f"Cannot use --where {self.where!r}: {first_line(error)}"
            if "not found" in str(error) and not self._answers_file:
                message += " A prediction's columns need --predictions."
            raise EmbedstoreError(message) from error
        return np.sort(matches[0].to_numpy())

    def _answers_by_image(self, file: str, store_columns: list[str]) -> duckdb.DuckDBPyRelation:
        """Returns a row for each answered image, with `uri` and the file's columns that are not `store_columns`.

        The answer for a group holds for each of its images.
        """
        answers = self._db.read_parquet([file])
        is_grouped = "uris" in answers.columns
        uri = "unnest(uris) AS uri" if is_grouped else "uri"
        answer_columns = [quoted(name) for name in answers.columns if name not in store_columns]
        return answers.select(", ".join([uri, *answer_columns]))
