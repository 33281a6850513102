"""The `version` of an image at a web address, which is known only once it has been downloaded.

It is UNVERSIONED, then a space and the address that the link redirected to, if any, and then a tab and the server's
validator, if any. A listing gives only UNVERSIONED, so that listing a manifest asks no server.
"""

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.formats.store.fragments import file_version
from embedstore.sources.items import UNVERSIONED
from embedstore.storage.http_response import Revision


def link_version(revision: Revision) -> str:
    """Returns the version to store for a download."""
    version = UNVERSIONED
    if revision.redirected_to:
        version += f" {revision.redirected_to}"
    if revision.validator:
        version += f"\t{revision.validator}"
    return version


def revision_in(version: str) -> Revision:
    """Returns what a stored version says of its download."""
    address, _, validator = file_version(version).partition("\t")
    redirected_to = address.partition(" ")[2]
    return Revision(redirected_to or None, validator or None)


def without_validators(versions: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns the versions with only what they say of redirects."""
    return pc.replace_substring_regex(versions, "\t.*", "")
