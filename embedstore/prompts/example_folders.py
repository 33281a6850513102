"""Finds the example images in the folders of --examples, and gives each to its class."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from embedstore.errors import EmbedstoreError, a_few
from embedstore.formats.matching import ClassMatcher
from embedstore.formats.store.labels import NONE_OF_THESE
from embedstore.prompts.classes import Class
from embedstore.sources.items import Failure
from embedstore.sources.labels import folder_of
from embedstore.sources.source import Source
from embedstore.storage.locations import Location, absolute, storage_for
from embedstore.tables.reading import nfc

log = logging.getLogger(__name__)


def with_examples(classes: Sequence[Class], folders: Sequence[Location]) -> list[Class]:
    """Returns the classes with their examples, followed by a new class for each folder that names none of them."""
    class_of = ClassMatcher({class_.id: "|".join(class_.names) for class_ in classes})
    uris_by_id = defaultdict(list)
    for folder in folders:
        for label, uri in _list_examples(folder):
            uris_by_id[class_of(label) or label].append(uri)
    if NONE_OF_THESE in uris_by_id:
        raise EmbedstoreError(f"{NONE_OF_THESE} is no class. Use --allow-none, and give `refine` labels of it.")

    new_ids = sorted(uris_by_id.keys() - class_of.classes.keys())
    all_classes = [*classes, *(Class(class_id, (class_id,)) for class_id in new_ids)]
    return [replace(class_, examples=tuple(sorted(uris_by_id.get(class_.id, ())))) for class_ in all_classes]


def _list_examples(folder: Location) -> list[tuple[str, str]]:
    """Returns the label and the uri of each image. The label is its subfolder, or else the name of `folder` itself."""
    root = absolute(folder)
    if not storage_for(root).is_folder(root):
        raise EmbedstoreError(f"{os.fspath(folder)} is not a folder. --examples takes a folder of images.")
    own_name = nfc(root.rstrip("/").rpartition("/")[2])
    examples = []
    skipped = []
    for entry in Source(root, "folder").list():
        if isinstance(entry, Failure):
            skipped.append(entry.path)
        else:
            examples.append((folder_of(entry.path) or own_name, entry.uri))
    if not examples:
        raise EmbedstoreError(f"There is no image in {os.fspath(folder)}, which is a folder of --examples.")
    if skipped:
        log.warning("%d entries of %s are no images, and are skipped: %s.", len(skipped), folder, a_few(skipped))
    return examples
