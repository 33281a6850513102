"""Brings the predictions of the first release into today's format as they are read.

They lack `source`, `user_label` and `held_out`, and spell accents as the disk did.
"""

from collections.abc import Collection

import pyarrow as pa

from embedstore.formats.store.metadata import UPDATED
from embedstore.formats.store.rows import nfc_column
from embedstore.formats.store.value_types import conformed
from embedstore.vectors import with_columns

# What `up_to_date` does, as a DuckDB select list.
UP_TO_DATE_SQL = """
    * REPLACE (nfc_normalize(prediction) AS prediction),
    if(suffix(uri, '/' || path), left(uri, -length(path) - 1), uri) AS source,
    NULL::VARCHAR AS user_label,
    NULL::STRUCT(label VARCHAR, prediction VARCHAR, accepted BOOLEAN) AS held_out
"""


def is_outdated(columns: Collection[str]) -> bool:
    """Returns whether a file with these columns is of the first release."""
    return "source" not in columns


def users_own_columns(columns: Collection[str]) -> set[str]:
    """Returns the columns of a file that are the user's despite a reserved name. Earlier releases had no `updated`."""
    return set() if "content_hash" in columns else {UPDATED.name}


def up_to_date(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """Gives whole rows of such a file the columns of `schema`."""
    sources = [row["uri"].removesuffix(f"/{row['path']}") for row in rows.select(["uri", "path"]).to_pylist()]
    rows = with_columns(rows, source=pa.array(sources, pa.string()), prediction=nfc_column(rows["prediction"]))
    return conformed(rows, schema)
