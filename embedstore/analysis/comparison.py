"""Runs of classify set against the labels, and against each other, in SQL."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from embedstore.analysis.database import Database
from embedstore.analysis.views import add_accuracy, add_run
from embedstore.errors import EmbedstoreError, a_few
from embedstore.files.locations import Location, listed
from embedstore.formats.predictions import Predictions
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


@dataclass(frozen=True)
class Evaluation:
    """Shares run from 0 to 1. A `difference` is from the first run, and null for that run itself."""

    overall: pa.Table
    """A row for each run: run, count, top1, low, high, top5, mean_per_class, coverage, accepted_accuracy,
    difference, p_value."""
    classes: pa.Table
    """A row for each run and class: run, label, name, count, correct, accuracy, low, high, precision,
    mistaken_for, mistaken_count, difference."""
    unlabelled: int
    used_for_fit: int
    unknown_labels: dict[str, int]
    """The labels that are not among the classes, with their numbers of images. Like the two above, not scored."""


class Comparison:
    """Makes the view `images`: uri, path, label, status, and the nth run's prediction{n}, probability{n}..."""

    def __init__(self, db: Database, files: Location | Sequence[Location], labels: Labels | None) -> None:
        self.runs = [Predictions.open(file) for file in listed(files)]
        if not self.runs:
            raise EmbedstoreError("No predictions are given.")
        self.names = _short_names([run.file for run in self.runs])
        self.left_out: list[str] = []  # in words, once `evaluate` has run
        self._db = db
        for n, run in enumerate(self.runs):
            add_run(db, f"run{n}", run, None if n else labels)
        db.add_texts(
            "classes", id=[key for key in self.runs[0].classes if all(key in run.classes for run in self.runs)]
        )
        self._create_images()

    def evaluate(self) -> Evaluation:
        # One pass over the files. What is left is small: a row for each way that an image can have fared.
        self._db.query(
            "CREATE TABLE tally AS SELECT status, label, COLUMNS('^(prediction|in_top5|accepted)'), count(*) AS count "
            "FROM images GROUP BY ALL"
        )
        counts = _pairs(self._db.query("SELECT status, sum(count)::BIGINT FROM tally GROUP BY ALL"))
        unknown = "SELECT label, sum(count)::BIGINT AS n FROM tally WHERE status = 'unknown' GROUP BY ALL"
        unknown_labels = _pairs(self._db.query(f"{unknown} ORDER BY n DESC, label"))
        self._explain(counts, unknown_labels)

        overall, classes = zip(*(self._score(n) for n in range(len(self.runs))), strict=True)
        return Evaluation(
            pa.concat_tables(overall),
            pa.concat_tables(classes),
            counts.get("unlabelled", 0),
            counts.get("fit", 0),
            unknown_labels,
        )

    def _create_images(self) -> None:
        numbers = range(len(self.runs))
        joins = "".join(f" JOIN run{n} ON run{n}.uri = run0.uri" for n in numbers[1:])
        label = [f"run{n}.label" for n in numbers]
        answers = "".join(
            f""", run{n}.prediction AS prediction{n}, run{n}.probability AS probability{n},
                run{n}.accepted AS accepted{n}, list_contains([c.id FOR c IN run{n}.top_k[:5]], truth) AS in_top5{n}"""
            for n in numbers
        )
        self._db.query(f"""
            CREATE VIEW images AS
            SELECT * EXCLUDE (truth, fit), truth AS label,
                   CASE WHEN truth IS NULL THEN 'unlabelled'
                        WHEN fit THEN 'fit'
                        WHEN truth NOT IN (SELECT id FROM classes) THEN 'unknown'
                        ELSE 'scored' END AS status
            FROM (SELECT run0.uri, run0.path, coalesce({", ".join(label)}) AS truth,
                         {" OR ".join(f"run{n}.used_for_fit" for n in numbers)} AS fit {answers}
                  FROM run0 {joins})
        """)

    def _explain(self, counts: dict[str, int], unknown_labels: dict[str, int]) -> None:
        """Says what is left out, or why nothing is left."""
        reasons = {
            "unlabelled": "have no label (--labels gives them one)",
            "fit": "were used to fit the index",
            "unknown": f"have a label that is not among the classes ({a_few(unknown_labels)})",
        }
        left_out = self.left_out = [
            f"{counts[status]:,} {reason}" for status, reason in reasons.items() if status in counts
        ]
        rejected = f"SELECT sum(count)::BIGINT FROM tally WHERE status = 'unknown' AND NOT accepted{len(self.runs) - 1}"
        if turned_away := self._db.query(rejected)[0][0].as_py():
            left_out[-1] += f", of which {turned_away:,} were rightly not accepted"
        if len(self.runs) > 1:
            everything = " UNION ".join(f"SELECT uri FROM run{n}" for n in range(len(self.runs)))
            if apart := self._db.query(f"SELECT count(*) FROM ({everything})")[0][0].as_py() - sum(counts.values()):
                left_out.append(f"{apart:,} are not in every file")
        if "scored" not in counts:
            raise NothingToScore(f"No image can be scored: {'; '.join(left_out)}.")
        if left_out:
            log.warning("Images left out: %s.", "; ".join(left_out))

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
            [self.names[n], n > 0],
        )
        overall = db.query(OVERALL, [run.top_k >= min(5, len(run.classes))])
        gained, lost, count = (overall[column][0].as_py() for column in ("gained", "lost", "count"))
        overall = overall.drop_columns(["gained", "lost"]).add_column(0, "run", [[self.names[n]]])
        overall = overall.append_column("difference", pa.array([(gained - lost) / count if n else None], pa.float64()))
        return overall.append_column("p_value", pa.array([mcnemar(gained, lost) if n else None], pa.float64())), classes


class NothingToScore(EmbedstoreError):
    pass


def mcnemar(gained: int, lost: int) -> float:
    """The chance of so lopsided a split, if either run were as likely to win each image on which they differ."""
    from scipy.special import bdtr

    return min(1.0, 2 * float(bdtr(min(gained, lost), gained + lost, 0.5)))


def _pairs(table: pa.Table) -> dict[str, int]:
    return dict(zip(table[0].to_pylist(), table[1].to_pylist(), strict=True))


def _short_names(files: Sequence[str]) -> list[str]:
    """As much of each path as tells it from the others."""
    paths = [file.removesuffix(".parquet").split("/") for file in files]
    depth = next((n for n in range(1, 99) if len({tuple(path[-n:]) for path in paths}) == len(set(files))), 99)
    names = ["/".join(path[-depth:]) for path in paths]
    return [f"{name} ({n + 1})" if names.count(name) > 1 else name for n, name in enumerate(names)]
