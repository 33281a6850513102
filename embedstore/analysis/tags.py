"""Runs of tag set against the true tags, in SQL."""

import pyarrow as pa

from embedstore.analysis.html_pages import pictures_each
from embedstore.analysis.scoring import Record, Scoring
from embedstore.formats.matching import ClassMatcher
from embedstore.formats.store.labels import NONE_OF_THESE
from embedstore.sources.columns import ColumnNames
from embedstore.sources.truth import TrueTags
from embedstore.storage.locations import Location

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


class TagScoring(Scoring):
    """Each run has the column `truth`. Without a file, an image's stored label is taken as its only tag."""

    template, measure = "tags.html", "f1"
    outcomes = """
        SELECT uri, tags AS ids, if(images.status = 'scored', list_sort(tags) = list_sort(images.truth), NULL) AS hit
        FROM run{n} JOIN images USING (uri)
    """

    def _create_views(self, labels: Location | None, columns: ColumnNames) -> None:
        numbers, self._unknown = range(len(self.runs)), {}
        if labels:
            self._add_given((truth := TrueTags(labels, self.runs[0].classes, columns)).of)
            truth.report()
            self._unknown = dict(truth.unknown.most_common())
        else:
            stored = self.db.query("SELECT DISTINCT label FROM written0")[0].drop_null().to_pylist()
            tags = {
                NONE_OF_THESE: [],
                **{key: [one] for key, one in ClassMatcher(self.runs[0].classes).ids(stored).items()},
            }
            self.db.add_rows(
                "given", [pa.table({"label": list(tags), "given": pa.array(tags.values(), pa.list_(pa.string()))})]
            )
        for n in numbers:
            joined = f"written{n} LEFT JOIN given USING ({'uri' if labels else 'label'})"
            self.db.query(f"CREATE VIEW run{n} AS SELECT * EXCLUDE (given), given AS truth FROM {joined}")
        self.db.query(f"""
            CREATE VIEW images AS
            SELECT uri, run0.truth, CASE WHEN {" OR ".join(f"run{n}.used_for_fit" for n in numbers)} THEN 'fit'
                                         WHEN run0.truth IS NULL THEN 'unlabelled' ELSE 'scored' END AS status
            FROM run0 {"".join(f"JOIN run{n} USING (uri) " for n in numbers[1:])}
        """)

    def _count(self) -> tuple[dict[str, int], dict[str, int]]:
        counts = self.tally()
        self._note_left_out(counts, fit="were used to fit the thresholds")
        for run in [run for run in self.runs if run.top_k < len(run.classes)][:1]:
            self._note(
                f"AP is too low, as only {run.top_k} classes an image are ranked. Tag with --top-k {len(run.classes)}."
            )
        return counts, self._unknown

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
        run = f"(SELECT last.* EXCLUDE (truth), images.truth FROM run{len(self.runs) - 1} last JOIN images USING (uri))"
        galleries = self.db.query(GALLERIES.format(run=run, each=pictures_each(4 * len(self.runs[-1].classes))))
        return galleries.to_pylist(), {"untagged": self.db.value(f"SELECT count(*) FROM {run} WHERE len(tags) = 0")}
