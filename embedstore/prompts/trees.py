"""Arranges a list of classes into the leaves that get prototypes, and the tree above them."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from embedstore.errors import EmbedstoreError, a_few
from embedstore.formats.tree import Tree
from embedstore.prompts.classes import Class, folder_words, warn_of_poor_names
from embedstore.prompts.templates import PARENT_PLACEHOLDER


def arrange(
    classes: Sequence[Class], templates: Sequence[str], *, by_slashes: bool = False
) -> tuple[list[Class], Tree]:
    """Returns the classes that have no children, each with its parent's name, and the tree above them.

    With `by_slashes`, the parent of `men/shoes` is `men`, which need not be listed.
    """
    with_parents = any(PARENT_PLACEHOLDER.search(template) for template in templates)
    if by_slashes:
        classes = _with_parents_by_slashes(classes, with_parents)
    parent_ids = _checked_parents(classes)
    if with_parents and not parent_ids:
        raise EmbedstoreError("A template has {parent}, but no class has one. Add a parent column, or --tree.")

    by_id = {class_.id: class_ for class_ in classes}
    inner_ids = set(parent_ids.values())
    leaves = []
    inner_names = {}
    for class_ in classes:
        if class_.id in inner_ids and class_.examples:
            raise EmbedstoreError(f"{class_.id!r} has examples, and classes below it. Move them into one of those.")
        if class_.id in inner_ids:
            inner_names[class_.id] = "|".join(class_.names)
        else:
            parent_name = by_id[class_.parent].names[0] if class_.parent else ""
            leaves.append(replace(class_, parent=parent_name))
    if not with_parents:
        leaves = _with_distinct_names(leaves)
    warn_of_poor_names(leaves, with_parents=with_parents)
    return leaves, Tree(parent_ids, inner_names)


def _with_distinct_names(leaves: Sequence[Class]) -> list[Class]:
    """Adds the parent to the names that several leaves share, as in `shoes (men)`. Nothing else tells them apart."""
    uses = Counter(leaf.names for leaf in leaves if leaf.parent)
    renamed = []
    for leaf in leaves:
        if uses[leaf.names] > 1:
            names = tuple(f"{name} ({leaf.parent})" for name in leaf.names)
            renamed.append(replace(leaf, names=names))
        else:
            renamed.append(leaf)
    return renamed


def _with_parents_by_slashes(classes: Sequence[Class], with_parents: bool) -> list[Class]:
    """Gives each class the parent that its id implies, and adds the ancestors that are not listed."""
    ancestor_ids = set()
    for class_ in classes:
        ancestor_id = class_.id
        while "/" in ancestor_id:
            ancestor_id = ancestor_id.rpartition("/")[0]
            ancestor_ids.add(ancestor_id)
    missing_ids = ancestor_ids - {class_.id for class_ in classes} - {""}
    ancestors = [Class(class_id, (folder_words(class_id),)) for class_id in sorted(missing_ids)]
    return [_under_implied_parent(class_, with_parents) for class_ in [*classes, *ancestors]]


def _under_implied_parent(class_: Class, with_parents: bool) -> Class:
    """Returns the class with a parent from its id, unless it has one, and with a name from its id likewise."""
    parent_id, _, last_part = class_.id.rpartition("/")
    names = class_.names
    if parent_id and (class_.id in names or names == (folder_words(class_.id),)):
        # If the templates name the parent, the class's name need not repeat it.
        names = (folder_words(last_part if with_parents else class_.id),)
    return replace(class_, names=names, parent=class_.parent or parent_id)


def _checked_parents(classes: Sequence[Class]) -> dict[str, str]:
    """Returns the parent's id for each class that has one. Raises an error unless the classes form a tree."""
    _refuse_repeated_ids(classes)
    class_ids = {class_.id for class_ in classes}
    parent_ids = {class_.id: class_.parent for class_ in classes if class_.parent}
    for class_id, parent_id in parent_ids.items():
        if parent_id not in class_ids:
            raise EmbedstoreError(
                f"The parent of {class_id!r} is {parent_id!r}, which is the id of no class. Add a row for it."
            )
        _refuse_cycle(class_id, parent_ids)
    return parent_ids


def _refuse_repeated_ids(classes: Sequence[Class]) -> None:
    parents_by_id = defaultdict(list)
    for class_ in classes:
        parents_by_id[class_.id].append(class_.parent)
    for class_id, parents in parents_by_id.items():
        if len(set(parents)) > 1:
            raise EmbedstoreError(f"The class {class_id!r} has two parents: {a_few(dict.fromkeys(parents))}. Keep one.")
    if repeated := [class_id for class_id, parents in parents_by_id.items() if len(parents) > 1]:
        raise EmbedstoreError(f"Listed twice: {a_few(repeated)}. Give a class one row, with its names joined by |.")


def _refuse_cycle(class_id: str, parent_ids: Mapping[str, str]) -> None:
    """Raises an error if the class is its own ancestor."""
    visited = {class_id: None}  # an ordered set
    ancestor_id = parent_ids[class_id]
    while ancestor_id in parent_ids and ancestor_id not in visited:
        visited[ancestor_id] = None
        ancestor_id = parent_ids[ancestor_id]
    if ancestor_id == class_id:
        raise EmbedstoreError(f"The classes {a_few(visited, 8)} are each other's parents. A tree has no cycle.")
