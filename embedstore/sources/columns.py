"""What the columns of a label file, a manifest or a data set are called."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from urllib.parse import quote, unquote

from embedstore.tables.reading import Column, NoHeader, read_table

# The usual headings of a column that says where each image is.
ADDRESSES = ("uri", "path", "file_name", "url", "image_url", "filepath", "file_path", "image_path")
# These may hold a file's name without its folder.
BARE_NAMES = ("filename", "image", "image_name", "image_id", "imageid", "id", "file")
# Where the product feeds of Shopify, Google and WooCommerce have their images.
FEED_ADDRESSES = ("image src", "product image url", "image_link", "image link", "images")
MEMBER_PREFIX = re.compile(r"(path=(?P<path>[^/]+)/)?(image=(?P<image>[^/]+)/)?")  # see `uri_prefix`


@dataclass(frozen=True)
class ColumnNames:
    """The column names that the user gave. Where there is none, the usual ones are looked for."""

    path: str | None = None
    label: str | None = None
    image: str | None = None
    question: str = "label"  # the label column may also be named after the question

    @property
    def addresses(self) -> Column:
        """The possible headings of a column that says where each image is."""
        return (self.path,) if self.path else ADDRESSES

    @property
    def manifest_addresses(self) -> Column:
        """The possible headings of a manifest's column of images. A manifest may be a product feed."""
        return (self.path,) if self.path else ADDRESSES + FEED_ADDRESSES

    @property
    def attachment_names(self) -> Column:
        """The possible headings of an attached table's column of images. In a feed, `id` names the product."""
        if self.path:
            return (self.path,)
        file_names = tuple(name for name in self.names if name != "id")
        return (*file_names, *FEED_ADDRESSES, "id")

    @property
    def names(self) -> Column:
        """The possible headings of a column that names each image, with or without its folder."""
        return (self.path,) if self.path else ADDRESSES + BARE_NAMES

    @property
    def labels(self) -> Column:
        """The possible headings of the label column."""
        if self.label:
            return (self.label,)
        return tuple(dict.fromkeys([self.question.lower(), "label", "labelname", "choice"]))

    @property
    def assignments(self) -> list[str]:
        """The columns that the user named, as in `["path=id", "image=photo"]`."""
        by_role = {"path": self.path, "label": self.label, "image": self.image}
        return [f"{role}={quote(name, safe='')}" for role, name in by_role.items() if name]

    @property
    def uri_prefix(self) -> str:
        """What is needed to find a data set's member again, as in `data.parquet#path=id/image=photo/17`."""
        return "".join(f"{assignment}/" for assignment in self.assignments if not assignment.startswith("label="))

    @classmethod
    def of_member(cls, member: str) -> "ColumnNames":
        """Recovers the column names from the part of a member's uri after the `#`."""
        prefix = MEMBER_PREFIX.match(member)
        assert prefix  # every part of the pattern is optional
        return cls(**{role: unquote(name) for role, name in prefix.groupdict().items() if name})


USUAL = ColumnNames()


def read_users_table(
    file: str, required: Sequence[Column], optional: Sequence[Column] = ()
) -> tuple[list[str], Iterator[list[str]]]:
    """Reads a table as `read_table` does. If a column is missing, the error says how the user can name it."""
    try:
        return read_table(file, required, optional)
    except NoHeader as error:
        raise NoHeader(f"{error} Name other columns with --path-column and --label-column.") from None
