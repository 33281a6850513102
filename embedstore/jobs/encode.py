"""encode-images: brings a store up to date with some sources."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from embedstore.encoding.coordinator import Progress
from embedstore.encoding.cuts import cut_options
from embedstore.encoding.messages import Settings
from embedstore.encoding.run import EncodeSummary, Run
from embedstore.errors import EmbedstoreError, check_choice
from embedstore.formats.footer import Space
from embedstore.formats.store.extras import LAYERS, REGIONS
from embedstore.formats.store.reader import Snapshot
from embedstore.models import PRECISIONS
from embedstore.models.checkpoint import DEFAULT_MODEL, checkpoint_for, open_checkpoint
from embedstore.sources.boxes import BoxFile
from embedstore.sources.columns import ColumnNames
from embedstore.sources.labels import FileLabels, Labels, open_labels
from embedstore.sources.source import Source, find_sources, no_image_error
from embedstore.storage.locations import Location, absolute, listed, scheme_of, storage_for
from embedstore.tables.in_memory import TableInput, as_file

log = logging.getLogger(__name__)

METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "labels.csv")  # these may hold labels
MAX_HINTED_FOLDERS = 3  # the sources that are searched for those files
MAX_LABEL_FOLDERS = 8  # the sources whose folders are given to a label file, to resolve its paths


def encode_images(
    sources: Sequence[Location] | Location,
    *,
    out: Location,
    model: Location | None = None,
    labels: TableInput | None = None,
    device: str = "auto",
    precision: str = "auto",
    fast: bool = False,
    regions: bool = False,
    layers: bool | None = None,
    video: bool | None = None,
    fps: float | None = None,
    pages: bool | None = None,
    boxes: TableInput | None = None,
    min_confidence: float | None = None,
    compile: bool | None = None,
    ray: str | None = None,
    prune: bool = False,
    strict: bool = False,
    refresh: bool = False,
    path_column: str | None = None,
    label_column: str | None = None,
    image_column: str | None = None,
    exclude: Sequence[str] = (),
    progress: Progress | None = None,
) -> EncodeSummary:
    """Encodes whatever is new or changed in `sources` into the store `out`, creating it if need be.

    `labels` is "folders" or a table. `exclude` are patterns as in a .gitignore. `progress(done, total)` is called from
    another thread, with a total of None until the listing is over.
    With `regions`, a few regions of each image get vectors too, from which `tag` and `search` find small things.
    A new store also keeps a vector from the middle of the network, from which `refine` learns with fewer labels.
    `layers=True` encodes again the stored images that lack it, and `layers=False` makes none.
    With `video`, a video gets a row for each frame that differs, or for `fps` frames a second. With `pages`, a PDF or
    a TIFF gets a row for each page. The store remembers these three. With `boxes`, a detector's or a labelling tool's
    file, an image gets a row for each box of at least `min_confidence`. `labels="boxes"` labels them by category.
    With `refresh`, every file and URL is read and hashed again, and only those that differ are encoded.
    After an error or an interrupt, what was encoded is kept, and the same call resumes.
    """
    labels = as_file(labels)
    boxes = as_file(boxes)
    if boxes is None and (labels == "boxes" or min_confidence is not None):
        raise EmbedstoreError("--labels boxes and --min-confidence are about the boxes of --boxes FILE. Add that.")
    labels_boxes = boxes is not None and labels in ("boxes", boxes)
    if labels_boxes:
        labels = None
    check_choice("precision", precision, PRECISIONS)
    columns = ColumnNames(path_column, label_column, image_column)
    root = absolute(out)
    # The path and label columns are those of the label file if there is one, and else those of the sources.
    has_label_file = labels not in (None, "folders")
    source_columns = ColumnNames(image=image_column) if has_label_file else columns
    image_sources = find_sources(listed(sources), source_columns, listed(exclude))
    cuts = cut_options(root, video, fps, pages)
    image_sources = [replace(source, kinds=cuts.kinds) for source in image_sources]
    folders = [_folder_of(source) for source in image_sources[:MAX_LABEL_FOLDERS]]
    box_file = None if boxes is None else BoxFile(boxes, folders, min_confidence, as_labels=labels_boxes)

    label_source: Labels | None
    if labels is not None and has_label_file:
        label_source = FileLabels(labels, columns, folders)
    else:
        label_source = open_labels(labels)

    model_name = None if model is None else str(model)
    space = _space_for(root, model_name, image_sources)
    extras = frozenset(extra for extra, is_asked in ((REGIONS, regions), (LAYERS, layers)) if is_asked)
    run = Run(
        image_sources,
        root,
        Settings(space, precision, fast, compile, extras, cuts),
        device,
        ray=ray,
        labels=label_source,
        boxes=box_file,
        prune=prune,
        strict=strict,
        refresh=refresh,
        only_required_extras=layers is False,
    )
    summary = run(progress)
    if summary.encoded and not label_source and not box_file:
        _hint_at_labels(image_sources)
    return summary


def _folder_of(source: Source) -> str:
    """Returns the source itself if it is a folder, and else the folder that it lies in."""
    if source.kind == "folder":
        return source.root
    return source.root.rpartition("/")[0]


def _space_for(root: str, model: str | None, sources: Sequence[Source]) -> Space:
    """Returns the vector space of the store, or of the model if there is no store yet.

    The model is opened only if it may be another than the store's, so that an idle rerun hashes no weights.
    """
    store = Snapshot.find(root)
    if not store:
        if not any(source.has_files() for source in sources):  # before a download, and before leaving a store behind
            raise no_image_error(sources)
        return open_checkpoint(model or DEFAULT_MODEL).space
    if model is None or store.space.model in (model, absolute(model)):
        return store.space
    return checkpoint_for(store.space, model, holder=root).space


def _hint_at_labels(sources: Sequence[Source]) -> None:
    """Warns of the first file in the source folders that is named like a table of labels."""
    roots = [source.root for source in sources if source.kind == "folder" and scheme_of(source.root) in ("", "hf")]
    for root, split, name in product(roots[:MAX_HINTED_FOLDERS], ("", "train/"), METADATA_FILES):
        file = f"{root}/{split}{name}"
        if storage_for(file).exists(file):
            log.warning("%s may hold labels, and was not read. To use it, add --labels %s", file, file)
            return
