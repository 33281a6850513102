"""Runs of classify set against the labels, and against each other, in SQL."""

import logging

import pyarrow as pa

from embedstore.analysis.database import Database
from embedstore.analysis.runs import Evaluation, Runs, pairs
from embedstore.analysis.views import add_accuracy, add_run
from embedstore.errors import a_few
from embedstore.sources.labels import Labels

log = logging.getLogger(__name__)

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


class Comparison:
    """Makes the view `images`: uri, path, label, status, and the nth run's prediction{n}, probability{n}..."""

    def __init__(self, db: Database, runs: Runs, labels: Labels | None) -> None:
        self.left_out: list[str] = []  # in words, once `evaluate` has run
        self._db, self.runs = db, runs
        for n, run in enumerate(runs):
            add_run(db, f"run{n}", run, None if n else labels)
        db.add_texts("classes", id=runs.common_classes)
        self._create_images()

    def evaluate(self) -> Evaluation:
        counts = self._tally()
        if "scored" not in counts and "fit" in counts and "held_out" in self.runs[-1].columns:
            self._create_images(held_out=True)
            if "scored" in (counts := self._tally()):
                log.warning(CROSS_VALIDATED)
                self.left_out.append(CROSS_VALIDATED)
        unknown = "SELECT label, sum(count)::BIGINT AS n FROM tally WHERE status = 'unknown' GROUP BY ALL"
        unknown_labels = pairs(self._db.query(f"{unknown} ORDER BY n DESC, label"))
        reason = f"have a label that is not among the classes ({a_few(unknown_labels)})"
        rejected = f"SELECT sum(count)::BIGINT FROM tally WHERE status = 'unknown' AND NOT accepted{len(self.runs) - 1}"
        if turned_away := self._db.query(rejected)[0][0].as_py():
            reason += f", of which {turned_away:,} were rightly not accepted"
        if left_out := self.runs.left_out(self._db, counts, {"unknown": reason}):
            self.left_out.append(f"Not scored: {'; '.join(left_out)}.")

        overall, classes = zip(*(self._score(n) for n in range(len(self.runs))), strict=True)
        return Evaluation(
            pa.concat_tables(overall),
            pa.concat_tables(classes),
            counts.get("unlabelled", 0),
            counts.get("fit", 0),
            unknown_labels,
        )

    def _tally(self) -> dict[str, int]:
        """One pass over the files. What is left is small: a row for each way that an image can have fared."""
        self._db.query("""
            CREATE OR REPLACE TABLE tally AS
            SELECT status, label, COLUMNS('^(prediction|in_top5|accepted)'), count(*) AS count FROM images GROUP BY ALL
        """)
        return pairs(self._db.query("SELECT status, sum(count)::BIGINT FROM tally GROUP BY ALL"))

    def _create_images(self, *, held_out: bool = False) -> None:
        numbers = range(len(self.runs))
        runs = [HELD_OUT.format(n=n) if held_out and "held_out" in self.runs[n].columns else f"run{n}" for n in numbers]
        joins = "".join(f" JOIN {runs[n]} ON run{n}.uri = run0.uri" for n in numbers[1:])
        label = [f"run{n}.label" for n in numbers] + [
            f"run{n}.held_out.label" for n in numbers if "held_out" in self.runs[n].columns
        ]
        answers = "".join(
            f""", run{n}.prediction AS prediction{n}, run{n}.probability AS probability{n},
                run{n}.accepted AS accepted{n}, list_contains([c.id FOR c IN run{n}.top_k[:5]], truth) AS in_top5{n}"""
            for n in numbers
        )
        self._db.query(f"""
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

    def _score(self, n: int) -> tuple[pa.Table, pa.Table]:
        db, run = self._db, self.runs[n]
        db.query(f"""
            CREATE OR REPLACE VIEW scored AS
            SELECT label, count, prediction{n} AS prediction, in_top5{n} AS in_top5, accepted{n} AS accepted,
                   prediction{n} = label AS hit, prediction0 = label AS first_hit
            FROM tally WHERE status = 'scored'
        """)
        add_accuracy(db, "scored")
        db.query("CREATE TABLE IF NOT EXISTS baseline AS SELECT label, accuracy AS before FROM class_accuracy")
        db.add_texts("names", label=list(run.classes), name=list(run.classes.values()))
        classes = db.query(
            """SELECT ? AS run, label, name, class_accuracy.* EXCLUDE (label),
                      CASE WHEN ? THEN accuracy - before END AS difference
               FROM class_accuracy JOIN names USING (label) JOIN baseline USING (label) ORDER BY label""",
            [self.runs.names[n], n > 0],
        )
        overall = db.query(OVERALL, [run.top_k >= min(5, len(run.classes))])
        gained, lost, count = (overall[column][0].as_py() for column in ("gained", "lost", "count"))
        overall = overall.drop_columns(["gained", "lost"]).add_column(0, "run", [[self.runs.names[n]]])
        overall = overall.append_column("difference", pa.array([(gained - lost) / count if n else None], pa.float64()))
        return overall.append_column("p_value", pa.array([mcnemar(gained, lost) if n else None], pa.float64())), classes


def mcnemar(gained: int, lost: int) -> float:
    """The chance of so lopsided a split, if either run were as likely to win each image on which they differ."""
    from scipy.special import bdtr

    return min(1.0, 2 * float(bdtr(min(gained, lost), gained + lost, 0.5)))
