"""--where: which rows meet an SQL condition."""

import duckdb
import numpy as np
import pyarrow as pa

from embedstore.errors import EmbedstoreError, first_line
from embedstore.tables.database import Database, mentioned, quoted
from embedstore.vectors import Indices


class Condition:
    """On the store's columns, and on those of a predictions or tags file if there is one."""

    def __init__(self, where: str, answers: str | None = None) -> None:
        if not where.strip():
            raise EmbedstoreError('--where is empty. Expected an SQL condition, such as "width > 500".')
        self.where, self._answers, self._db = where, answers, Database()

    def needs(self, columns: list[str]) -> list[str]:
        return list(dict.fromkeys(["uri"] * bool(self._answers) + mentioned(columns, self.where))) or ["size"]

    def __call__(self, table: pa.Table) -> Indices:
        """The numbers of the rows that meet it, ascending."""
        rows = self._db.connection.from_arrow(table.append_column("row number", [np.arange(len(table))]))
        if self._answers:
            answers = self._db.read_parquet([self._answers])
            own = ", ".join(quoted(name) for name in answers.columns if name == "uri" or name not in rows.columns)
            rows = rows.set_alias("store").join(answers.select(own).set_alias("answers"), "uri", "left")
        try:  # `filter` parses one expression, so the condition cannot become a statement of its own
            return np.sort(rows.filter(self.where).select('"row number"').to_arrow_table()[0].to_numpy())
        except duckdb.Error as error:
            hint = " A prediction's columns need --predictions." * ("not found" in str(error) and not self._answers)
            raise EmbedstoreError(f"Cannot use --where {self.where!r}: {first_line(error)}{hint}") from error
