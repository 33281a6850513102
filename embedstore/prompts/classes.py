"""The classes to choose among: an id, which labels are matched with, and the names that the model is shown."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from embedstore.classification.sampling import labels_in
from embedstore.errors import EmbedstoreError, a_few
from embedstore.formats.store.labels import NONE_OF_THESE
from embedstore.formats.store.reader import Store
from embedstore.prompts.imagenet import wordnet_names
from embedstore.sources.labels import Labels
from embedstore.storage.locations import Location, absolute
from embedstore.tables.reading import nfc, read_lines, read_rows

log = logging.getLogger(__name__)

MOST_CLASSES = 100_000

Classes = Location | Sequence[Location]  # a file, or a list in which each string is a name and each path is a file


@dataclass(frozen=True)
class Class:
    id: str
    names: tuple[str, ...]
    parent: str = ""  # its id as read, and its name once `arrange` has found it


def gather_classes(given: Classes | None, store: Store | None, labels: Labels | None = None) -> list[Class]:
    """Reads the classes of a file or a list. If there are none, the labels of the store's images become the classes."""
    if isinstance(given, str | os.PathLike):
        classes = _from_file(given) if given else []
    else:
        classes = []
        for item in given or ():
            classes += [_from_names(item)] if isinstance(item, str) else _from_file(item)
    if not classes and store:
        found = [label for label in labels_in(store, labels) if label != NONE_OF_THESE]
        classes = [Class(label, (folder_words(label),)) for label in found[: MOST_CLASSES + 1]]
    if len(classes) > MOST_CLASSES:
        raise EmbedstoreError(f"There are over {MOST_CLASSES:,} classes, which is the limit. Give a shorter list.")
    if not classes:
        reason = f"{store.root} has no labels to take classes from" if store else "No class is given"
        raise EmbedstoreError(f"{reason}. Name them with --class NAME or --classes FILE.")
    return classes


def _from_file(file: Location) -> list[Class]:
    classes = list(islice(_read(absolute(file)), MOST_CLASSES + 1))
    if not classes:
        raise EmbedstoreError(f"{os.fspath(file)} lists no class.")
    return classes


def backgrounds(given: Sequence[str], classes: Sequence[Class]) -> list[Class]:
    """Things that are none of the classes. They are named, and put into templates, just as classes are."""
    found = [_from_names(text) for text in dict.fromkeys(given)]
    if both := {each.id for each in found} & {each.id for each in classes}:
        raise EmbedstoreError(f"Both a class and a background: {a_few(sorted(both))}.")
    return found


def words(name: str) -> str:
    """`AnnualCrop`, `golf_ball`, `017.Cardinal` or `n01440764` as one would say it. Other names are left alone."""
    if re.fullmatch(r"n\d{8}", name):
        return wordnet_names().get(name, name)
    if " " in name:
        return name
    spoken = re.sub(r"^(n\d{8}[-_]|\d+\.)(?=[^\W\d])", "", name)
    spoken = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", spoken).replace("_", " ")
    return " ".join(spoken.lower().split()) if spoken != name and spoken.strip() else name


def folder_words(label: str) -> str:
    return " ".join(words(folder) for folder in label.split("/")).lower()


def _split(names: str) -> list[str]:
    return [name for name in map(str.strip, nfc(names).split("|")) if name]


def _from_names(text: str) -> Class:
    if not (names := _split(text)):
        raise EmbedstoreError(f"The class {text!r} has no name.")
    return Class(names[0], tuple(map(words, names)))


def _read(file: str) -> Iterator[Class]:
    if file.lower().endswith(".txt"):
        lines = list(islice(read_lines(file), MOST_CLASSES + 2))
        if not (
            lines and re.fullmatch(r"id\s*[,;\t]\s*name(\s*[,;\t]\s*parent)?", lines[0], re.IGNORECASE)
        ):  # a table after all
            yield from map(_from_names, lines)
            return
    for class_id, names, parent in read_rows(file, [("id",), ("name",)], [("parent", "parent_id")]):
        if not class_id or not _split(names):
            raise EmbedstoreError(f"{file} has a row with the id {class_id!r} and the name {names!r}. It needs both.")
        yield Class(nfc(class_id), tuple(_split(names)), nfc(parent))


def warn_of_poor_names(classes: Sequence[Class], *, with_parents: bool) -> None:
    owners = defaultdict(list)
    for each in classes:
        for name in {name.casefold() for name in each.names}:
            owners[name, each.parent * with_parents].append(each.id)
    for (name, _), ids in owners.items():
        if len(ids) > 1:
            log.warning("The classes %s share the name %r, so the model cannot tell them apart.", a_few(ids), name)
    if numbers := [each.id for each in classes if all(re.fullmatch(r"n?\d+", name) for name in each.names)]:
        log.warning("The model is shown only a number for %s. A table of id and name can name them.", a_few(numbers))
