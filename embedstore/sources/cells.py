"""From a column of text to numbers or dates, wherever that cannot misread it."""

import logging
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.formats.store.metadata import ADDED

log = logging.getLogger(__name__)

WHOLE = r"-?(0|[1-9]\d{0,14})"  # with no zero in front and few enough digits for a float, so no id is changed
DAY, TIME = r"\d{4}-\d\d-\d\d", r"[ T]\d\d:\d\d(:\d\d(\.\d{1,6})?)?"
TYPES = {
    r"-?(0|[1-9]\d{0,17})": pa.int64(),
    rf"{WHOLE}|({WHOLE}|-?)\.\d+([eE][-+]?\d+)?|\d[eE][-+]\d+": pa.float64(),
    r"(?i)true|false": pa.bool_(),
    DAY: pa.date32(),
    rf"{DAY}({TIME})?": pa.timestamp("us"),
    rf"{DAY}{TIME}(Z|[-+]\d\d(:?\d\d)?)": ADDED.type,
}
NO_VALUE = pa.array(["NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None"])
THOUSANDS = r"-?[1-9]\d{0,2}[.,]\d{3}"  # or three decimals: 1.250 can be either
ROUNDED_ID = r"\d(\.\d{1,5})?E\+\d\d"  # as a spreadsheet shows, and saves, a number of 12 digits or more
LIKE_A_NUMBER = r"[-+$€£(]? ?\d[\d.,/ :'-]*([eE]\+\d+)? ?[%$€£)]?"


def typed(texts: pa.Array, *, has_semicolons: bool) -> pa.Array:
    """Empty cells are null already. In a file with semicolons, the comma may be the decimal mark."""
    values = pc.if_else(pc.is_in(texts, NO_VALUE), None, texts)
    distinct = values.unique().drop_null()
    if not len(distinct):
        return texts
    marked = distinct.filter(pc.match_substring_regex(distinct, "[.,]"))
    if has_semicolons and len(marked) and _all(marked, THOUSANDS):
        return texts
    if has_semicolons and _all(distinct, rf"{WHOLE}(,\d+)?"):
        values, distinct = (pc.replace_substring(each, ",", ".") for each in (values, distinct))
    for pattern, kind in TYPES.items():
        with suppress(pa.ArrowInvalid):  # such as the 31st of February
            if _all(distinct[:64], pattern) and _all(distinct, pattern):
                return texts if kind == pa.float64() and _are_codes(distinct) else values.cast(kind)
    return texts


def explain_text(texts: pa.Array, name: str) -> None:
    """Warns if a column that has stayed text looks as if it was meant to hold numbers or dates."""
    distinct = pc.if_else(pc.is_in(texts, NO_VALUE), None, texts).unique().drop_null()[:1000]
    is_like = pc.match_substring_regex(distinct, f"^({LIKE_A_NUMBER})$")
    if 2 * is_like.true_count <= len(distinct):
        return
    if _all(distinct, rf"{WHOLE}(\.\d+)?") and (twins := _twins(distinct)):
        log.warning("The column %r stays text, because as numbers %r and %r would be the same.", name, *twins)
        return
    odd = distinct.filter(pc.invert(pc.match_substring_regex(distinct, f"^({WHOLE}|{DAY})$")))
    fix = "Numbers are written as 1234.5, and dates as 2025-04-03."
    log.warning(
        "The column %r stays text, because it holds values such as %r. %s", name, str((odd or distinct)[0]), fix
    )


def with_dates(values: pa.Array) -> pa.Array:
    """For JSON, in which all else has its type already."""
    if values.type == pa.string() and len(known := values.drop_null()) and _all(known[:1], f"{DAY}.*"):
        for pattern, kind in TYPES.items():
            with suppress(pa.ArrowInvalid):
                if _all(known, pattern):
                    return values.cast(kind)
    return values


def _are_codes(distinct: pa.Array) -> bool:
    """Whether decimals are rather codes: two that differ only in zeros, or ids of which a spreadsheet rounded some."""
    others = distinct.filter(pc.invert(pc.match_substring_regex(distinct, f"^({ROUNDED_ID})$")))
    return (0 < len(others) < len(distinct) and _all(others, WHOLE)) or bool(_twins(distinct))


def _twins(distinct: pa.Array) -> list[str]:
    """Two texts that are the same number, such as 100.1 and 100.10, or none. 100 and 100.0 do not count."""
    texts = distinct.filter(pc.match_substring_regex(distinct, r"\.\d*[1-9]"))
    numbers = texts.cast(pa.float64())
    counts = numbers.value_counts()
    repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
    return list(texts.filter(pc.equal(numbers, repeated[0]))[:2].to_pylist()) if len(repeated) else []


def _all(texts: pa.Array, pattern: str) -> bool:
    return bool(pc.match_substring_regex(texts, f"^({pattern})$").false_count == 0)
