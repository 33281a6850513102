"""What the columns of a label file, a manifest or a data set are called."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from urllib.parse import quote, unquote

from embedstore.tables.reading import Column, NoHeader, read_table

ADDRESSES = ("uri", "path", "file_name", "url", "image_url", "filepath", "file_path", "image_path")
# These may hold a file's name without its folder.
BARE_NAMES = ("filename", "image", "image_name", "image_id", "imageid", "id", "file")


@dataclass(frozen=True)
class ColumnNames:
    """The names that the user gave. Where there is none, the usual ones are looked for."""

    path: str | None = None
    label: str | None = None
    image: str | None = None
    question: str = "label"  # whose name may head the labels too

    @property
    def addresses(self) -> Column:
        return (self.path,) if self.path else ADDRESSES

    @property
    def names(self) -> Column:
        return (self.path,) if self.path else ADDRESSES + BARE_NAMES

    @property
    def labels(self) -> Column:
        return (
            (self.label,)
            if self.label
            else tuple(dict.fromkeys([self.question.lower(), "label", "labelname", "choice"]))
        )

    @property
    def given(self) -> list[str]:
        names = {"path": self.path, "label": self.label, "image": self.image}
        return [f"{role}={quote(name, safe='')}" for role, name in names.items() if name]

    @property
    def uri_prefix(self) -> str:
        """What is needed to find a data set's member again, as in `data.parquet#path=id/image=photo/17`."""
        return "".join(f"{each}/" for each in self.given if not each.startswith("label="))

    @classmethod
    def of_member(cls, member: str) -> "ColumnNames":
        """From the part of its uri after the `#`."""
        named = re.match(r"(path=(?P<path>[^/]+)/)?(image=(?P<image>[^/]+)/)?", member)
        assert named
        return cls(**{role: unquote(name) for role, name in named.groupdict().items() if name})


USUAL = ColumnNames()


def read_users_table(
    file: str, required: Sequence[Column], optional: Sequence[Column] = ()
) -> tuple[list[str], Iterator[list[str]]]:
    """As `read_table`, for a table whose columns the user may name."""
    try:
        return read_table(file, required, optional)
    except NoHeader as error:
        raise NoHeader(f"{error} Name other columns with --path-column and --label-column.") from None
