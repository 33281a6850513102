"""--by: how the images with each value of a column fared."""

import numpy as np
import pyarrow as pa

from embedstore.errors import EmbedstoreError
from embedstore.tables.database import Database
from embedstore.vectors import with_columns

MOST_VALUES, MOST_IN_A_MIX = 100_000, 10
RISK = 0.05  # that any of the values is marked by chance alone

GROUPS = f"""
WITH counted AS (
    SELECT value, count(*) AS images, avg((len(ids) = 0)::INT) AS not_accepted,
           count(hit) AS count, count(*) FILTER (hit) AS correct
    FROM fared GROUP BY value
), mixed AS (
    SELECT value, max_by(struct_pack(id, times), times, {MOST_IN_A_MIX}) AS mix
    FROM (SELECT value, id, count(*) AS times FROM (SELECT value, unnest(ids) AS id FROM fared) GROUP BY ALL)
    GROUP BY value
)
SELECT counted.value, images, not_accepted,
       coalesce([struct_pack(id := x.id, share := x.times / images) FOR x IN mix], []) AS mix,
       count, correct, correct / nullif(count, 0) AS accuracy,
       CASE WHEN count THEN wilson(correct, count, -1.959964) END AS low,
       CASE WHEN count THEN wilson(correct, count, 1.959964) END AS high
FROM counted LEFT JOIN mixed ON counted.value IS NOT DISTINCT FROM mixed.value ORDER BY counted.value
"""


def by_group(db: Database, values: str, outcomes: str) -> pa.Table:
    """`values` has uri and value. A time counts as its day."""
    from scipy.stats import hypergeom

    is_time = pa.types.is_timestamp(db.query(f"SELECT value FROM {values} LIMIT 0")[0].type)
    value = "value::DATE AS value" if is_time else "value"
    db.query(f"CREATE OR REPLACE TABLE fared AS SELECT {value}, ids, hit FROM {values} JOIN ({outcomes}) USING (uri)")
    if (distinct := db.value("SELECT count(DISTINCT value) FROM fared")) > MOST_VALUES:
        raise EmbedstoreError(f"That column has {distinct:,} values, and the limit for --by is {MOST_VALUES:,}.")
    groups = db.query(GROUPS)
    count, correct = groups["count"].to_numpy(), groups["correct"].to_numpy()
    # Fisher's exact test of each value against all the others, with Holm's correction for testing them all.
    p_values = np.where(count > 0, hypergeom.cdf(correct, max(1, count.sum()), correct.sum(), count), 1)
    order, worse = np.argsort(p_values), np.zeros(len(count), bool)
    worse[order] = np.logical_and.accumulate(
        p_values[order] * ((count > 0).sum() - np.arange(len(count))).clip(min=1) < RISK
    )
    return with_columns(groups.drop_columns("correct"), p_value=pa.array(p_values, mask=count == 0), worse=worse)
