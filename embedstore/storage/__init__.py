"""Where bytes live: a local disk or an S3 bucket, behind one interface."""

import functools
import os
from collections.abc import Sequence

from embedstore.errors import EmbedstoreError
from embedstore.storage.disk import Disk
from embedstore.storage.interface import Storage

Location = str | os.PathLike[str]


def storage_for(uri: str) -> Storage:
    if uri.startswith("s3://"):
        return _bucket()
    if uri.partition("://")[0].isalnum() and "://" in uri:
        raise EmbedstoreError(f"Cannot reach {uri}. Expected a local path or s3://bucket/key.")
    return Disk()


def absolute(location: Location) -> str:
    """The one spelling of a location, however the user typed it."""
    text = os.fspath(location).removeprefix("file://")
    return storage_for(text).absolute(text)


def listed(given: Location | Sequence[Location]) -> list[str]:
    """A lone string is one name, not a list of letters."""
    return [os.fspath(each) for each in ([given] if isinstance(given, str | os.PathLike) else given)]


@functools.cache
def _bucket() -> Storage:
    from embedstore.storage.bucket import Bucket  # botocore takes half a second to import

    return Bucket()
