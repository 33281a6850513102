"""Finds the answers that differ between runs. It needs no labels."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from embedstore.formats.answers import AnswersFile
from embedstore.tables.database import Database, quoted

# Each image of either of two runs. Only the images whose answer differs are kept in `changed_images`.
PAIRS = """
CREATE OR REPLACE VIEW pairs AS
SELECT later.path, later.uri, first.answer AS before, later.answer AS after,
       first.content_hash <> later.content_hash AS replaced,
       first.key IS NOT NULL AS in_first, later.key IS NOT NULL AS in_later
FROM ({first}) AS first FULL JOIN ({later}) AS later ON first.key = later.key;

CREATE OR REPLACE TABLE changed_images AS
SELECT {difference}, path, uri, replaced FROM pairs WHERE in_first AND in_later AND before IS DISTINCT FROM after
"""

TOTALS = """
SELECT ? AS run, ? AS against, images, changed, changed / nullif(images, 0) AS share, replaced, added, removed
FROM (SELECT count(*) FILTER (in_first AND in_later) AS images,
             count(*) FILTER (NOT in_first) AS added,
             count(*) FILTER (NOT in_later) AS removed
      FROM pairs),
     (SELECT count(*) AS changed, count(*) FILTER (replaced) AS replaced FROM changed_images)
"""

# `sides` are the two columns that describe a change.
TRANSITIONS = """
SELECT ? AS run, {sides}, count(*) AS count FROM changed_images GROUP BY {sides} ORDER BY count DESC, {sides}
"""
IMAGES = """
SELECT ? AS run, * FROM changed_images ORDER BY count(*) OVER (PARTITION BY {sides}) DESC, {sides}, path, uri
"""


@dataclass(frozen=True)
class Comparison:
    """Says how the answers of each later run differ from those of the first.

    A change has the columns `before` and `after`, which are null for an answer that is not accepted. For tags it has
    the lists `lost` and `gained` instead.
    """

    runs: pa.Table
    """A row for each later run: run, against, images (in both files), changed, share, replaced (the changed images
    that have other bytes now), added (only in this run) and removed (only in the first)."""
    transitions: pa.Table
    """A row for each run and kind of change, the commonest first: run, before, after, count."""
    images: pa.Table
    """A row for each run and changed image, in the order of `transitions`: run, before, after, path, uri, replaced."""


def compare_runs(
    db: Database, runs: Sequence[AnswersFile], names: Sequence[str], answer: str, difference: str
) -> Comparison:
    """Compares each of the views `written{n}` with the first.

    `answer` is SQL for a row's answer, and `difference` is SQL for the two columns that describe a change.
    """
    totals = []
    transitions = []
    images = []
    for n in range(1, len(runs)):
        key = _key(runs[0], runs[n])
        first = _answers(0, runs[0], key, answer)
        later = _answers(n, runs[n], key, answer)
        db.query(PAIRS.format(first=first, later=later, difference=difference))
        totals.append(db.query(TOTALS, [names[n], names[0]]))
        sides = ", ".join(db.query("FROM changed_images LIMIT 0").column_names[:2])
        transitions.append(db.query(TRANSITIONS.format(sides=sides), [names[n]]))
        images.append(db.query(IMAGES.format(sides=sides), [names[n]]))
    return Comparison(pa.concat_tables(totals), pa.concat_tables(transitions), pa.concat_tables(images))


def _key(first: AnswersFile, later: AnswersFile) -> str:
    """Returns SQL for what pairs the rows of two runs. A group is known by its value, since its `uri` may change."""
    if first.group_by and first.group_by == later.group_by:
        return f"coalesce('group ' || {quoted(first.group_by)}::VARCHAR, uri)"
    return "uri"


def _answers(n: int, run: AnswersFile, key: str, answer: str) -> str:
    """Returns a query for the columns of the nth run that are compared."""
    has_image_hashes = "content_hash" in run.columns and not run.group_by
    content_hash = "content_hash" if has_image_hashes else "NULL::VARCHAR"
    return f"SELECT {key} AS key, path, uri, {content_hash} AS content_hash, {answer} AS answer FROM written{n}"
