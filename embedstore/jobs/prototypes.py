"""build-prototypes: turns class names and templates into an index."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from embedstore.errors import EmbedstoreError, a_few, check_choice
from embedstore.formats.index import write_index
from embedstore.formats.outputs import claim_index
from embedstore.formats.store.labels import LABEL
from embedstore.formats.store.metadata import question_name
from embedstore.formats.store.reader import Progress, Snapshot
from embedstore.models import PRECISIONS
from embedstore.models.checkpoint import choose_checkpoint
from embedstore.models.loaded import LoadedModel
from embedstore.prompts.ensemble import Ensemble
from embedstore.prompts.prototypes import Prompts
from embedstore.prompts.rebuild import index_named_as
from embedstore.prompts.vocabulary import with_vocabulary
from embedstore.storage.locations import Location, listed
from embedstore.tables.in_memory import TableInput, as_file

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PrototypeSummary:
    """What `build_prototypes` made an index from."""

    classes: int
    templates: int
    prompts: int
    encoded: int
    """The prompts that were not in the cache."""
    examples: int = 0
    """The distinct images that define classes."""


def build_prototypes(
    *,
    out: Location,
    classes: TableInput | Sequence[Location] | None = None,
    examples: Location | Sequence[Location] = (),
    store: Location | None = None,
    templates: Location | None = None,
    template: Sequence[str] = (),
    background: Sequence[str] = (),
    question: str = LABEL,
    model: Location | None = None,
    average: str = "unit",
    allow_none: bool = False,
    tree: bool = False,
    fast: bool = False,
    device: str = "auto",
    precision: str = "auto",
    overwrite: bool = False,
    progress: Progress | None = None,
) -> PrototypeSummary:
    """Write the index `out`, with a prototype for each class: the mean of its names in every template.

    The classes are those of `classes` (a file, or a list of names and `Path`s to files), or else the labels of
    `store`, which also decides the model. With `tree`, `men` is the parent of `men/shoes`. The labels for the index
    are those in the store's column `question`. `classes` may also be an index, of any model. Its question, templates,
    backgrounds and `allow_none` are then the defaults.

    `examples` are folders of images that define classes without any text. An image's class is its subfolder, or else
    the folder itself. They are contrasted with the images of `store`.

    `templates` is a set's name or a file, and `template` adds single ones. With `fast`, most classes are put into only
    a few templates, and the mean of all is estimated.

    An image that is nearer to a `background` than to every class is not `accepted`. With `allow_none`, an image that
    looks like none of the classes is not `accepted` either.
    """
    classes = as_file(classes)
    check_choice("average", average, ("unit", "raw"))
    check_choice("precision", precision, PRECISIONS)
    claim_index(out, overwrite)
    if earlier := index_named_as(classes):
        question = earlier.question if question == LABEL else question
    opened = Snapshot.open(store).asking(question) if store else None
    question = opened.question if opened else question_name(question)
    folders = listed(examples)
    prompts = Prompts.gather(
        classes, templates, template, background, store=opened, examples=folders, tree=tree, allow_none=allow_none
    )
    example_count = sum(len(class_.examples) for class_ in prompts.classes)
    contrast_each_other = len(prompts.classes) > 1 and not prompts.text_rows and not prompts.allow_none
    if example_count and not opened and not contrast_each_other:
        raise EmbedstoreError("The examples must be contrasted with other images. Name a store of them with --store.")

    checkpoint = choose_checkpoint(model, opened)
    loaded = LoadedModel(checkpoint, device=device, precision=precision, expected_images=example_count)
    encoder = loaded.prompts
    if first_prompts := prompts.first_prompts():
        log.info("Prompts such as %s", a_few(first_prompts))
    ensemble = Ensemble(encoder, average == "raw", progress)
    index = prompts.text_index(checkpoint.space, ensemble, fast=fast)
    index = replace(index, question=question)
    if example_count:
        from embedstore.prompts.example_prototypes import with_example_classes  # SciPy takes half a second to import

        index = with_example_classes(index, prompts.classes, loaded, opened)
    # The summary comes first, so that it does not count the vocabulary's prompts.
    summary = PrototypeSummary(
        len(prompts.classes), len(prompts.templates), ensemble.used, encoder.encoded, examples=len(index.refined_on)
    )
    write_index(with_vocabulary(index, encoder, allow_none=prompts.allow_none), out)
    return summary
