"""Scores runs of `tag` against the true tags, in SQL."""

import pyarrow as pa

from embedstore.analysis.html_pages import pictures_per_strip
from embedstore.analysis.scoring import Record, Scoring
from embedstore.classification.group_by import match_per_group
from embedstore.classification.tagger import PROBABILITIES
from embedstore.formats.answers import TEXTS
from embedstore.formats.matching import ClassMatcher
from embedstore.formats.store.labels import NONE_OF_THESE
from embedstore.prompts.complements import pure_negations
from embedstore.sources.columns import ColumnNames
from embedstore.sources.truth import TrueTags
from embedstore.storage.locations import Location

STRIPS_PER_CLASS = 4  # in the report: surest, least sure, wrong and missed

# The classes that a run ranks for each image, with their probabilities. They come from the longest list that it has.
RANKED_IN_TOP_K = """
    if(len(tags) > len(top_k), tags, [given.id FOR given IN top_k]) AS ranked_ids,
    if(len(tags) > len(top_k), tag_probabilities, [given.probability FOR given IN top_k]) AS ranked_probabilities
"""
RANKED_IN_PROBABILITIES = """
    if(len(tags) > len(probabilities), tags, [meant[given.position + 1] FOR given IN probabilities]) AS ranked_ids,
    if(len(tags) > len(probabilities), tag_probabilities,
       [given.probability FOR given IN probabilities]) AS ranked_probabilities
"""

# A class counts only on the images where it is `verified`. Where that list is null, every class is.
# Average precision (AP) is computed as in scikit-learn: images with the same probability share a rank. The images whose
# list is too short to hold the class share the last rank.
# The intervals are 95% Wilson intervals. For AP, the sample size is the number of images that show the class.
CLASS_ACCURACY = """
WITH shown AS (
    SELECT label, count(*) AS count FROM (SELECT unnest(truth) AS label FROM scored) GROUP BY label
), claimed AS (
    SELECT label, count(*) AS tagged, count(*) FILTER (list_contains(truth, label)) AS correct
    FROM (SELECT unnest(tags) AS label, truth FROM scored) GROUP BY label
), verified_on AS (
    SELECT label, count(*) AS images FROM (SELECT unnest(verified) AS label FROM scored) GROUP BY label
), fully_verified AS (
    SELECT count(*) AS images FROM scored WHERE verified IS NULL
), ties AS (
    SELECT label, probability, count(*) AS images, count(*) FILTER (list_contains(truth, label)) AS hits
    FROM (SELECT truth, verified, unnest(ranked_ids) AS label, unnest(ranked_probabilities) AS probability FROM scored)
    WHERE verified IS NULL OR list_contains(verified, label)
    GROUP BY label, probability
), ranked AS (
    SELECT label, sum(hits) AS found, sum(hits * precision) AS area
    FROM (SELECT label, hits, sum(hits) OVER above / sum(images) OVER above AS precision
          FROM ties WINDOW above AS (PARTITION BY label ORDER BY probability DESC))
    GROUP BY label
), counted AS (
    SELECT id AS label, coalesce(count, 0) AS count, coalesce(tagged, 0) AS tagged, coalesce(correct, 0) AS correct,
           coalesce(verified_on.images, 0) + fully_verified.images AS judged,
           (coalesce(area, 0) + (count - coalesce(found, 0)) * count / judged) / count AS ap
    FROM classes LEFT JOIN shown ON shown.label = id LEFT JOIN claimed ON claimed.label = id
                 LEFT JOIN ranked ON ranked.label = id LEFT JOIN verified_on ON verified_on.label = id
                 CROSS JOIN fully_verified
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

# The tags of an image that its truth can confirm or refute.
VERIFIED_TAGS = "if(images.verified IS NULL, tags, list_intersect(tags, images.verified))"

# For each class: how often it was a tag, and its surest, least sure, wrongly tagged and missed images.
GALLERIES = """
SELECT * FROM (
    SELECT id, count(*) AS predicted, avg(probability) AS mean_probability,
           max_by(image, probability, {per_strip}) AS surest, min_by(image, probability, {per_strip}) AS least_sure,
           max_by(image, probability, {per_strip}) FILTER (is_wrong) AS wrong
    FROM (SELECT *, NOT list_contains(truth, id) AND (verified IS NULL OR list_contains(verified, id)) AS is_wrong,
                 struct_pack(uri, path, probability, wrong := is_wrong) AS image
          FROM (SELECT uri, path, truth, verified, unnest(tags) AS id, unnest(tag_probabilities) AS probability
                FROM {run}))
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
    The view `images` also has `verified`: the classes that are known to be present or absent, or null if all are.
    """

    template = "tags.html"
    measure = "f1"
    answer = "list_sort(tags)"
    difference = """
        [id FOR id IN before IF NOT list_contains(after, id)] AS lost,
        [id FOR id IN after IF NOT list_contains(before, id)] AS gained
    """
    outcomes = f"""
        SELECT uri, tags AS ids,
               if(images.status = 'scored', list_sort({VERIFIED_TAGS}) = list_sort(images.truth), NULL) AS hit
        FROM run{{n}} JOIN images USING (uri)
    """

    def _create_views(self, labels: Location | None, columns: ColumnNames) -> None:
        self._unknown_labels: dict[str, int] = {}
        if labels:
            classes = self.runs[0].classes
            truth = TrueTags(labels, classes, columns, pure_negations(classes))
            self._add_true_tags(truth)
            truth.report()
            self._unknown_labels = dict(truth.unknown.most_common())
            truth_join = "LEFT JOIN (SELECT uri, given FROM truth_file) USING (uri)"
            verified = "truth_file.verified"
            verified_join = "LEFT JOIN truth_file USING (uri)"
        else:
            self._add_label_tags()
            truth_join = "LEFT JOIN label_tags USING (label)"
            verified = "NULL::VARCHAR[]"
            verified_join = ""

        numbers = range(len(self.runs))
        for n in numbers:
            self.db.query(f"""
                CREATE VIEW run{n} AS SELECT * EXCLUDE (given), given AS truth FROM written{n} {truth_join}
            """)
        used_for_fit = " OR ".join(f"run{n}.used_for_fit" for n in numbers)
        joins = " ".join(f"JOIN run{n} USING (uri)" for n in numbers[1:])
        self.db.query(f"""
            CREATE VIEW images AS
            SELECT uri, run0.truth, {verified} AS verified,
                   CASE WHEN {used_for_fit} THEN 'fit'
                        WHEN run0.truth IS NULL THEN 'unlabelled'
                        ELSE 'scored' END AS status
            FROM run0 {joins} {verified_join}
        """)

    def _add_true_tags(self, truth: TrueTags) -> None:
        """Creates the table `truth_file`, with each image's uri, its true tags as `given`, and `verified`."""

        def matched(rows: pa.Table) -> pa.Table:
            verdicts = truth.verdicts(match_per_group(rows, truth.entries))
            table = pa.table({"uri": rows["uri"], "given": verdicts["tags"], "verified": verdicts["verified"]})
            return table.filter(table["given"].is_valid())

        self.db.add_rows("truth_file", map(matched, self._scan_names()))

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
        self._note_left_out(counts, fit="were used to fit the tags")
        self._note_unverified()
        for n in range(len(self.runs)):
            self._note_unranked(n)
        return counts, self._unknown_labels

    def _note_unverified(self) -> None:
        """Says how many pairs of an image and a class are not scored, because the truth leaves them unknown."""
        unverified = self.db.value(f"""
            SELECT sum({len(self.runs[0].classes)} - len(verified))::BIGINT FROM images WHERE status = 'scored'
        """)
        if unverified:
            self._note(f"Left out: {unverified:,} pairs of an image and a class, which the true tags do not verify.")

    def _note_unranked(self, n: int) -> None:
        """Says so if the nth run lacks the probabilities of some classes, as early files and very large ones do."""
        run = self.runs[n]
        ranked = run.top_k
        if PROBABILITIES in run.others:
            ranked = self.db.value(f"SELECT len({PROBABILITIES}) FROM written{n} LIMIT 1")
        if ranked < len(run.classes):
            fix = f"For the exact value, tag the labelled images again with --top-k {len(run.classes)}."
            self._note(f"AP is approximate, as {self.names[n]} ranks only {ranked:,} classes an image. {fix}")

    def add_accuracy(self, n: int) -> None:
        run = self.runs[n]
        ranked = RANKED_IN_PROBABILITIES if PROBABILITIES in run.others else RANKED_IN_TOP_K
        self.db.connection.register(f"class_ids{n}", pa.table({"meant": pa.array([list(run.classes)], TEXTS)}))
        self.db.query(f"""
            CREATE OR REPLACE VIEW scored AS
            SELECT {VERIFIED_TAGS} AS tags, images.truth, images.verified, ranked_ids, ranked_probabilities
            FROM (SELECT uri, tags, {ranked} FROM run{n}, class_ids{n}) JOIN images USING (uri)
            WHERE images.status = 'scored';
            CREATE OR REPLACE VIEW class_accuracy AS {CLASS_ACCURACY}
        """)

    def _score(self, n: int) -> tuple[pa.Table, pa.Table]:
        self.add_accuracy(n)
        classes = self._by_class(n)
        return self.db.query(OVERALL, [self.names[n]]), classes

    def findings(self, *, is_scored: bool) -> tuple[list[Record], Record]:
        last = len(self.runs) - 1
        run = f"""(
            SELECT uri, path, tags, tag_probabilities, images.truth, images.verified
            FROM run{last} JOIN images USING (uri)
        )"""
        per_strip = pictures_per_strip(STRIPS_PER_CLASS * len(self.runs[last].classes))
        galleries = self.db.query(GALLERIES.format(run=run, per_strip=per_strip))
        untagged = self.db.value(f"SELECT count(*) FROM {run} WHERE len(tags) = 0")
        return galleries.to_pylist(), {"untagged": untagged}
