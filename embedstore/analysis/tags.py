"""Scores runs of `tag` against the true tags, in SQL."""

import pyarrow as pa

from embedstore.analysis.html_pages import pictures_per_strip
from embedstore.analysis.scoring import Record, Scoring
from embedstore.formats.matching import ClassMatcher
from embedstore.formats.store.labels import NONE_OF_THESE
from embedstore.sources.columns import ColumnNames
from embedstore.sources.truth import TrueTags
from embedstore.storage.locations import Location

STRIPS_PER_CLASS = 4  # in the report: surest, least sure, wrong and missed

# Average precision (AP) is computed as in scikit-learn: images with the same probability share a rank. The images whose
# list is too short to hold the class share the last rank.
# The intervals are 95% Wilson intervals. For AP, the sample size is the number of images that show the class.
CLASS_ACCURACY = """
WITH shown AS (
    SELECT label, count(*) AS count FROM (SELECT unnest(truth) AS label FROM scored) GROUP BY label
), claimed AS (
    SELECT label, count(*) AS tagged, count(*) FILTER (list_contains(truth, label)) AS correct
    FROM (SELECT unnest(tags) AS label, truth FROM scored) GROUP BY label
), ties AS (
    SELECT label, probability, count(*) AS images, count(*) FILTER (list_contains(truth, label)) AS hits
    FROM (SELECT truth,
                 unnest(if(len(tags) > len(top_k), tags, [given.id FOR given IN top_k])) AS label,
                 unnest(if(len(tags) > len(top_k), tag_probabilities,
                           [given.probability FOR given IN top_k])) AS probability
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

# For each class: how often it was a tag, and its surest, least sure, wrongly tagged and missed images.
GALLERIES = """
SELECT * FROM (
    SELECT id, count(*) AS predicted, avg(probability) AS mean_probability,
           max_by(image, probability, {per_strip}) AS surest, min_by(image, probability, {per_strip}) AS least_sure,
           max_by(image, probability, {per_strip}) FILTER (NOT list_contains(truth, id)) AS wrong
    FROM (SELECT *, struct_pack(uri, path, probability) AS image
          FROM (SELECT uri, path, truth, unnest(tags) AS id, unnest(tag_probabilities) AS probability FROM {run}))
    GROUP BY id
) FULL JOIN (
    SELECT id, min_by(struct_pack(uri, path, probability := NULL::FLOAT), uri, {per_strip}) AS missed
    FROM (SELECT uri, path, tags, unnest(truth) AS id FROM {run}) WHERE NOT list_contains(tags, id) GROUP BY id
) USING (id)
ORDER BY predicted DESC NULLS LAST, id
"""


class TagScoring(Scoring):
    """Scores tags files.

    Each view `run{n}` has the column `truth`. Without a file of true tags, an image's stored label is its only tag.
    """

    template = "tags.html"
    measure = "f1"
    outcomes = """
        SELECT uri, tags AS ids, if(images.status = 'scored', list_sort(tags) = list_sort(images.truth), NULL) AS hit
        FROM run{n} JOIN images USING (uri)
    """

    def _create_views(self, labels: Location | None, columns: ColumnNames) -> None:
        self._unknown_labels: dict[str, int] = {}
        if labels:
            truth = TrueTags(labels, self.runs[0].classes, columns)
            self._add_truth(truth.of)
            truth.report()
            self._unknown_labels = dict(truth.unknown.most_common())
            truth_join = "LEFT JOIN truth_file USING (uri)"
        else:
            self._add_label_tags()
            truth_join = "LEFT JOIN label_tags USING (label)"

        numbers = range(len(self.runs))
        for n in numbers:
            self.db.query(f"""
                CREATE VIEW run{n} AS SELECT * EXCLUDE (given), given AS truth FROM written{n} {truth_join}
            """)
        used_for_fit = " OR ".join(f"run{n}.used_for_fit" for n in numbers)
        joins = " ".join(f"JOIN run{n} USING (uri)" for n in numbers[1:])
        self.db.query(f"""
            CREATE VIEW images AS
            SELECT uri, run0.truth,
                   CASE WHEN {used_for_fit} THEN 'fit'
                        WHEN run0.truth IS NULL THEN 'unlabelled'
                        ELSE 'scored' END AS status
            FROM run0 {joins}
        """)

    def _add_label_tags(self) -> None:
        """Creates the table `label_tags`, with the list of true tags that each stored label stands for."""
        labels = self.db.query("SELECT DISTINCT label FROM written0")[0].drop_null().to_pylist()
        tags: dict[str, list[str]] = {NONE_OF_THESE: []}
        for label, class_id in ClassMatcher(self.runs[0].classes).ids(labels).items():
            tags[label] = [class_id]
        table = pa.table({"label": list(tags), "given": pa.array(tags.values(), pa.list_(pa.string()))})
        self.db.add_rows("label_tags", [table])

    def _count(self) -> tuple[dict[str, int], dict[str, int]]:
        counts = self.tally()
        self._note_left_out(counts, fit="were used to fit the thresholds")
        for run in self.runs:
            if run.top_k < len(run.classes):
                fix = f"Tag with --top-k {len(run.classes)}."
                self._note(f"AP is too low, as only {run.top_k} classes an image are ranked. {fix}")
                break
        return counts, self._unknown_labels

    def add_accuracy(self, n: int) -> None:
        self.db.query(f"""
            CREATE OR REPLACE VIEW scored AS
            SELECT tags, tag_probabilities, top_k, images.truth
            FROM run{n} JOIN images USING (uri) WHERE images.status = 'scored';
            CREATE OR REPLACE VIEW class_accuracy AS {CLASS_ACCURACY}
        """)

    def _score(self, n: int) -> tuple[pa.Table, pa.Table]:
        self.add_accuracy(n)
        classes = self._by_class(n)
        return self.db.query(OVERALL, [self.names[n]]), classes

    def findings(self, *, is_scored: bool) -> tuple[list[Record], Record]:
        last = len(self.runs) - 1
        run = f"(SELECT last.* EXCLUDE (truth), images.truth FROM run{last} last JOIN images USING (uri))"
        per_strip = pictures_per_strip(STRIPS_PER_CLASS * len(self.runs[last].classes))
        galleries = self.db.query(GALLERIES.format(run=run, per_strip=per_strip))
        untagged = self.db.value(f"SELECT count(*) FROM {run} WHERE len(tags) = 0")
        return galleries.to_pylist(), {"untagged": untagged}
