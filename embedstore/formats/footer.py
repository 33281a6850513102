"""What every Parquet file of ours says about itself: its kind, its format version and its vector space."""

from dataclasses import dataclass

import pyarrow as pa

from embedstore.errors import Damaged, EmbedstoreError, SpaceMismatch

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Space:
    """Vectors can be compared if, and only if, they have the same `id`. The rest says how to make more of them."""

    id: str
    model: str
    revision: str | None
    dimension: int

    def __str__(self) -> str:
        return f"{self.model} ({self.id[:12]})"

    def require(self, other: "Space", *, ours: str, theirs: str, fix: str) -> None:
        if self.id != other.id:
            raise SpaceMismatch(f"{ours} holds vectors of the model {self}, but {theirs} is {other}. {fix}")


def check_version(version: int, location: str) -> None:
    if version > FORMAT_VERSION:
        raise EmbedstoreError(
            f"{location} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade embedstore."
        )


def write_footer(kind: str, space: Space, **more: str) -> dict[str, str]:
    return {
        "kind": kind,
        "format_version": str(FORMAT_VERSION),
        "space_id": space.id,
        "model": space.model,
        "revision": space.revision or "",
        "dimension": str(space.dimension),
        **more,
    }


def read_footer(schema: pa.Schema, kind: str, location: str) -> tuple[Space, dict[str, str]]:
    """The file's space and all its footer's fields, once it is known to be a `kind` that this release can read."""
    fields = {key.decode(): value.decode(errors="replace") for key, value in (schema.metadata or {}).items()}
    if (version := fields.get("format_version", "")).isdecimal():
        check_version(int(version), location)
    if fields.get("kind") != kind:
        raise Damaged(location, f"its footer is not that of an embedstore {kind} file")
    return Space(fields["space_id"], fields["model"], fields["revision"] or None, int(fields["dimension"])), fields
