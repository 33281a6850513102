"""The footer of every Parquet file that embedstore writes: its kind, its format version and its vector space."""

from dataclasses import dataclass

import pyarrow as pa

from embedstore.errors import Damaged, EmbedstoreError, SpaceMismatch

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Space:
    """A vector space. Vectors can be compared if, and only if, their spaces have the same `id`.

    The other fields say how to make more vectors of this space.
    """

    id: str
    model: str
    revision: str | None
    dimension: int

    def __str__(self) -> str:
        return f"{self.model} ({self.id[:12]})"

    def require(self, other: "Space", *, ours: str, theirs: str, fix: str) -> None:
        """Raises SpaceMismatch unless `other` is this space. `ours` and `theirs` name the two in the message."""
        if self.id != other.id:
            raise SpaceMismatch(f"{ours} holds vectors of the model {self}, but {theirs} is {other}. {fix}")


def check_version(version: int, location: str) -> None:
    """Refuses a format that is newer than this release."""
    if version > FORMAT_VERSION:
        raise EmbedstoreError(
            f"{location} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade embedstore."
        )


def write_footer(kind: str, space: Space, **extra_fields: str) -> dict[str, str]:
    """Returns the footer for a file of this kind."""
    return {
        "kind": kind,
        "format_version": str(FORMAT_VERSION),
        "space_id": space.id,
        "model": space.model,
        "revision": space.revision or "",
        "dimension": str(space.dimension),
        **extra_fields,
    }


def read_footer(schema: pa.Schema, kind: str, location: str) -> tuple[Space, dict[str, str]]:
    """Returns a file's space and all the fields of its footer. Refuses another kind of file, or a newer format."""
    metadata = schema.metadata or {}
    fields = {key.decode(): value.decode(errors="replace") for key, value in metadata.items()}
    version = fields.get("format_version", "")
    if version.isdecimal():
        check_version(int(version), location)
    if fields.get("kind") != kind:
        raise Damaged(location, f"its footer is not that of an embedstore {kind} file")
    space = Space(fields["space_id"], fields["model"], fields["revision"] or None, int(fields["dimension"]))
    return space, fields
