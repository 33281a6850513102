"""Which storage serves an address. To add a scheme, write one module and name it in `SCHEMES`."""

import functools
import os
import pkgutil
import re
from collections.abc import Callable, Sequence

from embedstore.errors import EmbedstoreError
from embedstore.storage.disk import Disk
from embedstore.storage.interface import A, B, Storage

Location = str | os.PathLike[str]

# Each is imported when first used: botocore alone takes half a second.
SCHEMES = {
    "s3": "s3:Bucket",
    "http": "http:Web",
    "https": "http:Web",
    "hf": "hub:Hub",
    "gs": "remote:Remote",
    "az": "remote:Remote",
}
SCHEME = re.compile(r"(\w+)://")


def scheme_of(uri: str) -> str:
    """Empty for a local path."""
    return match[1].lower() if (match := SCHEME.match(uri)) else ""


def storage_for(uri: str) -> Storage:
    if (scheme := scheme_of(uri)) and scheme not in SCHEMES:
        known = ", ".join(f"{each}://" for each in SCHEMES)
        raise EmbedstoreError(f"Cannot reach {uri}. Expected a local path, or an address that starts with {known}.")
    return _storage(scheme)


def absolute(location: Location) -> str:
    """The one spelling of a location, however the user typed it."""
    text = os.fspath(location).removeprefix("file://")
    return storage_for(text).absolute(text)


def listed(given: Location | Sequence[Location]) -> list[str]:
    """A lone string is one name, not a list of letters."""
    return [os.fspath(each) for each in ([given] if isinstance(given, str | os.PathLike) else given)]


def request_each(request: Callable[[A], B], arguments: Sequence[A], uris: Sequence[str]) -> list[B]:
    """One request for each argument. They run side by side if any of `uris` is remote."""
    remote = next((uri for uri in uris if "://" in uri and scheme_of(uri) in SCHEMES), "")
    return storage_for(remote).map(request, arguments)


@functools.cache
def _storage(scheme: str) -> Storage:
    storage: Storage = pkgutil.resolve_name(f"embedstore.storage.{SCHEMES[scheme]}")(scheme) if scheme else Disk()
    return storage
