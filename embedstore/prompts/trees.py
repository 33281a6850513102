"""From a list of classes to the leaves that get prototypes, and the tree above them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from embedstore.errors import EmbedstoreError, a_few
from embedstore.formats.tree import Tree
from embedstore.prompts.classes import Class, folder_words, warn_of_poor_names
from embedstore.prompts.templates import PARENT


def arrange(
    classes: Sequence[Class], templates: Sequence[str], *, by_slashes: bool = False
) -> tuple[list[Class], Tree]:
    """With `by_slashes`, the parent of `men/shoes` is `men`, which need not be listed."""
    with_parents = any(map(PARENT.search, templates))
    classes = _by_slashes(classes, with_parents) if by_slashes else classes
    by_id, parents = {each.id: each for each in classes}, _checked_parents(classes)
    if with_parents and not parents:
        raise EmbedstoreError("A template has {parent}, but no class has one. Add a parent column, or --tree.")
    inner = set(parents.values())
    leaves = [replace(x, parent=by_id[x.parent].names[0] if x.parent else "") for x in classes if x.id not in inner]
    # Where two leaves have one name, only their parents can tell them apart.
    uses = Counter(each.names for each in leaves if each.parent and not with_parents)
    leaves = [replace(x, names=tuple(f"{n} ({x.parent})" for n in x.names)) if uses[x.names] > 1 else x for x in leaves]
    warn_of_poor_names(leaves, with_parents=with_parents)
    return leaves, Tree(parents, {key: "|".join(each.names) for key, each in by_id.items() if key in inner})


def _by_slashes(classes: Sequence[Class], with_parents: bool) -> list[Class]:
    def placed(each: Class) -> Class:
        above, _, own = each.id.rpartition("/")
        is_unnamed = above and (each.id in each.names or each.names == (folder_words(each.id),))
        names = (folder_words(own if with_parents else each.id),) if is_unnamed else each.names
        return Class(each.id, names, each.parent or above)

    above = dict.fromkeys(x.id.rsplit("/", n)[0] for x in classes for n in range(1, x.id.count("/") + 1))
    missing = above.keys() - {"", *(each.id for each in classes)}
    return [placed(each) for each in [*classes, *(Class(key, (folder_words(key),)) for key in sorted(missing))]]


def _checked_parents(classes: Sequence[Class]) -> dict[str, str]:
    given = defaultdict(list)
    for each in classes:
        given[each.id].append(each.parent)
    for key, parents in given.items():
        if len({*parents}) > 1:
            raise EmbedstoreError(f"The class {key!r} has two parents: {a_few(dict.fromkeys(parents))}. Keep one.")
    if repeated := [key for key, rows in given.items() if len(rows) > 1]:
        raise EmbedstoreError(f"Listed twice: {a_few(repeated)}. Give a class one row, with its names joined by |.")
    found = {each.id: each.parent for each in classes if each.parent}
    for key, parent in found.items():
        if parent not in given:
            raise EmbedstoreError(
                f"The parent of {key!r} is {parent!r}, which is the id of no class. Add a row for it."
            )
        line = {key: None}
        while parent in found and parent not in line:
            line[parent], parent = None, found[parent]
        if parent == key:
            raise EmbedstoreError(f"The classes {a_few(line, 8)} are each other's parents. A tree has no cycle.")
    return found
