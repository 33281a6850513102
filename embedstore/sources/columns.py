"""What the columns of a label file, a manifest or a data set are called."""

from dataclasses import dataclass

from embedstore.files.tables import Column

ADDRESSES = ("uri", "path", "file_name", "url", "image_url", "filepath", "file_path", "image_path")
# These may hold a file's name without its folder.
BARE_NAMES = ("filename", "image", "image_name", "image_id", "id")


@dataclass(frozen=True)
class Columns:
    """The names that the user gave. Where there is none, the usual ones are looked for."""

    path: str | None = None
    label: str | None = None
    image: str | None = None

    @property
    def addresses(self) -> Column:
        return (self.path,) if self.path else ADDRESSES

    @property
    def names(self) -> Column:
        return (self.path,) if self.path else ADDRESSES + BARE_NAMES

    @property
    def labels(self) -> Column:
        return (self.label or "label",)


USUAL = Columns()
