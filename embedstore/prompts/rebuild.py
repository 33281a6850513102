"""Recovers what an index was built from, so that its classes can be built again for another model."""

import logging
import os
from collections.abc import Sequence

from embedstore.errors import a_few
from embedstore.formats.index import Index, is_index, read_index
from embedstore.prompts.classes import Class, Classes
from embedstore.prompts.negation import parse_negation
from embedstore.storage.locations import absolute, storage_for

log = logging.getLogger(__name__)


def index_named_as(classes: Classes | None) -> Index | None:
    """Returns the index, if the only file of classes is the folder of one."""
    if isinstance(classes, Sequence) and not isinstance(classes, str):
        is_one_file = len(classes) == 1 and not isinstance(classes[0], str)
        classes = classes[0] if is_one_file else None
    if not isinstance(classes, str | os.PathLike):
        return None
    root = absolute(classes)
    return read_index(root) if storage_for(root).is_folder(root) and is_index(root) else None


def classes_of(index: Index) -> list[Class]:
    """Returns an index's classes, with the inner ones of its tree."""
    parents = index.tree.parents
    leaves = [
        Class(class_id, _names_of(index, row), parents.get(class_id, ""), index.descriptions.get(class_id, ""))
        for row, class_id in enumerate(index.ids)
        if not index.background[row]
    ]
    inner = [
        Class(class_id, tuple(names.split("|")), parents.get(class_id, ""))
        for class_id, names in index.tree.names.items()
    ]
    return leaves + inner


def backgrounds_of(index: Index) -> list[str]:
    """Returns the backgrounds that the user named, and not those that were added for a negated class."""
    rows = [row for row in range(len(index.ids)) if index.background[row]]
    named_rows = [row for row in rows if not (row in index.complements and " (against " in index.ids[row])]
    return ["|".join(_names_of(index, row)) for row in named_rows]


def warn_of_lost_examples(index: Index, classes: Sequence[Class]) -> None:
    """Warns of the classes that example images defined in the index, and that now have only their names."""
    if not index.example_classes:
        return
    had_examples = {index.ids[row] for row in index.example_classes.rows}
    if lost := [class_.id for class_ in classes if class_.id in had_examples and not class_.examples]:
        log.warning("Example images defined %s. Without --examples, only their names do.", a_few(lost))


def _names_of(index: Index, row: int) -> tuple[str, ...]:
    """Returns a row's names as the user wrote them. The index has dropped the quotes that keep a name literal."""
    names = index.names[row].split("|")
    if row in index.complements:
        return tuple(names)
    return tuple(f'"{name}"' if parse_negation(name) else name for name in names)
