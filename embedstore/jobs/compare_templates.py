"""compare-templates: finds which prompts suit this collection, judged on its labelled rows."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import pyarrow as pa

from embedstore.analysis.classes import mcnemar
from embedstore.classification.sampling import OTHER, class_numbers, sample_labelled
from embedstore.errors import EmbedstoreError, a_few
from embedstore.formats.store.reader import Progress, Snapshot
from embedstore.models.checkpoint import checkpoint_for
from embedstore.models.text_encoder import PromptEncoder
from embedstore.prompts.classes import Class, described, gather_classes
from embedstore.prompts.comparison import TemplateScorer
from embedstore.prompts.complements import negation_of
from embedstore.prompts.ensemble import Ensemble, count_prompts
from embedstore.prompts.templates import SETS, gather_templates
from embedstore.prompts.trees import arrange
from embedstore.sources.columns import ColumnNames
from embedstore.sources.labels import open_labels
from embedstore.storage.locations import Location, listed
from embedstore.tables.in_memory import TableInput, as_file
from embedstore.vectors import from_column

log = logging.getLogger(__name__)

MAX_ROWS = 20_000  # labelled images that are sampled


@dataclass(frozen=True)
class TemplateComparison:
    """How the sets of templates and the single templates did on so many labelled `rows`."""

    rows: int
    sets: pa.Table
    """Best first: name, templates, accuracy, low, high, and the p_value of a paired test against the best."""
    templates: pa.Table
    """Most helpful first: template, its accuracy alone, and its effect, which is the accuracy gained by giving it
    half the weight in the mean of all the templates."""


def compare_templates(
    store: Location,
    *,
    classes: TableInput | Sequence[str] | None = None,
    templates: Sequence[Location] = (),
    template: Sequence[str] = (),
    labels: TableInput | None = None,
    model: Location | None = None,
    device: str = "auto",
    path_column: str | None = None,
    label_column: str | None = None,
    progress: Progress | None = None,
) -> TemplateComparison:
    """Rank the built-in template sets, each file of `templates`, and those of `template` as one more set."""
    classes = as_file(classes)
    labels = as_file(labels)
    opened = Snapshot.open(store)
    columns = ColumnNames(path_column, label_column)
    all_classes = gather_classes(classes, opened, open_labels(labels, columns))
    leaves = _without_negations(arrange(all_classes, listed(template))[0])
    if len(leaves) < 2:
        raise EmbedstoreError("With one class every template is always right. Give two or more.")
    sets = {name: gather_templates(name) for name in [*SETS, *listed(templates)]}
    if template:
        sets["--template"] = gather_templates(None, listed(template))

    class_names = {leaf.id: "|".join(leaf.names) for leaf in leaves}
    rows = sample_labelled(opened, open_labels(labels, columns), MAX_ROWS, class_names)
    true_classes = class_numbers(rows, class_names, "are left out")
    has_class = true_classes != OTHER
    images = from_column(rows["embedding"])[has_class]

    all_templates = list(dict.fromkeys(chain(*sets.values())))
    shown = [described(leaf) for leaf in leaves]
    count_prompts(shown, all_templates)
    encoder = PromptEncoder(checkpoint_for(opened.space, model, holder=opened.root), device=device)
    prompt_vectors = Ensemble(encoder, progress=progress).by_template(shown, all_templates)

    scorer = TemplateScorer(images, true_classes[has_class], all_templates, prompt_vectors)
    return TemplateComparison(len(images), scorer.rank_sets(sets, mcnemar), scorer.rank_templates())


def _without_negations(classes: Sequence[Class]) -> list[Class]:
    """Leaves out classes such as "not a dog", which are never put into a template."""
    negated_ids = [class_.id for class_ in classes if negation_of(class_)]
    if negated_ids:
        log.warning("Negated classes have no prompts of their own, and are left out: %s.", a_few(negated_ids))
    return [class_ for class_ in classes if class_.id not in negated_ids]
