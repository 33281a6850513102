"""Reads the pages of a PDF or a TIFF. Pages count from 1."""

import io
import struct
import threading
from contextlib import suppress

import numpy as np

from embedstore.images.decode import TIFF_MAGIC, Undecodable, as_undecodable, tiff_raster
from embedstore.images.frames import NOT_A_PAGE
from embedstore.images.resize import Raster

MAX_PAGES = 10_000  # of one file
PDF_SIDE = 1400  # pixels along a page's longer side, whatever its size on paper
PDFIUM = "pdfium"

_pdfium_lock = threading.Lock()  # PDFium must never be called from two threads at once


def open_document(data: bytes) -> "Pdf | Tiff":
    """Opens a file of pages, which the caller must close. Raises Undecodable."""
    return Tiff(data) if data.startswith(TIFF_MAGIC) else Pdf(data)


class Pdf:
    """A PDF whose pages are drawn as a viewer shows them. No script in it is run."""

    def __init__(self, data: bytes) -> None:
        import pypdfium2 as pdfium

        with _pdfium_lock:
            try:
                self._document = pdfium.PdfDocument(data)
            except pdfium.PdfiumError as error:
                if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
                    raise Undecodable("an encrypted PDF: save a copy without its password") from None
                raise Undecodable("not a PDF, or a damaged one") from None
            self._document.init_forms()  # so that what was typed into a form is drawn too
            self.page_count: int = len(self._document)

    def page(self, number: int) -> Raster:
        """Draws a page. Raises Undecodable."""
        with _pdfium_lock, as_undecodable():
            page = self._document[number - 1]
            try:
                scale = (PDF_SIDE - 0.5) / max(page.get_size())  # the library rounds up
                bitmap = page.render(scale=scale, rev_byteorder=True)
                pixels = np.array(bitmap.to_numpy()[..., :3])
                bitmap.close()
            finally:
                page.close()
        return Raster(pixels, 1, PDFIUM)

    def close(self) -> None:
        with _pdfium_lock:
            self._document.close()


class Tiff:
    """A TIFF's pages, without its reduced copies and masks."""

    def __init__(self, data: bytes) -> None:
        import tifffile

        self._data = data
        self._offsets: list[int] = []  # of each page's directory
        with as_undecodable(), tifffile.TiffFile(io.BytesIO(data)) as file:
            self._offset_format: str = file.tiff.offsetformat
            with suppress(Exception):  # the pages before any damage can still be read
                for page in file.pages:
                    if not page.subfiletype & NOT_A_PAGE:
                        self._offsets.append(page.offset)
                    if len(self._offsets) > MAX_PAGES:
                        break
        self.page_count = len(self._offsets)

    def page(self, number: int) -> Raster:
        """Decodes a page by the same rules as any TIFF, from a copy whose header points to it. Raises Undecodable."""
        with as_undecodable():
            pointer = struct.pack(self._offset_format, self._offsets[number - 1])
            start = len(pointer)  # a pointer of 4 bytes lies at byte 4, and BigTIFF's of 8 bytes at byte 8
            rest = memoryview(self._data)[start + len(pointer) :]
            return tiff_raster(b"".join([self._data[:start], pointer, rest]))

    def close(self) -> None:
        """Does nothing, since no file is open."""
