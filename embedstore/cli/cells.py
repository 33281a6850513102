"""Formats values as the cells of a table for reading. CSV and JSON output do not use this."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

MAX_LIST_ITEMS = 50  # later items would not fit in a cell, so they are not even formatted
MAX_LIST_LENGTH = 100  # characters in a cell that holds a list or a struct
MAX_TYPED_DIGITS = 6  # a score with no more significant digits than this may have been typed by the user
MAX_EXPONENT = 20  # a number beyond this power of ten, up or down, is printed with an exponent

SCORE_NAME = re.compile(r"(.*_)?(score|probability|probabilities|cosine|similarity|accuracy|precision|recall|f1|ap)")
INTERVAL_NAME = re.compile(r"((precision|recall|ap)_)?(low|high)")


def score_columns(table: Any, *, may_hold_user_values: bool) -> list[bool]:
    """Returns whether each column of an Arrow table holds scores or probabilities, which are printed rounded.

    With `may_hold_user_values`, a name is not enough, since the user may have a column called `score` too.
    """
    has_scores = any(SCORE_NAME.fullmatch(name) for name in table.column_names)
    are_scores = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        is_score = bool(SCORE_NAME.fullmatch(name) or (has_scores and INTERVAL_NAME.fullmatch(name)))
        if is_score and may_hold_user_values:
            is_score = _looks_computed(column)
        are_scores.append(is_score)
    return are_scores


def format_cell(value: object, arrow_type: Any = None, *, is_score: bool = False) -> str:
    """Returns a value as text. A score has three decimals, and any other number keeps its exact value."""
    text = _format(value, arrow_type, is_score)
    if isinstance(value, list | dict) and len(text) > MAX_LIST_LENGTH:
        return text[: MAX_LIST_LENGTH - 3] + "..."
    return text


def _format(value: object, arrow_type: Any, is_score: bool) -> str:
    """Returns a value as text of any length. `arrow_type` tells a float32 from a float64, and may be None."""
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.3f}" if is_score else _plain_number(_shortest_decimal(value, arrow_type))
    if isinstance(value, list):
        return _format_list(value, getattr(arrow_type, "value_type", None), is_score)
    if isinstance(value, dict):
        return _format_struct(value, arrow_type)
    if isinstance(value, tuple):  # an entry of a map
        return ": ".join(_format(item, None, False) for item in value)
    return str(value)


def _format_list(items: Sequence[object], item_type: Any, is_score: bool) -> str:
    """Joins the items with commas. An item that has several parts itself is put in parentheses."""
    texts = []
    for item in items[:MAX_LIST_ITEMS]:
        text = _format(item, item_type, is_score)
        texts.append(f"({text})" if isinstance(item, list | dict) else text)
    return ", ".join(texts)


def _format_struct(fields: dict[str, object], struct_type: Any) -> str:
    """Joins the fields as `name: value`."""
    field_types = {field.name: field.type for field in getattr(struct_type, "fields", ())}
    is_candidate = "id" in fields and fields.keys() <= {"id", "score", "probability"}  # an item of `top_k`
    return ", ".join(f"{name}: {_format(value, field_types.get(name), is_candidate)}" for name, value in fields.items())


def _shortest_decimal(value: float, arrow_type: Any) -> Decimal:
    """Returns the shortest decimal that reads back as the value, so that a float32 19.99 is not 19.989999771."""
    if str(arrow_type) == "float":  # Arrow's name for float32
        import numpy as np  # not at the top: the allocator must be tuned before a library starts a thread

        return Decimal(str(np.float32(value))).normalize()
    return Decimal(str(value)).normalize()


def _plain_number(number: Decimal) -> str:
    """Writes a number without an exponent, unless it is extremely large or small."""
    if not number.is_finite():
        return str(float(number))
    return format(number, "e" if abs(number.adjusted()) > MAX_EXPONENT else "f")


def _looks_computed(column: Any) -> bool:
    """Returns whether an Arrow column's floats lie from -1 to 1, and some have more digits than anyone types."""
    values = column.drop_null().to_pylist()
    value_type = column.type
    if values and isinstance(values[0], list):
        values = [item for items in values for item in items if item is not None]
        value_type = value_type.value_type
    # A cosine of float32 vectors can be a little over 1.
    if not all(isinstance(value, float) and abs(value) < 1.001 for value in values):
        return False
    return any(len(_shortest_decimal(value, value_type).as_tuple().digits) > MAX_TYPED_DIGITS for value in values)
