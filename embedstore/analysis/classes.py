"""Runs of classify set against the labels, and against each other, in SQL."""

from collections import Counter
from dataclasses import replace

import pyarrow as pa

from embedstore.analysis.findings import findings
from embedstore.analysis.scoring import Record, Scoring
from embedstore.errors import a_few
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
), claimed AS (
    SELECT prediction AS label, sum(count) AS predicted FROM confusion GROUP BY prediction
)
SELECT label, count, correct,
       correct / count AS accuracy,
       wilson(correct, count, -1.959964) AS low,
       wilson(correct, count, 1.959964) AS high,
       correct / predicted AS precision,
       mistaken_for, mistaken_count
FROM truth LEFT JOIN claimed USING (label)
ORDER BY label
"""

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

LEVELS = """
SELECT run, level, count, correct / count AS accuracy,
       wilson(correct, count, -1.959964) AS low, wilson(correct, count, 1.959964) AS high
FROM (SELECT n, run, level, sum(times)::BIGINT AS count, sum(times * hit::INT) AS correct FROM levels GROUP BY ALL)
ORDER BY n, level
"""

# A row for each way that an image can have fared.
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
    """`images` has uri, path, label, status, and the nth run's prediction{n}, probability{n} and so on."""

    template, measure = "classes.html", "accuracy"
    outcomes = """
        SELECT uri, if(accepted{n}, [leaf{n}], []) AS ids, if(status = 'scored', prediction{n} = label, NULL) AS hit
        FROM images
    """

    def _create_views(self, labels: Location | None, columns: ColumnNames) -> None:
        if given := open_labels(labels, replace(columns, question=self.runs[0].question)):
            self._add_given(given.of)
            given.report()
        for n, run in enumerate(self.runs):
            rows = f"written{n}"
            if given and not n:
                replaced = "* EXCLUDE (given) REPLACE (coalesce(given, label) AS label)"
                rows = f"(SELECT {replaced} FROM written0 LEFT JOIN given USING (uri))"
            ids = ClassMatcher(run.all_names).ids(
                self.db.query(f"SELECT DISTINCT label FROM {rows}")[0].drop_null().to_pylist()
            )
            if any(label != key for label, key in ids.items()):
                self.db.add_texts(f"meant{n}", label=list(ids), meant=list(ids.values()))
                replaced = "coalesce(meant, label) AS label"
                rows = f"(SELECT * EXCLUDE (meant) REPLACE ({replaced}) FROM {rows} LEFT JOIN meant{n} USING (label))"
            self.db.query(f"CREATE VIEW run{n} AS FROM {rows}")
            lines = pa.array([run.tree.line(key) for key in run.classes] if run.tree else [], pa.list_(pa.string()))
            self.db.add_rows(
                f"lines{n}", [pa.table({"leaf": pa.array(list(run.classes)[: len(lines)], pa.string()), "line": lines})]
            )
        self._create_images()
        self.db.query(f"CREATE VIEW tally AS {TALLY}")

    def _count(self) -> tuple[dict[str, int], dict[str, int]]:
        counts = self.tally()
        if "scored" not in counts and "fit" in counts:
            self._create_images(held_out=True)
            if "scored" in (counts := self.tally()):
                self._note(CROSS_VALIDATED)
        unknown = "sum(count)::BIGINT AS n FROM tally WHERE status = 'unknown'"
        labels = self.db.pairs(f"SELECT label, {unknown} GROUP BY ALL ORDER BY n DESC, label")
        reason = f"have a label that is not among the classes ({a_few(labels)})"
        if turned_away := self.db.value(f"SELECT {unknown} AND NOT accepted{len(self.runs) - 1}"):
            reason += f", of which {turned_away:,} were rightly not accepted"
        self._note_left_out(counts, ClassMatcher(self.runs[0].classes).mismatch(labels) * bool(labels), unknown=reason)
        return counts, labels

    def findings(self, *, is_scored: bool) -> tuple[list[Record], Record]:
        return findings(self.db, len(self.runs), list(self.runs[-1].all_names), is_scored=is_scored)

    def _levels(self) -> pa.Table | None:
        counts = Counter[tuple[int, int | None, bool]]()  # by run, level and whether it is right
        for n, run in enumerate(self.runs):
            query = f"SELECT label, leaf{n}, ancestor{n}, count FROM tally WHERE status = 'scored'"
            for label, leaf, ancestor, count in (
                zip(*self.db.query(query).to_pydict().values(), strict=True) if run.tree else ()
            ):
                truth, given = run.tree.line(label), run.tree.line(leaf)
                for level in range(1, len(truth) + 1):
                    counts[n, level, truth[:level] == given[:level]] += count
                if ancestor:
                    counts[n, None, ancestor in truth or label in run.tree.line(ancestor)] += count
        rows = [
            {"n": n, "run": self.names[n], "level": level, "hit": hit, "times": x}
            for (n, level, hit), x in counts.items()
        ]
        if not rows:
            return None
        self.db.connection.register("levels", pa.Table.from_pylist(rows))
        return self.db.query(LEVELS)

    def tally(self) -> dict[str, int]:
        """One pass over the files, which the view `tally` need then not repeat."""
        self.db.query(f"CREATE OR REPLACE TABLE tallied AS {TALLY}; CREATE OR REPLACE VIEW tally AS FROM tallied")
        return self.db.pairs("SELECT status, sum(count)::BIGINT FROM tally GROUP BY ALL")

    def _create_images(self, *, held_out: bool = False) -> None:
        numbers = range(len(self.runs))
        runs = [HELD_OUT.format(n=n) if held_out else f"run{n}" for n in numbers]
        joins = "".join(f" JOIN {runs[n]} ON run{n}.uri = run0.uri" for n in numbers[1:])
        label = [f"run{n}.label" for n in numbers]
        label += [f"run{n}.held_out.label" for n in numbers]
        answers = ""
        for n, run in enumerate(self.runs):
            # A label may name an inner class. Any leaf below that is then the right answer.
            joins += f" LEFT JOIN lines{n} ON lines{n}.leaf = run{n}.prediction" * bool(run.tree)
            below = f"coalesce(list_contains(lines{n}.line, truth), false)" if run.tree else "false"
            answers += f""", if({below}, truth, run{n}.prediction) AS prediction{n}, run{n}.prediction AS leaf{n},
                {f"run{n}.ancestor" if run.tree else "NULL"} AS ancestor{n}, run{n}.probability AS probability{n},
                run{n}.accepted AS accepted{n}, {f"run{n}.reason" if "reason" in run.others else "NULL"} AS reason{n},
                {below} OR list_contains([given.id FOR given IN run{n}.top_k[:5]], truth) AS in_top5{n}"""
        self.db.query(f"""
            CREATE OR REPLACE VIEW images AS
            SELECT * EXCLUDE (truth, fit), truth AS label,
                   CASE WHEN truth IS NULL THEN 'unlabelled'
                        WHEN fit THEN 'fit'
                        WHEN truth NOT IN (SELECT id FROM classes) THEN 'unknown'
                        ELSE 'scored' END AS status
            FROM (SELECT run0.uri, run0.path, coalesce({", ".join(label)}) AS truth,
                         {" OR ".join(f"run{n}.used_for_fit" for n in numbers)} AS fit {answers}
                  FROM {runs[0]} {joins})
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
        db, run = self.db, self.runs[n]
        self.add_accuracy(n)
        db.query("CREATE TABLE IF NOT EXISTS baseline AS SELECT label, accuracy AS before FROM class_accuracy")
        difference = f", CASE WHEN {n} THEN accuracy - before END AS difference"
        classes = self._by_class(n, difference, "JOIN baseline USING (label)")
        overall = db.query(OVERALL, [run.top_k >= min(5, len(run.classes))])
        gained, lost, count = (overall[column][0].as_py() for column in ("gained", "lost", "count"))
        overall = overall.drop_columns(["gained", "lost"]).add_column(0, "run", [[self.names[n]]])
        overall = overall.append_column("difference", pa.array([(gained - lost) / count if n else None], pa.float64()))
        return overall.append_column("p_value", pa.array([mcnemar(gained, lost) if n else None], pa.float64())), classes


def mcnemar(gained: int, lost: int) -> float:
    """The chance of so lopsided a split, if either run were as likely to win each image on which they differ."""
    from scipy.special import bdtr

    return min(1.0, 2 * float(bdtr(min(gained, lost), gained + lost, 0.5)))
