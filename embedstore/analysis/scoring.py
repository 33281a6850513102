"""What the scoring of classes and of tags have in common."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from embedstore.analysis.groups import by_group
from embedstore.classification.group_by import matched_per_group
from embedstore.errors import EmbedstoreError
from embedstore.formats.answers import AnswersFile
from embedstore.sources.columns import ColumnNames
from embedstore.storage.locations import Location
from embedstore.tables.database import Database, quoted

log = logging.getLogger(__name__)

Record = dict[str, Any]


@dataclass(frozen=True)
class Evaluation:
    """Shares run from 0 to 1. A `difference` is from the first run, and null for that run itself."""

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
    The level is null in the row for the answers as they climbed, whose count is of those that got one."""
    groups: pa.Table | None = None
    """With `by`, a row for each value in the last run: value, images, not_accepted, mix (each answer's id and share),
    count (of those scored), accuracy, low, high, p_value, and whether it is worse than the rest."""


class NothingToScore(EmbedstoreError):
    pass


class Scoring(ABC):
    """Files of one kind, set against the labels and against each other. The nth is the view `run{n}`.

    The view `images` has the images that all of them have, each with its `status`: scored, or why it is not.
    """

    template: str  # of the report
    outcomes: str  # a query for each image of the run {n}: uri, the ids that it was given, and whether they are right
    measure: str  # by which the report puts the worst classes first

    def __init__(
        self, db: Database, runs: Sequence[AnswersFile], labels: Location | None, columns: ColumnNames
    ) -> None:
        self.db, self.runs, self.names = db, runs, _short_names([run.file for run in runs])
        self.notes: list[str] = []  # what was left out, once `evaluate` has run
        shared = set(runs[0].all_names).intersection(*(run.all_names for run in runs))
        common = {key: name for key, name in runs[0].all_names.items() if key in shared}
        db.add_texts("classes", id=list(common), name=list(common.values()))
        for n, run in enumerate(runs):
            db.read_parquet([run.file]).select(run.select_list).create_view(f"written{n}")
        self._create_views(labels, columns)

    @abstractmethod
    def _create_views(self, labels: Location | None, columns: ColumnNames) -> None: ...

    @abstractmethod
    def _count(self) -> tuple[dict[str, int], dict[str, int]]:
        """The images by status, and by each label that is no class."""

    @abstractmethod
    def add_accuracy(self, n: int) -> None:
        """The views `scored` and `class_accuracy` of the nth run, and any others that `sql` offers."""

    @abstractmethod
    def _score(self, n: int) -> tuple[pa.Table, pa.Table]:
        """That run's rows of `Evaluation`."""

    @abstractmethod
    def findings(self, *, is_scored: bool) -> tuple[list[Record], Record]:
        """For the report, of the last run: each class's strips of images, and what else its template needs."""

    def tally(self) -> dict[str, int]:
        """The images by status."""
        return self.db.pairs("SELECT status, count(*) FROM images GROUP BY ALL")

    def evaluate(self, by: str | None = None) -> Evaluation:
        """With `by`, it is no error if no image can be scored."""
        try:
            counts, unknown = self._count()
        except NothingToScore:
            if not by:
                raise
            counts = self.tally()
            nothing = pa.table({"run": pa.nulls(0, pa.string())})
            return Evaluation(
                nothing, nothing, counts.get("unlabelled", 0), counts.get("fit", 0), {}, None, self._groups(by)
            )
        overall, classes = map(pa.concat_tables, zip(*map(self._score, range(len(self.runs))), strict=True))
        left_out = counts.get("unlabelled", 0), counts.get("fit", 0), unknown
        return Evaluation(overall, classes, *left_out, self._levels(), self._groups(by) if by else None)

    def _levels(self) -> pa.Table | None:
        return None

    def _groups(self, by: str) -> pa.Table:
        last = len(self.runs) - 1
        column = quoted(name) if (name := self.runs[last].column(by)) in self.runs[last].columns else "NULL"
        return by_group(self.db, f"(SELECT uri, {column} AS value FROM written{last})", self.outcomes.format(n=last))

    def _add_given(self, match: Callable[[pa.Table], pa.Array]) -> None:
        """The table `given`: uri, and what `match` says of the first run's images."""
        parts = self.runs[0].scan([name for name in self.runs[0].columns if name in ("uri", "path", "uris", "paths")])
        found = (pa.table({"uri": rows["uri"], "given": matched_per_group(rows, match)}) for rows in parts)
        self.db.add_rows("given", (table.drop_null() for table in found))

    def _note(self, text: str) -> None:
        log.warning("%s", text)
        self.notes.append(text)

    def _note_left_out(self, counts: Mapping[str, int], fix: str = "", **reasons: str) -> None:
        reasons = {
            "unlabelled": "have no label (--truth gives them one)",
            "fit": "were used to fit the index",
        } | reasons
        found = [f"{counts[status]:,} {reason}" for status, reason in reasons.items() if status in counts]
        if len(self.runs) > 1:
            everything = " UNION ".join(f"SELECT uri FROM run{n}" for n in range(len(self.runs)))
            if apart := self.db.value(f"SELECT count(*) FROM ({everything})") - sum(counts.values()):
                found.append(f"{apart:,} are not in every file")
        if "scored" not in counts:
            raise NothingToScore(f"No image can be scored: {'; '.join(found)}. {fix}".strip())
        if found:
            self._note(f"Images left out: {'; '.join(found)}.")

    def _by_class(self, n: int, columns: str = "", join: str = "") -> pa.Table:
        classes = self.runs[n].all_names
        self.db.add_texts("names", label=list(classes), name=list(classes.values()))
        query = (
            f"SELECT ? AS run, label, name, by_class.* EXCLUDE (label) {columns} FROM by_class JOIN names USING (label)"
        )
        self.db.query("CREATE OR REPLACE TABLE by_class AS FROM class_accuracy")
        return self.db.query(f"{query} {join} ORDER BY label", [self.names[n]])


def _short_names(files: Sequence[str]) -> list[str]:
    """As much of each path as tells it from the others."""
    paths = [file.removesuffix(".parquet").split("/") for file in files]
    depth = next((n for n in range(1, 99) if len({tuple(path[-n:]) for path in paths}) == len(set(files))), 99)
    names = ["/".join(path[-depth:]) for path in paths]
    return [f"{name} ({n + 1})" if names.count(name) > 1 else name for n, name in enumerate(names)]
