"""Converts a column of text to numbers or dates, wherever that cannot misread it."""

import datetime
import logging
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.formats.store.metadata import ADDED

log = logging.getLogger(__name__)

WHOLE = r"-?(0|[1-9]\d{0,14})"  # with no zero in front and few enough digits for a float, so no id is changed
DAY = r"\d{4}-\d\d-\d\d"
TIME = r"[ T]\d\d:\d\d(:\d\d(\.\d{1,6})?)?"
# A column gets the first type whose pattern fits all of its values.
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

# What a person would take for a number or a date, whether or not we can read it. These only decide on warnings.
AMOUNT = r"(\d+|\d{1,3}([.,' ]\d{3})+|\d\d?(,\d\d)+,\d{3})([.,]\d*)?|[.,]\d+"  # 12,50 or 1.234,50 or 1,23,456
LIKE_A_NUMBER = rf"[-+(]?[$€£]? ?-?({AMOUNT})([eE][-+]?\d+)? ?[%$€£]?\)?"
YEAR_LAST = r"[0-3]?\d[./-] ?[0-3]?\d[./-] ?(\d\d|\d{4})|[01]?\d/\d{4}"  # 03/04/2025 or 04/2025
YEAR_FIRST = r"(1[5-9]|20)\d\d[./:-]\d\d?([./:-]\d\d?)?"  # 2025/04/03 or 2025-04
LIKE_A_DATE = rf"({DAY}|{YEAR_LAST}|{YEAR_FIRST})(,?[ T]\d\d?:\d\d.*)?"
CODE = r"0\d+|\d{16,}|\+\d{8,}"  # digits that are no quantity: 00012, a long id or a telephone number
SPREADSHEET_ERROR = r"#[A-ZÄÖÜ¡¿][A-ZÄÖÜ/0_]*[!?]|#{3,}|Err:\d+"  # such as #DIV/0! or #NAME?

QUICK_CHECK_VALUES = 64  # tried first, so that a type that does not fit is ruled out without a full scan


def infer_type(texts: pa.Array, *, has_semicolons: bool) -> pa.Array:
    """Returns the column as numbers, booleans or dates, or unchanged if no type is safe for all its values.

    Empty cells are null already. In a file with semicolons, the comma may be the decimal mark.
    """
    values = _with_nulls(texts)
    distinct = values.unique().drop_null()
    if not len(distinct):
        return texts
    if has_semicolons:
        punctuated = distinct.filter(pc.match_substring_regex(distinct, "[.,]"))
        if len(punctuated) and _all_match(punctuated, THOUSANDS):
            return texts
        if _all_match(distinct, rf"{WHOLE}(,\d+)?"):
            values = pc.replace_substring(values, ",", ".")
            distinct = pc.replace_substring(distinct, ",", ".")
    for pattern, data_type in TYPES.items():
        with suppress(pa.ArrowInvalid):  # such as the 31st of February
            if _all_match(distinct[:QUICK_CHECK_VALUES], pattern) and _all_match(distinct, pattern):
                if data_type == pa.float64() and _decimals_are_codes(distinct):
                    return texts
                return values.cast(data_type)
    return texts


def warn_of_unread_values(texts: pa.Array, name: str) -> None:
    """Warns if a column that has stayed text looks as if it was meant to hold numbers or dates."""
    values = _with_nulls(texts).drop_null()
    distinct = values.unique()
    errors = _matching(distinct, SPREADSHEET_ERROR)
    lookalikes = _matching(distinct, f"{LIKE_A_NUMBER}|{LIKE_A_DATE}")
    if not len(lookalikes):
        return
    meant_as_numbers = pa.concat_arrays([lookalikes, errors])
    share_of_values = len(meant_as_numbers) / len(distinct)
    share_of_rows = pc.is_in(values, meant_as_numbers).true_count / len(values)
    if max(share_of_values, share_of_rows) < 0.5:
        return
    if not len(errors) and len(_matching(lookalikes, CODE)) and _all_match(lookalikes, f"{CODE}|{WHOLE}"):
        return  # a column of codes is right as text, though some of them could pass for numbers
    if _all_match(distinct, rf"{WHOLE}(\.\d+)?") and (pair := _same_number_twice(distinct)):
        log.warning("The column %r stays text, because as numbers %r and %r would be the same.", name, *pair)
        return
    fix = "Numbers are written as 1234.5, and dates as 2025-04-03."
    log.warning("The column %r stays text, because it holds values such as %r. %s", name, _odd_value(distinct), fix)


def with_dates(values: pa.Array) -> pa.Array:
    """Converts a column of ISO dates or times from text. This is for JSON, in which all else has its type already."""
    if values.type != pa.string():
        return values
    texts = values.drop_null()
    if not len(texts) or not _all_match(texts[:1], f"{DAY}.*"):
        return values
    for pattern, data_type in TYPES.items():
        with suppress(pa.ArrowInvalid):
            if _all_match(texts, pattern):
                return values.cast(data_type)
    return values


def _odd_value(distinct: pa.Array) -> str:
    """Returns the value that best shows why a column could not be read."""
    if errors := _matching(distinct, SPREADSHEET_ERROR):
        return str(errors[0])
    if words := _not_matching(distinct, f"{LIKE_A_NUMBER}|{LIKE_A_DATE}"):
        return str(words[0])
    for day in _matching(distinct, DAY).to_pylist():
        try:
            datetime.date.fromisoformat(day)
        except ValueError:
            return str(day)
    unusual = _not_matching(distinct, f"{WHOLE}|{DAY}")
    not_decimals = _not_matching(unusual, rf"{WHOLE}\.\d+")
    unreadable = _not_matching(not_decimals, rf"{CODE}|{WHOLE},\d+")
    examples = unreadable or not_decimals or unusual or distinct
    return str(examples[0])


def _decimals_are_codes(distinct: pa.Array) -> bool:
    """Returns whether decimals are really codes: a spreadsheet rounded some ids, or two differ only in zeros."""
    unrounded = _not_matching(distinct, ROUNDED_ID)
    if 0 < len(unrounded) < len(distinct) and _all_match(unrounded, WHOLE):
        return True
    return bool(_same_number_twice(distinct))


def _same_number_twice(distinct: pa.Array) -> list[str]:
    """Returns two texts that are the same number, such as 100.1 and 100.10, or none. 100 and 100.0 do not count."""
    fractions = distinct.filter(pc.match_substring_regex(distinct, r"\.\d*[1-9]"))
    numbers = fractions.cast(pa.float64())
    counts = numbers.value_counts()
    repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
    if not len(repeated):
        return []
    spellings = fractions.filter(pc.equal(numbers, repeated[0]))
    return list(spellings[:2].to_pylist())


def _with_nulls(texts: pa.Array) -> pa.Array:
    """Replaces N/A and its like with null."""
    return pc.if_else(pc.is_in(texts, NO_VALUE), None, texts)


def _fullmatch(texts: pa.Array, pattern: str) -> pa.BooleanArray:
    return pc.match_substring_regex(texts, f"^({pattern})$")


def _all_match(texts: pa.Array, pattern: str) -> bool:
    return bool(_fullmatch(texts, pattern).false_count == 0)


def _matching(texts: pa.Array, pattern: str) -> pa.Array:
    return texts.filter(_fullmatch(texts, pattern))


def _not_matching(texts: pa.Array, pattern: str) -> pa.Array:
    return texts.filter(pc.invert(_fullmatch(texts, pattern)))
