"""encode-images: bring a store up to date with some sources."""

import logging
from collections.abc import Sequence

from embedstore.encoding.coordinator import Progress
from embedstore.encoding.messages import Settings
from embedstore.encoding.run import EncodeSummary, Run
from embedstore.errors import check_choice
from embedstore.formats.footer import Space
from embedstore.formats.store.reader import Store
from embedstore.models import PRECISIONS
from embedstore.models.checkpoint import DEFAULT_MODEL, checkpoint_for, open_checkpoint
from embedstore.sources.columns import ColumnNames
from embedstore.sources.labels import FileLabels, open_labels
from embedstore.sources.source import Source, find_sources, no_image_error
from embedstore.storage.locations import Location, absolute, listed, scheme_of, storage_for

log = logging.getLogger(__name__)

METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "labels.csv")


def encode_images(
    sources: Sequence[Location] | Location,
    *,
    out: Location,
    model: Location | None = None,
    labels: Location | None = None,
    device: str = "auto",
    precision: str = "auto",
    fast: bool = False,
    regions: bool = False,
    compile: bool | None = None,
    ray: str | None = None,
    prune: bool = False,
    strict: bool = False,
    path_column: str | None = None,
    label_column: str | None = None,
    image_column: str | None = None,
    exclude: Sequence[str] = (),
    progress: Progress | None = None,
) -> EncodeSummary:
    """Encode whatever is new or changed in `sources` into the store `out`, creating it if need be.

    `labels` is "folders" or a table. `exclude` are patterns as in a .gitignore. `progress(done, total)` is called from
    another thread, with a total of None until the listing is over.
    With `regions`, a few regions of each image get vectors too, from which `tag` and `search` find small things.
    After an error or an interrupt, what was encoded is kept, and the same call resumes.
    """
    check_choice("precision", precision, PRECISIONS)
    columns = ColumnNames(path_column, label_column, image_column)
    # The path and label columns are those of the label file if there is one, and else those of the sources.
    is_file, root = labels not in (None, "folders"), absolute(out)
    found = find_sources(listed(sources), ColumnNames(image=image_column) if is_file else columns, listed(exclude))
    folders = [each.root if each.kind == "folder" else each.root.rpartition("/")[0] for each in found[:8]]
    given = FileLabels(str(labels), columns, folders) if is_file else open_labels(labels)
    settings = Settings(
        _space_for(root, None if model is None else str(model), found), precision, fast, compile, regions
    )
    summary = Run(found, root, settings, device, ray, given, prune, strict)(progress)
    if summary.encoded and not given:
        _hint_at_labels(found)
    return summary


def _space_for(root: str, model: str | None, sources: Sequence[Source]) -> Space:
    """Looks at the model only if it may be another than the store's, so that an idle rerun hashes no weights."""
    if not (store := Store.find(root)):
        if not any(source.has_files() for source in sources):  # before a download, and before leaving a store behind
            raise no_image_error(sources)
        return open_checkpoint(model or DEFAULT_MODEL).space
    if model is None or store.space.model in (model, absolute(model)):
        return store.space
    return checkpoint_for(store.space, model, holder=root).space


def _hint_at_labels(sources: Sequence[Source]) -> None:
    roots = [source.root for source in sources if source.kind == "folder" and scheme_of(source.root) in ("", "hf")]
    files = (f"{root}/{split}{name}" for root in roots[:3] for split in ("", "train/") for name in METADATA_FILES)
    if file := next((file for file in files if storage_for(file).exists(file)), None):
        log.warning("%s may hold labels, and was not read. To use it, add --labels %s", file, file)
