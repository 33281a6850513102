"""report: one self-contained HTML page about one or more runs."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from embedstore.analysis.comparison import Comparison, NothingToScore
from embedstore.analysis.database import Database, connect
from embedstore.analysis.findings import Findings
from embedstore.analysis.pages import check_page_name, write_page
from embedstore.errors import EmbedstoreError
from embedstore.files.locations import Location
from embedstore.sources.labels import open_labels


def report(predictions: Location | Sequence[Location], *, out: Location, labels: Location | None = None) -> None:
    """Write the page `out`. Labels are optional; with several files, the pictures are those of the last."""
    check_page_name(out)
    with connect(memory_limit="1GB") as db:
        contents = _contents(db, Comparison(db, predictions, open_labels(labels)))

    strips = [
        contents["suspects"],
        *(row[kind] for row in contents["classes"] for kind in ("surest", "least_sure", "missed")),
    ]
    write_page(out, "report.html", contents, {image["uri"] for strip in strips for image in strip})


def _contents(db: Database, comparison: Comparison) -> dict[str, Any]:
    run, findings, overall, scores = comparison.runs[-1], Findings(db, len(comparison.runs)), [], defaultdict(list)
    try:
        evaluation = comparison.evaluate()
        overall = evaluation.overall.to_pylist()
        for row in evaluation.classes.to_pylist():
            scores[row["label"]].append(row)
    except NothingToScore:
        pass  # there is still what each class was given, and how surely
    if not (images := db.query("SELECT count(*) FROM images")[0][0].as_py()):
        raise EmbedstoreError("The prediction files have no image in common.")

    galleries = findings.galleries(len(run.classes))
    names = run.classes
    classes = [galleries[key] | {"name": names[key], "scores": scores[key]} for key in run.classes if key in galleries]
    return {
        "runs": comparison.names,
        "model": run.space.model,
        "images": images,
        "names": names,
        "left_out": f"Not scored: {'; '.join(comparison.left_out)}." if comparison.left_out else "",
        "overall": overall,
        "classes": sorted(classes, key=lambda row: row["scores"][-1]["accuracy"] if row["scores"] else 2),
        "unused": len(run.classes) - len(classes),
        "confusion": findings.confusion(list(run.classes)) if overall else None,
        "suspects": findings.suspects(),
    }
