"""Finds the storage that serves an address. To add a scheme, write one module and name its class in `SCHEMES`."""

import functools
import os
import pkgutil
import re
from collections.abc import Callable, Sequence

from embedstore.errors import EmbedstoreError
from embedstore.storage.disk import Disk
from embedstore.storage.interface import A, B, Storage

Location = str | os.PathLike[str]

# The `module:Class` for each scheme. It is imported when first used, because botocore alone takes half a second.
SCHEMES = {
    "s3": "s3:Bucket",
    "http": "http:Web",
    "https": "http:Web",
    "hf": "hub:Hub",
    "gs": "remote:Remote",
    "az": "remote:Remote",
}
SCHEME_PATTERN = re.compile(r"(\w+)://")


def scheme_of(uri: str) -> str:
    """Returns the scheme of an address in lower case, or "" for a local path."""
    if match := SCHEME_PATTERN.match(uri):
        return match[1].lower()
    return ""


def is_link(uri: str) -> bool:
    """Returns whether an address is one on the web."""
    return scheme_of(uri) in ("http", "https")


def storage_for(uri: str) -> Storage:
    """Returns the storage that serves a path or an address."""
    scheme = scheme_of(uri)
    if scheme and scheme not in SCHEMES:
        known = ", ".join(f"{name}://" for name in SCHEMES)
        raise EmbedstoreError(f"Cannot reach {uri}. Expected a local path, or an address that starts with {known}.")
    return _storage(scheme)


def absolute(location: Location) -> str:
    """Returns the canonical spelling of a location, however the user typed it."""
    text = os.fspath(location).removeprefix("file://")
    return storage_for(text).absolute(text)


def listed(locations: Location | Sequence[Location]) -> list[str]:
    """Returns one location, or several, as a list of strings."""
    if isinstance(locations, str | os.PathLike):
        return [os.fspath(locations)]
    return [os.fspath(location) for location in locations]


def request_each(request: Callable[[A], B], arguments: Sequence[A], uris: Sequence[str]) -> list[B]:
    """Calls `request` on each argument, and returns the results. The calls overlap if any of `uris` is remote."""
    for uri in uris:
        if "://" in uri and scheme_of(uri) in SCHEMES:
            return storage_for(uri).map(request, arguments)
    return _storage("").map(request, arguments)


@functools.cache
def _storage(scheme: str) -> Storage:
    """Creates the one storage of a scheme, which all callers share."""
    if not scheme:
        return Disk()
    storage_class: Callable[[str], Storage] = pkgutil.resolve_name(f"embedstore.storage.{SCHEMES[scheme]}")
    return storage_class(scheme)
