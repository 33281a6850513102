"""Reads cells that say yes or no, such as 1 and 0, alone or as a vector with a place for each class."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from embedstore.errors import EmbedstoreError, a_few

YES = re.compile(r"\+?1([.,]0*)?|true|yes|t|y|x|✓|present|positive", re.IGNORECASE)
NO = re.compile(r"0+([.,]0*)?|false|no|f|n|absent|negative", re.IGNORECASE)
MINUS_ONE = re.compile(r"-1([.,]0*)?")
UNSURE = re.compile(r"\?|nan?|n/a|null|unknown|uncertain|unsure", re.IGNORECASE)
VECTOR_ITEM = re.compile(r"(-1|0|1)(\.0*)?|true|false", re.IGNORECASE)
VECTOR_PUNCTUATION = re.compile(r"""[\s,;|\[\]()'"]+""")


def is_flag(cell: str) -> bool:
    """Returns whether a cell says yes, no or unknown."""
    return any(pattern.fullmatch(cell) for pattern in (YES, NO, UNSURE))


def flag_meanings(cells: Collection[str], file: str) -> dict[str, bool | None]:
    """Returns what each of a table's distinct flags says: present, absent, or None for unknown.

    Where nothing else says "absent", -1 does, and failing that an empty cell does.
    """
    meanings: dict[str, bool | None] = {}
    for cell in cells:
        if YES.fullmatch(cell):
            meanings[cell] = True
        elif NO.fullmatch(cell) or MINUS_ONE.fullmatch(cell):
            meanings[cell] = False
        elif not cell or UNSURE.fullmatch(cell):
            meanings[cell] = None
        else:
            raise EmbedstoreError(f"{file} has {cell!r} where 1 or 0 was expected, for a class that is shown or not.")
    if any(map(MINUS_ONE.fullmatch, cells)) and any(map(NO.fullmatch, cells)):
        fix = "Write 0 for absent, and leave the cell empty for unknown."
        raise EmbedstoreError(f"{file} has both 0 and -1, and either could mean that a class is absent. {fix}")
    if False not in meanings.values():
        meanings[""] = False
    return meanings


def vector_in(cell: str) -> list[str]:
    """Returns the flags in a cell such as `[1, 0, 0]`. Any other cell gives none."""
    items = [item for item in VECTOR_PUNCTUATION.split(cell) if item]
    return items if all(map(VECTOR_ITEM.fullmatch, items)) else []


def are_vectors(cells: Sequence[str], class_ids: Collection[str], file: str) -> bool:
    """Returns whether a column's filled cells are vectors of flags, and not lists of the class ids 0 and 1.

    Raises if they are vectors that do not have one place for each class.
    """
    vectors = {cell: vector_in(cell) for cell in dict.fromkeys(cells)}
    lengths = Counter(len(vectors[cell]) for cell in cells)
    length = max(lengths, key=lengths.__getitem__, default=0)
    if length == 0:
        return False
    if length == 1:
        is_one_flag = len(lengths) == len(class_ids) == 1
        if is_one_flag and "0" in class_ids and len(vectors) > 1:
            fix = "Name the column after the class, or list the tags by name."
            raise EmbedstoreError(f"In {file}, 0 could mean that the class is absent, or be the class's id. {fix}")
        return is_one_flag and "0" not in class_ids
    if length == 2 and (len(lengths) > 1 or (len(vectors) == 1 and len(class_ids) != 2)):
        return False  # many images may well show both class 0 and class 1
    if 2 * lengths[length] <= len(cells) and len(class_ids) <= 2:
        return False  # the id of each box

    misfits = [cell for cell, vector in vectors.items() if len(vector) != len(class_ids)]
    if misfits:
        raise EmbedstoreError(
            f"{file} has vectors of 0 and 1, but {a_few(misfits, 1)} does not have one place for each of the "
            f"{len(class_ids):,} classes. Give each class a column with its name, or list each image's tags by name."
        )
    return True


def vector_order(class_ids: Collection[str]) -> list[str]:
    """Returns the class at each place of a vector: by number if the ids count from 0 or 1, or else as listed."""
    for first in (0, 1):
        numbers = [str(first + place) for place in range(len(class_ids))]
        if set(numbers) == set(class_ids):
            return numbers
    return list(class_ids)
