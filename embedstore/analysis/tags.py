"""Runs of tag set against the true tags, in SQL."""

import logging
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from embedstore.analysis.database import Database
from embedstore.analysis.pages import pictures_each
from embedstore.analysis.runs import Evaluation, Runs, pairs
from embedstore.analysis.views import add_given
from embedstore.formats.predictions import Predictions
from embedstore.formats.store.corrections import NONE_OF_THESE
from embedstore.sources.truth import Truth

log = logging.getLogger(__name__)

# Average precision is scikit-learn's: images with one probability count together. So, last of all, do those whose
# list is too short to hold the class. Intervals are Wilson's, at 95%; that of AP counts the images that show the class.
CLASS_ACCURACY = """
WITH shown AS (
    SELECT label, count(*) AS count FROM (SELECT unnest(truth) AS label FROM scored) GROUP BY label
), claimed AS (
    SELECT label, count(*) AS tagged, count(*) FILTER (list_contains(truth, label)) AS correct
    FROM (SELECT unnest(tags) AS label, truth FROM scored) GROUP BY label
), ties AS (
    SELECT label, probability, count(*) AS images, count(*) FILTER (list_contains(truth, label)) AS hits
    FROM (SELECT truth,
                 unnest(if(len(tags) > len(top_k), tags, [c.id FOR c IN top_k])) AS label,
                 unnest(if(len(tags) > len(top_k), tag_probabilities, [c.probability FOR c IN top_k])) AS probability
          FROM scored)
    GROUP BY label, probability
), ranked AS (
    SELECT label, sum(hits) AS found, sum(hits * precision) AS area
    FROM (SELECT label, hits, sum(hits) OVER above / sum(images) OVER above AS precision
          FROM ties WINDOW above AS (PARTITION BY label ORDER BY probability DESC))
    GROUP BY label
), counted AS (
    SELECT id AS label, coalesce(count, 0) AS count, coalesce(tagged, 0) AS tagged, coalesce(correct, 0) AS correct,
           (coalesce(area, 0) + (count - coalesce(found, 0)) * count / (SELECT count(*) FROM scored)) / count AS ap
    FROM classes LEFT JOIN shown ON shown.label = id LEFT JOIN claimed ON claimed.label = id
                 LEFT JOIN ranked ON ranked.label = id
    WHERE count OR tagged
)
SELECT label, count, tagged, correct, 2 * correct / (count + tagged) AS f1,
       correct / nullif(tagged, 0) AS precision,
       CASE WHEN tagged THEN wilson(correct, tagged, -1.959964) END AS precision_low,
       CASE WHEN tagged THEN wilson(correct, tagged, 1.959964) END AS precision_high,
       correct / nullif(count, 0) AS recall,
       CASE WHEN count THEN wilson(correct, count, -1.959964) END AS recall_low,
       CASE WHEN count THEN wilson(correct, count, 1.959964) END AS recall_high,
       ap,
       CASE WHEN count THEN wilson(least(ap, 1) * count, count, -1.959964) END AS ap_low,
       CASE WHEN count THEN wilson(least(ap, 1) * count, count, 1.959964) END AS ap_high
FROM counted ORDER BY label
"""

# The means are over the classes that some image shows.
OVERALL = """
SELECT ? AS run, (SELECT count(*) FROM scored) AS count, avg(ap) AS map,
       2 * sum(correct) / sum(count + tagged) AS micro_f1, avg(f1) FILTER (count > 0) AS macro_f1,
       sum(correct) / nullif(sum(tagged), 0) AS precision, sum(correct) / nullif(sum(count), 0) AS recall
FROM by_class
"""

GALLERIES = """
SELECT * FROM (
    SELECT id, count(*) AS predicted, avg(probability) AS mean_probability,
           max_by(image, probability, {each}) AS surest, min_by(image, probability, {each}) AS least_sure,
           max_by(image, probability, {each}) FILTER (NOT list_contains(truth, id)) AS wrong
    FROM (SELECT *, struct_pack(uri, path, probability) AS image
          FROM (SELECT uri, path, truth, unnest(tags) AS id, unnest(tag_probabilities) AS probability FROM {run}))
    GROUP BY id
) FULL JOIN (
    SELECT id, min_by(struct_pack(uri, path, probability := NULL::FLOAT), uri, {each}) AS missed
    FROM (SELECT uri, path, tags, unnest(truth) AS id FROM {run}) WHERE NOT list_contains(tags, id) GROUP BY id
) USING (id)
ORDER BY predicted DESC NULLS LAST, id
"""


def add_tags(db: Database, view: str, run: Predictions, truth: Truth | None) -> None:
    """With the column `truth`. Without a file, an image's stored label is taken as its only tag."""
    if truth:
        add_given(db, view, [run.file], truth.of, "TEXT[]")
        truth.report()
    else:
        db.add_parquet(f"{view}_as_stored", [run.file])
    own = f"CASE WHEN label = '{NONE_OF_THESE}' THEN [] WHEN label IN (SELECT id FROM classes) THEN [label] END"
    rows = (
        f"{view}_as_stored LEFT JOIN {view}_given USING (uri)"
        if truth
        else f"(SELECT *, {own} AS given FROM {view}_as_stored)"
    )
    db.query(f"CREATE VIEW {view} AS SELECT * EXCLUDE (given), given AS truth FROM {rows}")


def add_tag_accuracy(db: Database, scored: str) -> None:
    """The view `class_accuracy`, over a query with the columns tags, tag_probabilities, top_k and truth."""
    db.query(f"CREATE OR REPLACE VIEW scored AS {scored}")
    db.query(f"CREATE OR REPLACE VIEW class_accuracy AS {CLASS_ACCURACY}")


class TagComparison:
    def __init__(self, db: Database, runs: Runs, truth: Truth | None) -> None:
        self.left_out: list[str] = []  # in words, once `evaluate` has run
        self._db, self.runs, self._unknown = db, runs, dict(truth.unknown.most_common()) if truth else {}
        db.add_texts("classes", id=runs.common_classes)
        for n, run in enumerate(runs):
            add_tags(db, f"run{n}", run, None if n else truth)
        fit = " OR ".join(f"run{n}.used_for_fit" for n in range(len(runs)))
        db.query(f"""
            CREATE VIEW images AS
            SELECT uri, run0.truth,
                   CASE WHEN {fit} THEN 'fit' WHEN run0.truth IS NULL THEN 'unlabelled' ELSE 'scored' END AS status
            FROM run0 {"".join(f"JOIN run{n} USING (uri) " for n in range(1, len(runs)))}
        """)

    def evaluate(self) -> Evaluation:
        counts = pairs(self._db.query("SELECT status, count(*) FROM images GROUP BY ALL"))
        if left_out := self.runs.left_out(self._db, counts, {"fit": "were used to fit the thresholds"}):
            self.left_out.append(f"Not scored: {'; '.join(left_out)}.")
        if short := [run for run in self.runs if run.top_k < len(run.classes)]:
            k, classes = short[0].top_k, len(short[0].classes)
            self.left_out.append(f"AP is too low, as only {k} classes an image are ranked. Tag with --top-k {classes}.")
            log.warning("%s", self.left_out[-1])
        overall, by_class = map(pa.concat_tables, zip(*map(self._score, range(len(self.runs))), strict=True))
        return Evaluation(overall, by_class, counts.get("unlabelled", 0), counts.get("fit", 0), self._unknown)

    def galleries(self) -> Sequence[dict[str, Any]]:
        """Of the last run, by class: its surest and least sure tags, its wrong ones, and the images that it missed."""
        run = f"(SELECT last.* EXCLUDE (truth), images.truth FROM run{len(self.runs) - 1} last JOIN images USING (uri))"
        each = pictures_each(4 * len(self.runs[-1].classes))
        return list(self._db.query(GALLERIES.format(run=run, each=each)).to_pylist())

    def _score(self, n: int) -> tuple[pa.Table, pa.Table]:
        db, run, name = self._db, self.runs[n], self.runs.names[n]
        answers = "tags, tag_probabilities, top_k, images.truth"
        add_tag_accuracy(db, f"SELECT {answers} FROM run{n} JOIN images USING (uri) WHERE status = 'scored'")
        db.query("CREATE OR REPLACE TABLE by_class AS FROM class_accuracy")
        db.add_texts("names", label=list(run.classes), name=list(run.classes.values()))
        classes = "SELECT ? AS run, label, name, by_class.* EXCLUDE (label) FROM by_class JOIN names USING (label)"
        return db.query(OVERALL, [name]), db.query(f"{classes} ORDER BY label", [name])
