"""compare-templates: which prompts suit this collection, judged on its labelled rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from embedstore.analysis.classes import mcnemar
from embedstore.classification.sampling import OTHER, classes_of, sample_labelled
from embedstore.errors import EmbedstoreError
from embedstore.formats.store.reader import Progress, Store
from embedstore.models.checkpoint import checkpoint_for
from embedstore.models.text_encoder import PromptEncoder
from embedstore.prompts.classes import gather_classes
from embedstore.prompts.ensemble import Ensemble, count_prompts
from embedstore.prompts.templates import SETS, gather_templates
from embedstore.prompts.trees import arrange
from embedstore.sources.columns import ColumnNames
from embedstore.sources.labels import open_labels
from embedstore.storage.locations import Location, listed
from embedstore.tables.database import Database
from embedstore.vectors import Vectors, from_column, unit

MOST_ROWS = 20_000

RANKED = """
SELECT name, templates, right_ / $1 AS accuracy,
       wilson(right_, $1, -1.959964) AS low, wilson(right_, $1, 1.959964) AS high, p_value
FROM sets ORDER BY accuracy DESC, templates, name
"""


@dataclass(frozen=True)
class TemplateComparison:
    rows: int
    sets: pa.Table
    """Best first: name, templates, accuracy, low, high, and the p_value of a paired test against the best."""
    templates: pa.Table
    """Most helpful first: template, its accuracy alone, and its effect, which is the accuracy gained by giving it
    half the weight in the mean of all the templates."""


def compare_templates(
    store: Location,
    *,
    classes: Location | Sequence[str] | None = None,
    templates: Sequence[Location] = (),
    template: Sequence[str] = (),
    labels: Location | None = None,
    model: Location | None = None,
    device: str = "auto",
    path_column: str | None = None,
    label_column: str | None = None,
    progress: Progress | None = None,
) -> TemplateComparison:
    """Rank the built-in template sets, each file of `templates`, and those of `template` as one more set."""
    opened, columns = Store.open(store), ColumnNames(path_column, label_column)
    chosen = arrange(gather_classes(classes, opened, open_labels(labels, columns)), listed(template))[0]
    if len(chosen) < 2:
        raise EmbedstoreError("With one class every template is always right. Give two or more.")
    sets = {name: gather_templates(name) for name in [*SETS, *listed(templates)]}
    if template:
        sets["--template"] = gather_templates(None, listed(template))
    names = {each.id: "|".join(each.names) for each in chosen}
    rows = sample_labelled(opened, open_labels(labels, columns), MOST_ROWS, names)
    truth = classes_of(rows, names, "are left out")
    images, truth = from_column(rows["embedding"])[truth != OTHER], truth[truth != OTHER]

    every = list(dict.fromkeys(text for texts in sets.values() for text in texts))
    count_prompts(chosen, every)
    encoder = PromptEncoder(checkpoint_for(opened.space, model, holder=opened.root), device=device)
    by_template = Ensemble(encoder, progress=progress).by_template(chosen, every).swapaxes(0, 1)

    def is_right(sums: Vectors) -> NDArray[np.bool_]:
        """sums [classes, dim] -> [rows]"""
        return np.asarray((images @ unit(sums).T).argmax(1) == truth)

    hits = {name: is_right(by_template[[every.index(text) for text in texts]].sum(0)) for name, texts in sets.items()}
    mean = by_template.mean(0)
    effects = {
        "template": every,
        "accuracy": [is_right(own).mean() for own in by_template],
        "effect": np.array([is_right(mean + own).mean() for own in by_template]) - is_right(mean).mean(),
    }
    ranked = pa.table(effects).sort_by([("effect", "descending"), ("accuracy", "descending")])
    return TemplateComparison(len(truth), _rank(hits, sets), ranked)


def _rank(hits: dict[str, NDArray[np.bool_]], sets: dict[str, list[str]]) -> pa.Table:
    best = hits[min(hits, key=lambda name: (-hits[name].sum(), len(sets[name]), name))]
    columns = {
        "name": list(sets),
        "templates": [len(texts) for texts in sets.values()],
        "right_": [int(each.sum()) for each in hits.values()],
        "p_value": [mcnemar(int((each & ~best).sum()), int((best & ~each).sum())) for each in hits.values()],
    }
    with Database() as db:
        db.connection.register("sets", pa.table(columns))
        return db.query(RANKED, [len(best)])
