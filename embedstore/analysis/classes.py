"""Scores runs of `classify` against the labels and against each other, in SQL."""

from collections import Counter
from dataclasses import replace

import pyarrow as pa

from embedstore.analysis.findings import class_findings
from embedstore.analysis.scoring import Record, Scoring
from embedstore.errors import a_few
from embedstore.formats.answers import AnswersFile
from embedstore.formats.matching import ClassMatcher
from embedstore.sources.columns import ColumnNames
from embedstore.sources.labels import open_labels
from embedstore.storage.locations import Location

CONFUSION = "SELECT label, prediction, sum(count)::BIGINT AS count FROM scored GROUP BY ALL ORDER BY 3 DESC, 1, 2"

# low and high bound the 95% Wilson interval.
CLASS_ACCURACY = """
WITH truth AS (
    SELECT label,
           sum(count)::BIGINT AS count,
           coalesce(sum(count) FILTER (prediction = label), 0)::BIGINT AS correct,
           first(prediction ORDER BY count DESC, prediction) FILTER (prediction <> label) AS mistaken_for,
           coalesce(max(count) FILTER (prediction <> label), 0) AS mistaken_count
    FROM confusion GROUP BY label
), predicted_counts AS (
    SELECT prediction AS label, sum(count) AS predicted FROM confusion GROUP BY prediction
)
SELECT label, count, correct,
       correct / count AS accuracy,
       wilson(correct, count, -1.959964) AS low,
       wilson(correct, count, 1.959964) AS high,
       correct / predicted AS precision,
       mistaken_for, mistaken_count
FROM truth LEFT JOIN predicted_counts USING (label)
ORDER BY label
"""

# The parameter says whether the file keeps enough classes for top-5. `gained` and `lost` compare with the first run.
OVERALL = """
SELECT sum(count)::BIGINT AS count,
       coalesce(sum(count) FILTER (hit), 0) / sum(count) AS top1,
       wilson(coalesce(sum(count) FILTER (hit), 0), sum(count), -1.959964) AS low,
       wilson(coalesce(sum(count) FILTER (hit), 0), sum(count), 1.959964) AS high,
       CASE WHEN ? THEN sum(count * in_top5::INT) / sum(count) END AS top5,
       (SELECT avg(accuracy) FROM class_accuracy) AS mean_per_class,
       sum(count * accepted::INT) / sum(count) AS coverage,
       sum(count * hit::INT) FILTER (accepted) / sum(count) FILTER (accepted) AS accepted_accuracy,
       sum(count * (hit AND NOT first_hit)::INT)::BIGINT AS gained,
       sum(count * (first_hit AND NOT hit)::INT)::BIGINT AS lost
FROM scored
"""

# The accuracy at each level of a class tree.
LEVELS = """
SELECT run, level, count, correct / count AS accuracy,
       wilson(correct, count, -1.959964) AS low, wilson(correct, count, 1.959964) AS high
FROM (SELECT n, run, level, sum(times)::BIGINT AS count, sum(times * hit::INT) AS correct FROM levels GROUP BY ALL)
ORDER BY n, level
"""

# The number of images with each combination of status, label and answers.
TALLY = """
SELECT status, label, COLUMNS('^(prediction|in_top5|accepted|leaf|ancestor)'), count(*) AS count
FROM images GROUP BY ALL
"""

# A run in which each image that shaped the index has the answer of an index fitted without it.
HELD_OUT = """(
    SELECT * REPLACE (coalesce(held_out.prediction, prediction) AS prediction,
                      coalesce(held_out.accepted, accepted) AS accepted,
                      CASE WHEN held_out IS NULL THEN top_k END AS top_k,
                      used_for_fit AND held_out IS NULL AS used_for_fit)
    FROM run{n}
) AS run{n}"""
CROSS_VALIDATED = (
    "Every labelled image shaped the index, so these are cross-validated answers. "
    "They hold for the whole collection only if the images were picked at random."
)


class ClassScoring(Scoring):
    """Scores predictions files.

    The view `images` has uri, path, label and status, and the nth run's prediction{n}, probability{n} and so on.
    """

    template = "classes.html"
    measure = "accuracy"
    answer = "if(accepted, prediction, NULL)"
    difference = "before, after"
    outcomes = """
        SELECT uri, if(accepted{n}, [leaf{n}], []) AS ids, if(status = 'scored', prediction{n} = label, NULL) AS hit
        FROM images
    """

    def _create_views(self, labels: Location | None, columns: ColumnNames) -> None:
        truth = open_labels(labels, replace(columns, question=self.runs[0].question))
        if truth:
            self._add_truth(truth.of)
            truth.report()
        for n in range(len(self.runs)):
            rows = f"written{n}"
            if truth and n == 0:  # the first run's label takes precedence in `images`
                rows = """(
                    SELECT * EXCLUDE (given) REPLACE (coalesce(given, label) AS label)
                    FROM written0 LEFT JOIN truth_file USING (uri)
                )"""
            self.db.query(f"CREATE VIEW run{n} AS FROM {self._with_class_ids(n, rows)}")
            self._add_lineages(n)
        self._create_images()
        self.db.query(f"CREATE VIEW tally AS {TALLY}")

    def _with_class_ids(self, n: int, rows: str) -> str:
        """Returns SQL for `rows`, with each label replaced by the id of the nth run's class that it means."""
        labels = self.db.query(f"SELECT DISTINCT label FROM {rows}")[0].drop_null().to_pylist()
        class_ids = ClassMatcher(self.runs[n].all_names).ids(labels)
        if all(label == class_id for label, class_id in class_ids.items()):
            return rows
        self.db.add_text_view(f"meant{n}", label=list(class_ids), meant=list(class_ids.values()))
        return f"""(
            SELECT * EXCLUDE (meant) REPLACE (coalesce(meant, label) AS label)
            FROM {rows} LEFT JOIN meant{n} USING (label)
        )"""

    def _add_lineages(self, n: int) -> None:
        """Creates the table `lines{n}`: each leaf class with its path from the top of the tree, if there is one."""
        run = self.runs[n]
        leaves = list(run.classes) if run.tree else []
        lines = [run.tree.line(leaf) for leaf in leaves]
        table = pa.table({"leaf": pa.array(leaves, pa.string()), "line": pa.array(lines, pa.list_(pa.string()))})
        self.db.add_rows(f"lines{n}", [table])

    def _count(self) -> tuple[dict[str, int], dict[str, int]]:
        counts = self.tally()
        if "scored" not in counts and "fit" in counts:
            self._create_images(held_out=True)
            counts = self.tally()
            if "scored" in counts:
                self._note(CROSS_VALIDATED)

        unknown_labels = self.db.pairs("""
            SELECT label, sum(count)::BIGINT AS n FROM tally WHERE status = 'unknown'
            GROUP BY ALL ORDER BY n DESC, label
        """)
        last = len(self.runs) - 1
        rejected = self.db.value(
            f"SELECT sum(count)::BIGINT FROM tally WHERE status = 'unknown' AND NOT accepted{last}"
        )
        reason = f"have a label that is not among the classes ({a_few(unknown_labels)})"
        if rejected:
            reason += f", of which {rejected:,} were rightly not accepted"
        fix = ClassMatcher(self.runs[0].classes).mismatch(unknown_labels) if unknown_labels else ""
        self._note_left_out(counts, fix, unknown=reason)
        return counts, unknown_labels

    def findings(self, *, is_scored: bool) -> tuple[list[Record], Record]:
        return class_findings(self.db, len(self.runs), list(self.runs[-1].all_names), is_scored=is_scored)

    def _score_levels(self) -> pa.Table | None:
        rows = []
        for n, run in enumerate(self.runs):
            if not run.tree:
                continue
            for (level, hit), times in self._count_level_hits(n).items():
                rows.append({"n": n, "run": self.names[n], "level": level, "hit": hit, "times": times})
        if not rows:
            return None
        self.db.connection.register("levels", pa.Table.from_pylist(rows))
        return self.db.query(LEVELS)

    def _count_level_hits(self, n: int) -> Counter[tuple[int | None, bool]]:
        """Counts the nth run's answers by level and by whether they are right. The level None is for `ancestor`."""
        tree = self.runs[n].tree
        answers = self.db.query(f"SELECT label, leaf{n}, ancestor{n}, count FROM tally WHERE status = 'scored'")
        counts: Counter[tuple[int | None, bool]] = Counter()
        for label, leaf, ancestor, count in zip(*answers.to_pydict().values(), strict=True):
            true_line = tree.line(label)
            predicted_line = tree.line(leaf)
            for level in range(1, len(true_line) + 1):
                is_right = true_line[:level] == predicted_line[:level]
                counts[level, is_right] += count
            if ancestor:
                is_right = ancestor in true_line or label in tree.line(ancestor)
                counts[None, is_right] += count
        return counts

    def tally(self) -> dict[str, int]:
        """Counts the images by status, and saves the view `tally` so that it need not read the files again."""
        self.db.query(f"CREATE OR REPLACE TABLE tallied AS {TALLY}; CREATE OR REPLACE VIEW tally AS FROM tallied")
        return self.db.pairs("SELECT status, sum(count)::BIGINT FROM tally GROUP BY ALL")

    def _create_images(self, *, held_out: bool = False) -> None:
        """Creates the view `images`. With `held_out`, an image that shaped the index gets its held-out answer."""
        numbers = range(len(self.runs))
        tables = [HELD_OUT.format(n=n) if held_out else f"run{n}" for n in numbers]
        joins = [f"JOIN {tables[n]} ON run{n}.uri = run0.uri" for n in numbers[1:]]
        joins += [f"LEFT JOIN lines{n} ON lines{n}.leaf = run{n}.prediction" for n in numbers if self.runs[n].tree]
        labels = [f"run{n}.label" for n in numbers] + [f"run{n}.held_out.label" for n in numbers]
        used_for_fit = " OR ".join(f"run{n}.used_for_fit" for n in numbers)
        answers = ", ".join(_answer_columns(n, run) for n, run in enumerate(self.runs))
        self.db.query(f"""
            CREATE OR REPLACE VIEW images AS
            SELECT * EXCLUDE (truth, fit), truth AS label,
                   CASE WHEN truth IS NULL THEN 'unlabelled'
                        WHEN fit THEN 'fit'
                        WHEN truth NOT IN (SELECT id FROM classes) THEN 'unknown'
                        ELSE 'scored' END AS status
            FROM (SELECT run0.uri, run0.path, coalesce({", ".join(labels)}) AS truth, {used_for_fit} AS fit, {answers}
                  FROM {tables[0]} {" ".join(joins)})
        """)

    def add_accuracy(self, n: int) -> None:
        self.db.query(f"""
            CREATE OR REPLACE VIEW scored AS
            SELECT label, count, prediction{n} AS prediction, in_top5{n} AS in_top5, accepted{n} AS accepted,
                   prediction{n} = label AS hit, prediction0 = label AS first_hit
            FROM tally WHERE status = 'scored';
            CREATE OR REPLACE VIEW confusion AS {CONFUSION};
            CREATE OR REPLACE VIEW class_accuracy AS {CLASS_ACCURACY}
        """)

    def _score(self, n: int) -> tuple[pa.Table, pa.Table]:
        self.add_accuracy(n)
        # The first run creates the baseline, and the later ones are compared with it.
        self.db.query("CREATE TABLE IF NOT EXISTS baseline AS SELECT label, accuracy AS before FROM class_accuracy")
        difference = f", CASE WHEN {n} > 0 THEN accuracy - before END AS difference"
        classes = self._by_class(n, difference, "JOIN baseline USING (label)")
        return self._score_overall(n), classes

    def _score_overall(self, n: int) -> pa.Table:
        """Returns the nth run's row of `Evaluation.overall`, from the views that `add_accuracy` has created."""
        run = self.runs[n]
        has_top5 = run.top_k >= min(5, len(run.classes))
        overall = self.db.query(OVERALL, [has_top5])

        difference = p_value = None
        if n > 0:
            totals = overall.to_pylist()[0]
            difference = (totals["gained"] - totals["lost"]) / totals["count"]
            p_value = mcnemar(totals["gained"], totals["lost"])

        overall = overall.drop_columns(["gained", "lost"])
        overall = overall.add_column(0, "run", [[self.names[n]]])
        overall = overall.append_column("difference", pa.array([difference], pa.float64()))
        return overall.append_column("p_value", pa.array([p_value], pa.float64()))


def _answer_columns(n: int, run: AnswersFile) -> str:
    """Returns the SQL for the nth run's columns of the view `images`."""
    # A label may name an inner class. Any leaf below that class is then a right answer.
    is_below_truth = f"coalesce(list_contains(lines{n}.line, truth), false)" if run.tree else "false"
    ancestor = f"run{n}.ancestor" if run.tree else "NULL"
    reason = f"run{n}.reason" if "reason" in run.others else "NULL"
    return f"""
        if({is_below_truth}, truth, run{n}.prediction) AS prediction{n},
        run{n}.prediction AS leaf{n},
        {ancestor} AS ancestor{n},
        run{n}.probability AS probability{n},
        run{n}.accepted AS accepted{n},
        {reason} AS reason{n},
        {is_below_truth} OR list_contains([given.id FOR given IN run{n}.top_k[:5]], truth) AS in_top5{n}
    """


def mcnemar(gained: int, lost: int) -> float:
    """Returns the p-value of McNemar's exact test for two runs.

    It is the chance of so uneven a split, if either run were as likely to win each image on which they differ.
    """
    from scipy.special import bdtr

    one_tail = float(bdtr(min(gained, lost), gained + lost, 0.5))
    return min(1.0, 2 * one_tail)
