"""Reads the sheets of an Excel workbook as rows of text."""

import datetime
import io
import re
import zipfile
import zlib

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from embedstore.errors import EmbedstoreError, first_line
from embedstore.storage.locations import storage_for

# Calamine reads these two kinds of cell as empty. They are retyped as text first, so that they stay in sight.
ERROR_CELL = re.compile(rb'(<(?:\w+:)?c\s[^>]*\bt=)"e"')  # such as #DIV/0!
UNCALCULATED_CELL = re.compile(
    rb'<c (r="\w+")(?![^>]*\bt="str")[^>]*>'  # a cell that is not text,
    rb"<f\b[^>]*?(?:/>|>[^<]*</f>)"  # with a formula
    rb"(?:<v ?/>|<v></v>)?</c>"  # and no value
)
UNCALCULATED = "#UNCALCULATED!"  # stands for a formula that was saved without its result


def read_sheets(uri: str) -> dict[str, list[list[str]]]:
    """Returns the rows of each visible worksheet, by the sheet's name."""
    try:
        data = _with_errors_as_text(storage_for(uri).read(uri))
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
        return {
            sheet.name: _rows(workbook.get_sheet_by_name(sheet.name, load_merged_cells=True))
            for sheet in workbook.sheets_metadata
            if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible
        }
    except OSError as error:
        raise EmbedstoreError(f"Cannot read {uri}: {first_line(error)}.") from error
    except (CalamineError, zipfile.BadZipFile, zlib.error) as error:
        fix = "Save it as .xlsx, without a password."
        raise EmbedstoreError(f"Cannot read {uri} as an Excel workbook: {first_line(error)}. {fix}") from error


def _with_errors_as_text(data: bytes) -> bytes:
    """Returns a copy of the workbook in which errors, and formulas without a result, are cells of text."""
    placeholder = rb'<c \1 t="str"><v>%s</v></c>' % UNCALCULATED.encode()
    copy = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as original, zipfile.ZipFile(copy, "w") as archive:
        for name in original.namelist():
            if name.startswith("xl/media/"):  # pictures that were pasted into a sheet
                continue
            content = original.read(name)
            if name.startswith("xl/worksheets/"):
                content = ERROR_CELL.sub(rb'\1"str"', content)
                content = UNCALCULATED_CELL.sub(placeholder, content)
            archive.writestr(name, content)
    return copy.getvalue()


def _rows(sheet: CalamineSheet) -> list[list[str]]:
    """Returns a sheet's rows. A cell that is merged over several rows gives its value to each of them."""
    rows = [list(map(_cell_text, cells)) for cells in sheet.to_python(skip_empty_area=False)]
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or []:
        for row in rows[top + 1 : bottom + 1]:
            if left < len(row):
                row[left] = rows[top][left]
    return rows


def _cell_text(value: object) -> str:
    """Returns a cell as text. Excel keeps every number as a float of 15 digits, so 7.0 becomes 7."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15G}"
    if isinstance(value, datetime.date):
        return value.isoformat()
    return str(value).strip()
