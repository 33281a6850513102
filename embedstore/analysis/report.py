"""One self-contained HTML page about one or more runs."""

from collections import Counter, defaultdict
from contextlib import suppress

from embedstore.analysis.html_pages import MOST_THUMBNAILS, write_page
from embedstore.analysis.scoring import NothingToScore, Record, Scoring
from embedstore.errors import EmbedstoreError
from embedstore.formats.outputs import Output
from embedstore.sources.fetch import recall_credentials

COLOURS = ("#2563eb", "#f59e0b", "#10b981", "#ec4899", "#8b5cf6", "#06b6d4", "#84cc16", "#b45309")
STRIPS = ("surest", "least_sure", "wrong", "missed")


def write_report(scoring: Scoring, out: Output, by: str | None) -> None:
    run, overall, scores, groups = scoring.runs[-1], [], defaultdict(list), list[Record]()
    if not (images := scoring.db.value("SELECT count(*) FROM images")):
        raise EmbedstoreError("The prediction files have no image in common.")
    with suppress(NothingToScore):  # there is still what each class was given, and how surely
        overall = (evaluation := scoring.evaluate(by)).overall.to_pylist()
        groups = evaluation.groups.to_pylist() if evaluation.groups else []
        for row in evaluation.classes.to_pylist():
            scores[row["label"]].append(row)
    galleries, contents = scoring.findings(is_scored=bool(overall))
    classes, uris = [row for row in galleries if row["id"] in run.classes], set[str]()
    for row in classes:  # strips that the page has no room for stay empty
        row |= {kind: (row.get(kind) or []) if len(uris) < MOST_THUMBNAILS else [] for kind in STRIPS}
        row |= {"name": run.classes[row["id"]], "scores": scores[row["id"]]}
        row["least_sure"] = [image for image in row["least_sure"] if image not in row["surest"]]
        uris |= {image["uri"] for kind in STRIPS for image in row[kind]}
    classes.sort(key=lambda row: row["scores"][-1][scoring.measure] if row["scores"] else 2)
    contents |= {"runs": scoring.names, "model": run.space.model, "images": images, "names": run.all_names}
    contents |= {"left_out": " ".join(scoring.notes), "overall": overall, "classes": classes}
    # The chart has colours for the commonest answers only.
    common = Counter[str]()
    for group in groups:
        common.update({each["id"]: each["share"] * group["images"] for each in group["mix"]})
    contents |= {"by": by, "groups": groups, "colours": dict(zip(dict(common.most_common()), COLOURS, strict=False))}
    contents["unused"] = len(run.classes) - len(classes)
    recall_credentials(scoring.db.query("SELECT DISTINCT source FROM run0 WHERE uri LIKE 'http%'")[0].to_pylist())
    write_page(out, scoring.template, contents, uris | {image["uri"] for image in contents.get("also_shown", ())})
