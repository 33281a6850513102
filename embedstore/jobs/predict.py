"""predict: goes from images to answers in one call. It is encode-images, build-prototypes and classify in turn."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from embedstore.classification.batch import answered, columns_for, rows_by_uri
from embedstore.classification.questions import Questions
from embedstore.classification.ranker import Ranker
from embedstore.encoding.coordinator import Progress
from embedstore.encoding.cuts import cut_options
from embedstore.encoding.messages import CutOptions, Settings
from embedstore.encoding.run import Run
from embedstore.errors import Locked, check_fraction
from embedstore.formats import questions
from embedstore.formats.index import Index, read_indexes
from embedstore.formats.matching import ClassMatcher
from embedstore.formats.outputs import RECORDS, Output
from embedstore.formats.store.extras import LAYERS
from embedstore.formats.store.fragments import FILE_URI
from embedstore.formats.store.reader import Snapshot
from embedstore.models.checkpoint import checkpoint_for, choose_checkpoint
from embedstore.models.text_encoder import PromptEncoder
from embedstore.prompts.ensemble import Ensemble
from embedstore.prompts.prototypes import Prompts
from embedstore.sources.source import find_sources, no_image_error
from embedstore.storage.cache import cache_path
from embedstore.storage.locations import Location, absolute, listed
from embedstore.tables.in_memory import TableInput, as_file

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.5  # between attempts to lock the store


def predict(
    sources: Sequence[Location] | Location,
    *,
    index: Location | Sequence[Location] | None = None,
    classes: TableInput | Sequence[Location] | None = None,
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
    video: bool | None = None,
    pages: bool | None = None,
    device: str = "auto",
    group_by: str | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> pa.Table:
    """Return a row for each image of `sources`, by path: path, prediction, name, probability, answered_by, uri.

    The classes are those of `index`, or are named as for `build_prototypes`. The vectors are kept in `store`, by
    default one in the cache, so no image is encoded twice. `out` is a .csv or .jsonl file to save the rows in.
    `fast` is that of both `build_prototypes` and `encode_images`. With several indexes, there are the columns
    QUESTION and QUESTION_probability for each.
    `video` and `pages` are as for `encode_images`. Videos are read by default, except into a `store` that has none.
    """
    classes = as_file(classes)
    prompts = Prompts.unless(index, classes, templates, template, background, allow_none)
    output = Output.claim(out, overwrite, RECORDS) if out else None
    existing = Snapshot.find(store) if store else None
    cuts = CutOptions(video is not False, None, bool(pages))
    if store and existing:
        cuts = cut_options(absolute(store), video, None, pages)
    image_sources = [replace(source, kinds=cuts.kinds) for source in find_sources(listed(sources))]
    if not any(source.has_files() for source in image_sources):
        raise no_image_error(image_sources)
    if prompts:
        checkpoint = choose_checkpoint(model, existing)
        indexes = [prompts.index(checkpoint.space, Ensemble(PromptEncoder(checkpoint, device=device)), fast=fast)]
    else:
        indexes = read_indexes(index or (), existing)
    check_fraction("min-probability", min_probability)
    first_index = indexes[0]
    if len(first_index.ids) == 1 and not first_index.allow_none:
        log.warning("There is only one class, so it is every image's answer. Repeat --class, or add --allow-none.")

    root = absolute(store or cache_path("stores", first_index.space.id))
    space = existing.space if existing else first_index.space
    if model:
        space = checkpoint_for(space, model, holder=root).space
    extras = frozenset(LAYERS for question_index in indexes if question_index.layered)
    settings = Settings(space, "auto", fast, None, extras, cuts)
    paths = _encode_when_unlocked(Run(image_sources, root, settings, device), progress)

    opened = Snapshot.open(root)
    group_column = opened.column(group_by) if group_by else None
    table = _answers(opened, paths, indexes, min_probability, group_column, user_labels=user_labels)
    if not store:
        table = _drop_other_runs_columns(table, opened, indexes, group_column)
    table = table.sort_by([("path", "ascending"), ("uri", "ascending")])
    if output:
        output.write([table])
    return table


def _encode_when_unlocked(run: Run, progress: Progress | None) -> dict[str, str]:
    """Encodes the images, and returns each one's path by its uri.

    Every call with one model shares the store in the cache, so it may have to wait for another.
    """
    paths: dict[str, str] = {}
    has_waited = False
    while True:
        try:
            run(progress, paths)
            return paths
        except Locked:
            if not has_waited:
                log.info("Waiting for another run that is writing to the store.")
            has_waited = True
            time.sleep(RETRY_SECONDS)


def _answers(
    store: Snapshot,
    paths: dict[str, str],
    indexes: list[Index],
    min_probability: float | None,
    group_by: str | None,
    *,
    user_labels: bool,
) -> pa.Table:
    """Classifies the stored images whose uris are the keys of `paths`."""
    if len(indexes) > 1:
        all_questions = Questions(store, indexes, min_probability, group_by)
        tables = all_questions.answered(rows_by_uri(store, paths, all_questions.columns))
        return pa.concat_tables(questions.delivered(table, user_labels=user_labels) for table in tables)

    ranker = Ranker(indexes[0], 1, min_probability)
    store = store.asking(ranker.index.question)
    matcher = ClassMatcher(ranker.index.all_names, store.labels)
    parts = rows_by_uri(store, paths, [*columns_for(store, group_by), *ranker.layer_columns])
    tables = answered(parts, ranker, group_by)
    return pa.concat_tables(ranker.kind.delivered(table, matcher, user_labels=user_labels) for table in tables)


def _drop_other_runs_columns(table: pa.Table, store: Snapshot, indexes: list[Index], group_by: str | None) -> pa.Table:
    """Drops the empty columns that the cache's store has from the sources of other runs."""
    needed = {group_by}
    if len(indexes) > 1:
        needed.update(index.question for index in indexes)
    if FILE_URI in table.column_names and FILE_URI not in needed and table[FILE_URI].equals(table["uri"]):
        table = table.drop_columns(FILE_URI)
    other_columns = [*store.fragment_columns, *store.user_columns]
    optional = [name for name in other_columns if name in table.column_names and name not in needed]
    return table.drop_columns([name for name in optional if table[name].null_count == len(table)])
