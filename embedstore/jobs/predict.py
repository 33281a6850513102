"""predict: from images to answers in one call. It is encode-images, build-prototypes and classify in turn."""

import logging
import time
from collections.abc import Sequence
from itertools import count

import pyarrow as pa

from embedstore.classification.batch import answered, columns_for, named_rows
from embedstore.classification.questions import Questions
from embedstore.classification.ranker import Ranker
from embedstore.encoding.coordinator import Progress
from embedstore.encoding.messages import Settings
from embedstore.encoding.run import Run
from embedstore.errors import Locked, check_share
from embedstore.formats import questions
from embedstore.formats.index import Index, read_indexes
from embedstore.formats.matching import ClassMatcher
from embedstore.formats.outputs import RECORDS, Output
from embedstore.formats.store.reader import Store
from embedstore.models.checkpoint import checkpoint_for, choose_checkpoint
from embedstore.models.text_encoder import PromptEncoder
from embedstore.prompts.ensemble import Ensemble
from embedstore.prompts.prototypes import Prompts
from embedstore.sources.source import find_sources, no_image_error
from embedstore.storage.cache import cache_path
from embedstore.storage.locations import Location, absolute, listed

log = logging.getLogger(__name__)


def predict(
    sources: Sequence[Location] | Location,
    *,
    index: Location | Sequence[Location] | None = None,
    classes: Location | Sequence[Location] | None = None,
    templates: Location | None = None,
    template: Sequence[str] = (),
    background: Sequence[str] = (),
    allow_none: bool = False,
    store: Location | None = None,
    out: Location | None = None,
    min_probability: float | None = None,
    user_labels: bool = True,
    model: Location | None = None,
    fast: bool = False,
    device: str = "auto",
    group_by: str | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> pa.Table:
    """A row for each image of `sources`, by path: path, prediction, name, probability, answered_by, uri.

    The classes are those of `index`, or are named as for `build_prototypes`. The vectors are kept in `store`, by
    default one in the cache, so no image is encoded twice. `out` is a .csv or .jsonl file to save the rows in.
    `fast` is that of both `build_prototypes` and `encode_images`. With several indexes, there are the columns
    QUESTION and QUESTION_probability for each.
    """
    prompts = Prompts.unless(index, classes, templates, template, background, allow_none)
    output, found = Output.claim(out, overwrite, RECORDS) if out else None, find_sources(listed(sources))
    if not any(source.has_files() for source in found):
        raise no_image_error(found)
    existing = Store.find(store) if store else None
    if prompts:
        checkpoint = choose_checkpoint(model, existing)
        indexes = [prompts.index(checkpoint.space, Ensemble(PromptEncoder(checkpoint, device=device)), fast=fast)]
    else:
        indexes = read_indexes(index or (), existing)
    check_share("min-probability", min_probability)
    prototypes = indexes[0]
    if len(prototypes.ids) == 1 and not prototypes.allow_none:
        log.warning("There is only one class, so it is every image's answer. Repeat --class, or add --allow-none.")

    root, space = absolute(store or cache_path("stores", prototypes.space.id)), (existing or prototypes).space
    space = checkpoint_for(space, model, holder=root).space if model else space
    paths = _in_turn(Run(found, root, Settings(space, "auto", fast, None), device), progress)
    opened = Store.open(root)
    group_by = group_by and opened.column(group_by)
    table = _answers(opened, paths, indexes, min_probability, group_by, user_labels=user_labels)
    if not store:  # the cache's store also has the columns of other runs' sources
        kept = {group_by, *(each.question for each in indexes if len(indexes) > 1)}
        others = [name for name in opened.users_columns if name in table.column_names and name not in kept]
        table = table.drop_columns([name for name in others if table[name].null_count == len(table)])
    table = table.sort_by([("path", "ascending"), ("uri", "ascending")])
    if output:
        output.write([table])
    return table


def _answers(
    store: Store,
    paths: dict[str, str],
    indexes: list[Index],
    min_probability: float | None,
    group_by: str | None,
    *,
    user_labels: bool,
) -> pa.Table:
    if len(indexes) > 1:
        asked = Questions(store, indexes, min_probability, group_by)
        tables = asked.answered(named_rows(store, paths, asked.columns))
        return pa.concat_tables(questions.delivered(each, user_labels=user_labels) for each in tables)
    ranker = Ranker(indexes[0], 1, min_probability)
    store = store.asking(ranker.index.question)
    classes = ClassMatcher(ranker.index.all_names, store.labels)
    tables = answered(named_rows(store, paths, columns_for(store, group_by)), ranker, group_by)
    return pa.concat_tables(ranker.kind.delivered(each, classes, user_labels=user_labels) for each in tables)


def _in_turn(run: Run, progress: Progress | None) -> dict[str, str]:
    """Each image's path, by uri. Every call with one model shares the store in the cache, so it may have to wait."""
    paths: dict[str, str] = {}
    for attempt in count():
        try:
            run(progress, paths)
            break
        except Locked:
            if not attempt:
                log.info("Waiting for another run that is writing to the store.")
            time.sleep(0.5)
    return paths
