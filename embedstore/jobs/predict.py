"""predict: from images to answers in one call. It is encode-images, build-prototypes and classify in turn."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import count

import pyarrow as pa

from embedstore.delivery.rows import delivered
from embedstore.encoding.coordinator import Progress
from embedstore.errors import EmbedstoreError, Locked
from embedstore.files.cache import cache_path
from embedstore.files.locations import Location, absolute, listed
from embedstore.files.records import write_records
from embedstore.formats.footer import Space
from embedstore.formats.index import read_index
from embedstore.formats.store.corrections import Inbox
from embedstore.formats.store.reader import Store
from embedstore.formats.store.writer import Writer, lock_store
from embedstore.jobs.answers import COLUMNS, check_records_out, classified
from embedstore.jobs.encode import encode_images
from embedstore.methods.nearest import Ranker
from embedstore.models.checkpoint import choose_checkpoint
from embedstore.models.text_encoder import PromptEncoder
from embedstore.prompts.ensemble import Ensemble
from embedstore.prompts.prototypes import Prompts
from embedstore.sources.containers import stamp_of
from embedstore.sources.items import Item
from embedstore.sources.source import Source, find_sources, no_image_error

log = logging.getLogger(__name__)


def predict(
    sources: Sequence[Location] | Location,
    *,
    index: Location | None = None,
    classes: Location | None = None,
    class_names: Sequence[str] = (),
    templates: Location | None = None,
    template: Sequence[str] = (),
    background: Sequence[str] = (),
    store: Location | None = None,
    out: Location | None = None,
    min_probability: float | None = None,
    user_labels: bool = True,
    model: Location | None = None,
    fast: bool = False,
    device: str = "auto",
    progress: Progress | None = None,
) -> pa.Table:
    """A row for each image of `sources`, by path: path, prediction, name, probability, answered_by, uri.

    The classes are those of `index`, or are named as for `build_prototypes`. The vectors are kept in `store`, by
    default one in the cache, so no image is encoded twice. `out` is a .csv or .jsonl file to save the rows in.
    `fast` is that of both `build_prototypes` and `encode_images`.
    """
    prompts = Prompts.unless(index, classes, class_names, templates, template, background)
    file, found = check_records_out(out) if out else None, find_sources(listed(sources))
    if not any(source.has_files() for source in found):
        raise no_image_error(found)
    existing = Store.find(store) if store else None
    if prompts:
        checkpoint = choose_checkpoint(model, existing)
        prototypes = prompts.index(checkpoint.space, Ensemble(PromptEncoder(checkpoint, device=device)), fast=fast)
    else:
        prototypes = read_index(str(index), existing)
    rank = Ranker(prototypes, 1, min_probability)
    if len(prototypes.ids) == 1:
        log.warning("There is only one class, so it is every image's answer. Repeat --class, or add --background.")

    root = absolute(store or cache_path("stores", prototypes.space.id))
    _in_turn(lambda: _create(root, prototypes.space))
    model = model or (existing or prototypes).space.model
    _in_turn(lambda: encode_images(sources, out=root, model=model, device=device, fast=fast, progress=progress))
    answers = classified(_rows_of(found, Store.open(root)), prototypes, rank)
    tables = [delivered(each, prototypes.class_names, user_labels=user_labels) for each in answers]
    if not tables:
        raise EmbedstoreError("The images changed while they were being encoded. Run the same command again.")
    table = pa.concat_tables(tables).sort_by([("path", "ascending"), ("uri", "ascending")])
    if file:
        write_records(file, [table])
    return table


def _create(root: str, space: Space) -> None:
    """In the index's own space, whatever revision of its model is the latest by now."""
    if not Store.find(root):
        with lock_store(root) as lock, Writer(root, space, lock):
            pass


def _in_turn(write: Callable[[], object]) -> None:
    """Every call with one model shares the store in the cache."""
    for attempt in count():
        try:
            write()
            return
        except Locked:
            if not attempt:
                log.info("Waiting for another run that is writing to the store.")
            time.sleep(0.5)


def _rows_of(sources: Sequence[Source], store: Store) -> Iterator[pa.Table]:
    """The rows of the images that these sources hold now, under the paths that these sources give them."""
    items = (item for each in sources if not each.is_container for item in each.list() if isinstance(item, Item))
    files = {item.uri: (item.version, item.path) for item in items}
    stamps = {each.root: stamp_of(each.root) for each in sources if each.is_container}
    inbox = Inbox(store.root)

    def current_path(uri: str, source: str, path: str, version: str) -> str | None:
        if uri in files:
            return files[uri][1] if files[uri][0] == version else None
        return path if stamps.get(source) == version.partition("/")[0] else None

    def paths_in(part: pa.Table) -> pa.Array:
        columns = part.select(["uri", "source", "path", "version"]).to_pydict().values()
        return pa.array(map(current_path, *columns), pa.string())

    for file in store.parts:
        if paths_in(store.read(file, ["uri", "source", "path", "version"])).drop_null():
            part = inbox.applied_to(store.read(file, [*COLUMNS, "version"]))
            paths = paths_in(part)
            yield part.set_column(part.column_names.index("path"), "path", paths).filter(paths.is_valid())
