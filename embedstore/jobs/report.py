"""report: one self-contained HTML page about one or more runs."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from embedstore.analysis.database import connect
from embedstore.analysis.findings import Findings, Record
from embedstore.analysis.pages import MOST_THUMBNAILS, check_page_name, write_page
from embedstore.analysis.runs import NothingToScore, Runs
from embedstore.analysis.tags import TagComparison
from embedstore.errors import EmbedstoreError
from embedstore.files.locations import Location
from embedstore.jobs.evaluate import compare

STRIPS = ("surest", "least_sure", "wrong", "missed")


def report(predictions: Location | Sequence[Location], *, out: Location, labels: Location | None = None) -> None:
    """Write the page `out`. Labels are optional; with several files, the pictures are those of the last."""
    check_page_name(out)
    runs, overall, scores = Runs(predictions), [], defaultdict(list)
    run = runs[-1]
    with connect(memory_limit="1GB") as db:
        comparison = compare(db, runs, labels)
        if not (images := db.query("SELECT count(*) FROM images")[0][0].as_py()):
            raise EmbedstoreError("The prediction files have no image in common.")
        with suppress(NothingToScore):  # there is still what each class was given, and how surely
            evaluation = comparison.evaluate()
            overall = evaluation.overall.to_pylist()
            for row in evaluation.classes.to_pylist():
                scores[row["label"]].append(row)
        if isinstance(comparison, TagComparison):
            untagged = db.query(f"SELECT count(*) FROM run{len(runs) - 1} WHERE len(tags) = 0")[0][0].as_py()
            galleries, more = comparison.galleries(), {"untagged": untagged}
        else:
            findings = Findings(db, len(runs))
            galleries = findings.galleries(len(run.classes))
            more = {
                "confusion": findings.confusion(list(run.classes)) if overall else None,
                "suspects": findings.suspects(),
                "not_accepted": findings.not_accepted(),
            }

    classes = [
        row | {"name": run.classes[row["id"]], "scores": scores[row["id"]]}
        for row in galleries
        if row["id"] in run.classes
    ]
    others = [] if run.is_tags else more["suspects"] + (more["not_accepted"]["images"] or [])
    uris = _fit_in(classes) | {image["uri"] for image in others}
    measure = "f1" if run.is_tags else "accuracy"
    contents = {
        "runs": runs.names,
        "model": run.space.model,
        "images": images,
        "names": run.classes,
        "left_out": " ".join(comparison.left_out),
        "overall": overall,
        "classes": sorted(classes, key=lambda row: row["scores"][-1][measure] if row["scores"] else 2),
        "unused": len(run.classes) - len(classes),
    }
    write_page(out, "tags.html" if run.is_tags else "classes.html", contents | more, uris)


def _fit_in(classes: Sequence[Record]) -> set[str]:
    """Empties the strips that the page has no room for, and gives the uris of the rest."""
    uris: set[str] = set()
    for row in classes:
        row |= {kind: (row.get(kind) or []) if len(uris) < MOST_THUMBNAILS else [] for kind in STRIPS}
        row["least_sure"] = [image for image in row["least_sure"] if image not in row["surest"]]
        uris |= {image["uri"] for kind in STRIPS for image in row[kind]}
    return uris
