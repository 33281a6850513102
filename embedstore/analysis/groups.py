"""Scores the images separately for each value of a column, for the option --by."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from embedstore.errors import EmbedstoreError
from embedstore.tables.database import Database
from embedstore.vectors import with_columns

MAX_VALUES = 100_000  # the most distinct values that the column may have
MAX_ANSWERS_IN_MIX = 10  # how many of its commonest answers each value lists
SIGNIFICANCE = 0.05  # the risk that any of the values is marked as worse by chance alone

GROUPS = f"""
WITH counted AS (
    SELECT value, count(*) AS images, avg((len(ids) = 0)::INT) AS not_accepted,
           count(hit) AS count, count(*) FILTER (hit) AS correct
    FROM group_outcomes GROUP BY value
), mixed AS (
    SELECT value, max_by(struct_pack(id, times), times, {MAX_ANSWERS_IN_MIX}) AS mix
    FROM (SELECT value, id, count(*) AS times FROM (SELECT value, unnest(ids) AS id FROM group_outcomes) GROUP BY ALL)
    GROUP BY value
)
SELECT counted.value, images, not_accepted,
       coalesce([struct_pack(id := entry.id, share := entry.times / images) FOR entry IN mix], []) AS mix,
       count, correct, correct / nullif(count, 0) AS accuracy,
       CASE WHEN count THEN wilson(correct, count, -1.959964) END AS low,
       CASE WHEN count THEN wilson(correct, count, 1.959964) END AS high
FROM counted LEFT JOIN mixed ON counted.value IS NOT DISTINCT FROM mixed.value ORDER BY counted.value
"""


def score_groups(db: Database, values: str, outcomes: str) -> pa.Table:
    """Returns the rows of `Evaluation.groups`. Times are grouped by their day.

    `values` is SQL for a table of uri and value, and `outcomes` is a query for uri, ids and hit.
    """
    from scipy.stats import hypergeom

    value_type = db.query(f"SELECT value FROM {values} LIMIT 0")[0].type
    value = "value::DATE AS value" if pa.types.is_timestamp(value_type) else "value"
    db.query(f"""
        CREATE OR REPLACE TABLE group_outcomes AS SELECT {value}, ids, hit FROM {values} JOIN ({outcomes}) USING (uri)
    """)
    distinct = db.value("SELECT count(DISTINCT value) FROM group_outcomes")
    if distinct > MAX_VALUES:
        raise EmbedstoreError(f"That column has {distinct:,} values, and the limit for --by is {MAX_VALUES:,}.")

    groups = db.query(GROUPS)
    scored = groups["count"].to_numpy()
    correct = groups["correct"].to_numpy()
    # This is Fisher's exact test of each value against all the others, one-sided.
    p_values = hypergeom.cdf(correct, max(1, scored.sum()), correct.sum(), scored)
    p_values = np.where(scored > 0, p_values, 1)
    worse = _holm_significant(p_values, test_count=int((scored > 0).sum()))
    return with_columns(groups.drop_columns("correct"), p_value=pa.array(p_values, mask=scored == 0), worse=worse)


def _holm_significant(p_values: NDArray[np.float64], test_count: int) -> NDArray[np.bool_]:
    """Returns which p-values are significant after Holm's correction for making `test_count` tests."""
    order = np.argsort(p_values)
    remaining_tests = (test_count - np.arange(len(p_values))).clip(min=1)
    passes = p_values[order] * remaining_tests < SIGNIFICANCE
    significant = np.zeros(len(p_values), bool)
    significant[order] = np.logical_and.accumulate(passes)  # the procedure stops at the first that fails
    return significant
