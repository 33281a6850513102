"""Writes the report: one self-contained HTML page about one or more runs."""

import math
from collections import Counter, defaultdict

import pyarrow.compute as pc

from embedstore.analysis.comparison import Comparison
from embedstore.analysis.html_pages import MAX_PER_STRIP, MAX_THUMBNAILS, write_page
from embedstore.analysis.scoring import NothingToScore, Record, Scoring
from embedstore.errors import EmbedstoreError
from embedstore.formats.outputs import Output
from embedstore.sources.fetch import recall_credentials

COLOURS = ("#2563eb", "#f59e0b", "#10b981", "#ec4899", "#8b5cf6", "#06b6d4", "#84cc16", "#b45309")
STRIPS = ("surest", "least_sure", "wrong", "missed")
MAX_TRANSITIONS = 24  # the kinds of change between two runs that are shown with pictures


def write_report(scoring: Scoring, out: Output, by: str | None) -> None:
    """Writes the page. It has the scores of every run, and the pictures of the last."""
    image_count = scoring.db.value("SELECT count(*) FROM images")
    if not (image_count or scoring.has_shared_rows() or scoring.has_empty_run()):
        raise EmbedstoreError("The prediction files have no image in common.")

    run = scoring.runs[-1]
    overall, class_scores, groups = _evaluate(scoring, by)
    galleries, findings = scoring.findings(is_scored=bool(overall))
    classes = [gallery for gallery in galleries if gallery["id"] in run.classes]
    uris = _fit_strips(classes)
    uris.update(image["uri"] for image in findings.get("also_shown", ()))
    changes = _changes(scoring.comparison, scoring.names[-1]) if scoring.comparison else None
    if changes:
        uris.update(image["uri"] for transition in changes["transitions"] for image in transition["images"])

    for row in classes:
        row["name"] = run.classes[row["id"]]
        row["scores"] = class_scores[row["id"]]
    # The worst classes come first, and those without a score last.
    classes.sort(key=lambda row: row["scores"][-1][scoring.measure] if row["scores"] else math.inf)

    contents = findings | {
        "runs": scoring.names,
        "model": run.space.model,
        "images": image_count,
        "names": run.all_names,
        "left_out": " ".join(scoring.notes),
        "overall": overall,
        "classes": classes,
        "unused": len(run.classes) - len(classes),
        "by": by,
        "groups": groups,
        "changes": changes,
        "all_names": {class_id: name for any_run in scoring.runs for class_id, name in any_run.all_names.items()},
        "colours": _answer_colours(groups),
    }
    web_sources = scoring.db.query("SELECT DISTINCT source FROM run0 WHERE uri LIKE 'http%'")[0].to_pylist()
    recall_credentials(web_sources)
    write_page(out, scoring.template, contents, uris)


def _evaluate(scoring: Scoring, by: str | None) -> tuple[list[Record], defaultdict[str, list[Record]], list[Record]]:
    """Returns the overall scores, each class's scores in every run, and the scores of the groups."""
    class_scores: defaultdict[str, list[Record]] = defaultdict(list)
    try:
        evaluation = scoring.evaluate(by)
    except NothingToScore:  # the report can still show which images each class got, and how surely
        return [], class_scores, []
    for row in evaluation.classes.to_pylist():
        class_scores[row["label"]].append(row)
    groups = evaluation.groups.to_pylist() if evaluation.groups else []
    return evaluation.overall.to_pylist(), class_scores, groups


def _changes(comparison: Comparison, last_run: str) -> Record:
    """Returns what comparison.html needs: every run's totals, and the last run's commonest changes with some images."""
    is_last_run = pc.field("run") == last_run
    images = comparison.images.filter(is_last_run)
    transitions = comparison.transitions.filter(is_last_run)[:MAX_TRANSITIONS].to_pylist()
    start = 0
    for transition in transitions:  # the images are in the order of their transitions
        transition["images"] = images.slice(start, min(transition["count"], MAX_PER_STRIP)).to_pylist()
        start += transition["count"]
    return {
        "runs": comparison.runs.to_pylist(),
        "are_tags": "lost" in images.column_names,
        "transitions": transitions,
        "not_shown": len(images) - sum(len(transition["images"]) for transition in transitions),
    }


def _fit_strips(galleries: list[Record]) -> set[str]:
    """Gives each gallery all its strips, which are empty once the page is full. Returns the uris of their images."""
    uris: set[str] = set()
    for gallery in galleries:
        is_full = len(uris) >= MAX_THUMBNAILS
        for strip in STRIPS:
            if is_full or not gallery.get(strip):
                gallery[strip] = []
        gallery["least_sure"] = [image for image in gallery["least_sure"] if image not in gallery["surest"]]
        for strip in STRIPS:
            uris.update(image["uri"] for image in gallery[strip])
    return uris


def _answer_colours(groups: list[Record]) -> dict[str, str]:
    """Returns a colour for each of the commonest answers, by class id. The chart of groups shows only these."""
    image_counts: Counter[str] = Counter()
    for group in groups:
        for answer in group["mix"]:
            image_counts[answer["id"]] += answer["share"] * group["images"]
    commonest = [class_id for class_id, _ in image_counts.most_common()]
    return dict(zip(commonest, COLOURS, strict=False))
