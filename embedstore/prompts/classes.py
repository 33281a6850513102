"""The classes to choose among: an id, which labels are matched with, and the names that the model is shown."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from embedstore.classification.sampling import labels_in
from embedstore.errors import EmbedstoreError, a_few
from embedstore.formats.store.labels import NONE_OF_THESE
from embedstore.formats.store.reader import Snapshot
from embedstore.prompts.imagenet import wordnet_names
from embedstore.prompts.negation import parse_negation
from embedstore.sources.labels import Labels
from embedstore.storage.locations import Location, absolute
from embedstore.tables.reading import DELIMITERS, MAX_HEADER_LINE, nfc, read_lines, read_rows

log = logging.getLogger(__name__)

MAX_CLASSES = 100_000
CELL_BOUNDARY = re.compile(f"[{DELIMITERS}]")
ID_HEADING = re.compile(r"(\w+_|class ?|label ?|category ?)?id", re.IGNORECASE)
NAME_HEADING = re.compile(r"(\w+_|class ?|label ?|category ?|display ?)?name|label|class", re.IGNORECASE)
HEADER_WITH_SPACES = re.compile(r"(id +name|name +id)( +parent| +description|  .*)?", re.IGNORECASE)
WORDNET_ID = re.compile(r"n\d{8}")
NUMBER_PREFIX = re.compile(r"^(n\d{8}[-_]|\d+\.)(?=[^\W\d])")  # as in n02085620-Chihuahua and 017.Cardinal
CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z]{2})(?=[A-Z][a-z])")

Classes = Location | Sequence[Location]  # a file, or a list in which each string is a name and each path is a file


@dataclass(frozen=True)
class Class:
    """One class. Each of its names is put into every template."""

    id: str
    names: tuple[str, ...]
    parent: str = ""  # its id as read, and its name once `arrange` has found it
    description: str = ""  # is shown to the model as the names are, but is neither exported nor matched with labels
    examples: tuple[str, ...] = ()  # the uris of images. If there are any, they alone define the class.


def gather_classes(specified: Classes | None, store: Snapshot | None, labels: Labels | None = None) -> list[Class]:
    """Reads the classes of a file or a list. If there are none, the labels of the store's images become the classes."""
    classes = _from_file_or_list(specified) if specified else []
    if not classes and store:
        class_ids = [label for label in labels_in(store, labels) if label != NONE_OF_THESE]
        classes = [Class(label, (folder_words(label),)) for label in class_ids[: MAX_CLASSES + 1]]
    if len(classes) > MAX_CLASSES:
        raise EmbedstoreError(f"There are over {MAX_CLASSES:,} classes, which is the limit. Give a shorter list.")
    if not classes:
        reason = f"{store.root} has no labels to take classes from" if store else "No class is given"
        raise EmbedstoreError(f"{reason}. Name them with --class NAME or --classes FILE.")
    return classes


def gather_backgrounds(texts: Sequence[str], classes: Sequence[Class]) -> list[Class]:
    """Returns the things that are none of the classes. They are named, and put into templates, just as classes are."""
    backgrounds = [_from_names(text) for text in dict.fromkeys(texts)]
    class_ids = {class_.id for class_ in classes}
    if both := {background.id for background in backgrounds} & class_ids:
        raise EmbedstoreError(f"Both a class and a background: {a_few(sorted(both))}.")
    return backgrounds


def described(class_: Class) -> Class:
    """Returns a class as the model is shown it: with its description as one more name, or in place of a number.

    A model takes "jars, not plastic" for a text about plastic, so it is shown only "jars".
    """
    if not class_.description:
        return class_
    negation = parse_negation(class_.description)
    text = negation.subject if negation and negation.subject else class_.description
    names = () if _has_only_numbers(class_) else class_.names
    return replace(class_, names=(*names, text), description="")


def words(name: str) -> str:
    """Returns `AnnualCrop`, `golf_ball`, `017.Cardinal` or `n01440764` as one would say it. Others are left alone."""
    if WORDNET_ID.fullmatch(name):
        return wordnet_names().get(name, name)
    if " " in name:
        return name
    spoken = NUMBER_PREFIX.sub("", name)
    spoken = CAMEL_CASE_BOUNDARY.sub(" ", spoken).replace("_", " ")
    if spoken == name or not spoken.strip():
        return name
    return " ".join(spoken.lower().split())


def folder_words(label: str) -> str:
    """Returns a label such as `Men/running_shoes` as lower-case words: `men running shoes`."""
    return " ".join(words(folder) for folder in label.split("/")).lower()


def warn_of_poor_names(classes: Sequence[Class], *, with_parents: bool) -> None:
    """Warns of classes that share a name, and of those that have only a number for one.

    `with_parents` says that the prompts name each class's parent, which then tells two classes apart.
    """
    only_named = [class_ for class_ in classes if not class_.description and not class_.examples]
    ids_by_name = defaultdict(list)
    for class_ in only_named:
        parent = class_.parent if with_parents else ""
        for name in {name.casefold() for name in class_.names}:
            ids_by_name[name, parent].append(class_.id)
    for (name, _), ids in ids_by_name.items():
        if len(ids) > 1:
            log.warning("The classes %s share the name %r, so the model cannot tell them apart.", a_few(ids), name)
    if numbered := [class_.id for class_ in only_named if _has_only_numbers(class_)]:
        log.warning("The model is shown only a number for %s. A table of id and name can name them.", a_few(numbered))


def _has_only_numbers(class_: Class) -> bool:
    return all(re.fullmatch(r"n?\d+", name) for name in class_.names)


def _from_file_or_list(specified: Classes) -> list[Class]:
    if isinstance(specified, str | os.PathLike):
        return _from_file(specified)
    classes = []
    for item in specified:
        if isinstance(item, str):
            classes.append(_from_names(item))
        else:
            classes += _from_file(item)
    return classes


def _from_file(file: Location) -> list[Class]:
    """Reads a file's classes, and stops as soon as there are too many."""
    classes = list(islice(_read_classes(absolute(file)), MAX_CLASSES + 1))
    if not classes:
        raise EmbedstoreError(f"{os.fspath(file)} lists no class.")
    return classes


def _from_names(text: str) -> Class:
    """Returns the class for a text such as `car|auto`. Its first name is its id."""
    names = _split_names(text)
    if not names:
        raise EmbedstoreError(f"The class {text!r} has no name.")
    return Class(names[0], tuple(map(words, names)))


def _split_names(text: str) -> list[str]:
    names = [name.strip() for name in nfc(text).split("|")]
    return [name for name in names if name]


def _read_classes(file: str) -> Iterator[Class]:
    """Yields the classes of a text file with one on each line, or of a table with an id and a name."""
    if file.lower().endswith(".txt"):
        lines = list(islice(read_lines(file), MAX_CLASSES + 2))
        is_table = bool(lines) and _is_header(lines[0])
        if not is_table:
            _refuse_table_rows(file, lines)
            yield from map(_from_names, lines)
            return
    optional_columns = [("parent", "parent_id"), ("description",)]
    for class_id, text, parent, description in read_rows(file, [("id",), ("name",)], optional_columns):
        names = _split_names(text)
        if not class_id or not names:
            raise EmbedstoreError(f"{file} has a row with the id {class_id!r} and the name {text!r}. It needs both.")
        yield Class(nfc(class_id), tuple(names), nfc(parent), nfc(description))


def _is_header(line: str) -> bool:
    """Returns whether the line has a heading for ids and one for names, in any order and among any others."""
    headings = [cell.strip(' "') for cell in CELL_BOUNDARY.split(line)]
    return any(map(ID_HEADING.fullmatch, headings)) and any(map(NAME_HEADING.fullmatch, headings))


def _refuse_table_rows(file: str, lines: Sequence[str]) -> None:
    """Raises an error if a list of names looks like a table, whose header and ids would be shown to the model."""
    for position, line in enumerate(lines):
        is_header = position < MAX_HEADER_LINE and (_is_header(line) or HEADER_WITH_SPACES.fullmatch(line))
        if is_header or "\t" in line:
            raise EmbedstoreError(
                f"{file} has the line {line!r}, which looks like part of a table. Write one name on each line, or "
                "begin the file with the header id,name and put commas or tabs between the cells."
            )
