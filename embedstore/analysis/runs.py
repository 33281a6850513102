"""What the scoring of classes and of tags have in common."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from embedstore.analysis.database import Database
from embedstore.errors import EmbedstoreError
from embedstore.files.locations import Location, listed
from embedstore.formats.predictions import Predictions

log = logging.getLogger(__name__)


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


class NothingToScore(EmbedstoreError):
    pass


class Runs(list[Predictions]):
    """Files of one kind."""

    def __init__(self, files: Location | Sequence[Location]) -> None:
        super().__init__(map(Predictions.open, listed(files)))
        if not self:
            raise EmbedstoreError("No predictions are given.")
        if len({run.is_tags for run in self}) > 1:
            raise EmbedstoreError("Some of the files are from classify and some from tag. Give one kind at a time.")
        self.names = _short_names([run.file for run in self])
        self.common_classes = [key for key in self[0].classes if all(key in run.classes for run in self)]

    def left_out(self, db: Database, counts: Mapping[str, int], reasons: Mapping[str, str]) -> list[str]:
        """In words, from the number of images with each status. The views run0, run1... exist."""
        reasons = {
            "unlabelled": "have no label (--labels gives them one)",
            "fit": "were used to fit the index",
            **reasons,
        }
        found = [f"{counts[status]:,} {reason}" for status, reason in reasons.items() if status in counts]
        if len(self) > 1:
            everything = " UNION ".join(f"SELECT uri FROM run{n}" for n in range(len(self)))
            if apart := db.query(f"SELECT count(*) FROM ({everything})")[0][0].as_py() - sum(counts.values()):
                found.append(f"{apart:,} are not in every file")
        if "scored" not in counts:
            raise NothingToScore(f"No image can be scored: {'; '.join(found)}.")
        if found:
            log.warning("Images left out: %s.", "; ".join(found))
        return found


def pairs(table: pa.Table) -> dict[str, int]:
    return dict(zip(table[0].to_pylist(), table[1].to_pylist(), strict=True))


def _short_names(files: Sequence[str]) -> list[str]:
    """As much of each path as tells it from the others."""
    paths = [file.removesuffix(".parquet").split("/") for file in files]
    depth = next((n for n in range(1, 99) if len({tuple(path[-n:]) for path in paths}) == len(set(files))), 99)
    names = ["/".join(path[-depth:]) for path in paths]
    return [f"{name} ({n + 1})" if names.count(name) > 1 else name for n, name in enumerate(names)]
