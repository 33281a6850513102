"""Defines `Scoring`, the base class for scoring classes and tags, and `Evaluation`, its result."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa

from embedstore.analysis.comparison import Comparison, compare_runs
from embedstore.analysis.groups import score_groups
from embedstore.classification.group_by import match_per_group
from embedstore.errors import EmbedstoreError
from embedstore.formats.answers import AnswersFile
from embedstore.sources.columns import ColumnNames
from embedstore.storage.locations import Location
from embedstore.tables.database import Database, quoted

log = logging.getLogger(__name__)

Record = dict[str, Any]

MAX_NAME_DEPTH = 99  # the most path components in a run's name


@dataclass(frozen=True)
class Evaluation:
    """Holds the scores of one or more runs.

    Shares run from 0 to 1. A `difference` is from the first run, and null for that run itself.
    """

    overall: pa.Table
    """A row for each run: run, count, top1, low, high, top5, mean_per_class, coverage, accepted_accuracy,
    difference, p_value. For tags: run, count, map, micro_f1, macro_f1, precision, recall."""
    classes: pa.Table
    """A row for each run and class: run, label, name, count, correct, accuracy, low, high, precision,
    mistaken_for, mistaken_count, difference. For tags: run, label, name, count, tagged, correct, f1, and precision,
    recall and ap, each with its _low and _high."""
    unlabelled: int
    used_for_fit: int
    unknown_labels: dict[str, int]
    """The labels that are not among the classes, with their numbers of images. Like the two above, not scored."""
    levels: pa.Table | None = None
    """For classes in a tree, a row for each run and level: run, level, count, accuracy, low, high. Level 1 is the top.
    The row with a null level scores the `ancestor` answers, and counts only the images that got one."""
    groups: pa.Table | None = None
    """With `by`, a row for each value in the last run: value, images, not_accepted, mix (each answer's id and share),
    count (of those scored), accuracy, low, high, p_value, and whether it is worse than the rest."""
    comparison: Comparison | None = None
    """With several runs, the answers that changed. Without any labels, `overall` and `classes` are empty."""


class NothingToScore(EmbedstoreError):
    """No image has a label that its answer can be compared with."""


class Scoring(ABC):
    """Compares files of one kind with the labels and with each other.

    The nth file is the view `written{n}` as it was written, and `run{n}` with the true labels. The view `images` has
    the images that are in every file, each with a `status`: "scored", or the reason why it is not scored.

    The files may carry the user's columns, so SQL on them may only bring in reserved names, such as `given`.
    """

    template: str  # the report's template
    outcomes: str  # a query with a row for each image of run {n}: uri, the ids that it got, and whether they are right
    answer: str  # SQL for a row's answer, by which runs are compared
    difference: str  # SQL for the two columns that say how the answers `before` and `after` differ
    measure: str  # the score by which the report puts the worst classes first

    def __init__(
        self, db: Database, runs: Sequence[AnswersFile], labels: Location | None, columns: ColumnNames
    ) -> None:
        self.db = db
        self.runs = runs
        self._has_truth = labels is not None
        self.names = _short_names([run.file for run in runs])
        self.notes: list[str] = []  # what was left out, once `evaluate` has run

        shared_ids = set(runs[0].all_names).intersection(*(run.all_names for run in runs))
        shared_classes = {class_id: name for class_id, name in runs[0].all_names.items() if class_id in shared_ids}
        db.add_text_view("classes", id=list(shared_classes), name=list(shared_classes.values()))
        for n, run in enumerate(runs):
            db.read_parquet([run.file]).select(run.select_list).create_view(f"written{n}")
        self._create_views(labels, columns)

    @abstractmethod
    def _create_views(self, labels: Location | None, columns: ColumnNames) -> None:
        """Creates the views `run{n}` and `images`."""

    @abstractmethod
    def _count(self) -> tuple[dict[str, int], dict[str, int]]:
        """Counts the images by status, and by each label that is not a class. Raises if none can be scored."""

    @abstractmethod
    def add_accuracy(self, n: int) -> None:
        """Creates the views `scored` and `class_accuracy` for the nth run, and any others that `sql` offers."""

    @abstractmethod
    def _score(self, n: int) -> tuple[pa.Table, pa.Table]:
        """Returns the nth run's rows of `Evaluation.overall` and of `Evaluation.classes`."""

    @abstractmethod
    def findings(self, *, is_scored: bool) -> tuple[list[Record], Record]:
        """Returns each class's strips of images in the last run, and the other values that `template` needs."""

    def tally(self) -> dict[str, int]:
        """Counts the images by status."""
        return self.db.pairs("SELECT status, count(*) FROM images GROUP BY ALL")

    def evaluate(self, by: str | None = None) -> Evaluation:
        """Scores every run. Raises if no image can be scored, unless there is something else to tell."""
        try:
            counts, unknown_labels = self._count()
        except NothingToScore as error:
            counts = self.tally()
            can_compare = self.has_shared_rows() and not self._has_truth
            if not (by or can_compare or self.has_empty_run()):
                raise
            if counts.keys() - {"unlabelled"}:
                self._note(str(error))
            unknown_labels = {}
            overall = classes = pa.table({"run": pa.nulls(0, pa.string())})
            levels = None
        else:
            scores = [self._score(n) for n in range(len(self.runs))]
            overall = pa.concat_tables(run_overall for run_overall, _ in scores)
            classes = pa.concat_tables(run_classes for _, run_classes in scores)
            levels = self._score_levels()
        return Evaluation(
            overall=overall,
            classes=classes,
            unlabelled=counts.get("unlabelled", 0),
            used_for_fit=counts.get("fit", 0),
            unknown_labels=unknown_labels,
            levels=levels,
            groups=self._score_groups(by) if by else None,
            comparison=self.comparison,
        )

    @cached_property
    def comparison(self) -> Comparison | None:
        """The answers that differ from the first run's, or None for a single run."""
        if len(self.runs) == 1:
            return None
        return compare_runs(self.db, self.runs, self.names, self.answer, self.difference)

    def has_shared_rows(self) -> bool:
        """Returns whether a later run answers for any image or group of the first."""
        return self.comparison is not None and any(self.comparison.runs["images"].to_pylist())

    def has_empty_run(self) -> bool:
        """Returns whether some file has no rows, as after a --where that no image met."""
        return any(self.db.value(f"SELECT count(*) = 0 FROM written{n}") for n in range(len(self.runs)))

    def _score_levels(self) -> pa.Table | None:
        """Returns `Evaluation.levels`, which only classes in a tree have."""
        return None

    def _score_groups(self, by: str) -> pa.Table:
        """Returns `Evaluation.groups`: the last run's scores for each value of the column `by`."""
        last = len(self.runs) - 1
        name = self.runs[last].column(by)
        column = quoted(name) if name in self.runs[last].columns else "NULL"
        values = f"(SELECT uri, {column} AS value FROM written{last})"
        return score_groups(self.db, values, self.outcomes.format(n=last))

    def _add_truth(self, match: Callable[[pa.Table], pa.Array]) -> None:
        """Creates the table `truth_file`, with each image's uri and, as `given`, what `match` finds for it."""

        def matched(rows: pa.Table) -> pa.Table:
            return pa.table({"uri": rows["uri"], "given": match_per_group(rows, match)}).drop_null()

        self.db.add_rows("truth_file", map(matched, self._scan_names()))

    def _scan_names(self) -> Iterator[pa.Table]:
        """Yields the columns that name the first run's images, in batches."""
        run = self.runs[0]
        return run.scan([name for name in run.columns if name in ("uri", "path", "uris", "paths")])

    def _note(self, text: str) -> None:
        """Logs a warning, and keeps it for the report."""
        log.warning("%s", text)
        self.notes.append(text)

    def _note_left_out(self, counts: Mapping[str, int], fix: str = "", **reasons: str) -> None:
        """Says which images are not scored and why, or raises `NothingToScore` if that is all of them.

        `reasons` adds or replaces the wording for a status. `fix` is advice for the end of the error.
        """
        usual_reasons = {"unlabelled": "have no label (--truth gives them one)", "fit": "were used to fit the index"}
        reasons = usual_reasons | reasons
        left_out = [f"{counts[status]:,} {reason}" for status, reason in reasons.items() if status in counts]
        if len(self.runs) > 1:
            all_uris = " UNION ".join(f"SELECT uri FROM run{n}" for n in range(len(self.runs)))
            not_shared = self.db.value(f"SELECT count(*) FROM ({all_uris})") - sum(counts.values())
            if not_shared:
                left_out.append(f"{not_shared:,} are not in every file")
        if "scored" not in counts:
            raise NothingToScore(f"No image can be scored: {'; '.join(left_out)}. {fix}".strip())
        if left_out:
            self._note(f"Images left out: {'; '.join(left_out)}.")

    def _by_class(self, n: int, columns: str = "", join: str = "") -> pa.Table:
        """Saves `class_accuracy` as the table `by_class`, and returns it with the names of the run and the classes.

        `columns` and `join` are SQL that adds more columns.
        """
        classes = self.runs[n].all_names
        self.db.add_text_view("names", label=list(classes), name=list(classes.values()))
        self.db.query("CREATE OR REPLACE TABLE by_class AS FROM class_accuracy")
        query = f"""
            SELECT ? AS run, label, name, by_class.* EXCLUDE (label) {columns}
            FROM by_class JOIN names USING (label) {join}
            ORDER BY label
        """
        return self.db.query(query, [self.names[n]])


def _short_names(files: Sequence[str]) -> list[str]:
    """Names each file by as much of its path as tells it from the others. Names that still repeat are numbered."""
    paths = [file.removesuffix(".parquet").split("/") for file in files]
    for depth in range(1, MAX_NAME_DEPTH + 1):
        names = ["/".join(path[-depth:]) for path in paths]
        if len(set(names)) == len(set(files)):
            break
    return [f"{name} ({number})" if names.count(name) > 1 else name for number, name in enumerate(names, 1)]
