"""Removes credentials from web addresses. Credentials are sent to the server, but never stored or printed.

A signature only ever grants access, but a token may also be what picks the image, as in `/download?token=...`. Where
that may be so, a digest of the token takes its place. It keeps the links apart, and gives no access.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple


class SigningScheme(NamedTuple):
    """Describes how one service signs a link. All names of query parameters are in lower case."""

    markers: set[str]  # a link that has all of these parameters is signed this way
    parameters: str  # a pattern for every parameter that is part of the signature


SIGNING_SCHEMES = (
    # S3
    SigningScheme({"x-amz-signature"}, r"x-amz-.*|x-id"),
    # Google Cloud Storage
    SigningScheme({"x-goog-signature"}, r"x-goog-.*"),
    # S3, with version 2 signatures
    SigningScheme({"signature", "awsaccesskeyid"}, r"signature|awsaccesskeyid|expires|x-amz-.*"),
    # Google Cloud Storage, with version 2 signatures
    SigningScheme({"signature", "googleaccessid"}, r"signature|googleaccessid|expires"),
    # CloudFront
    SigningScheme({"signature", "key-pair-id"}, r"signature|key-pair-id|expires|policy|hash-algorithm"),
    # Azure
    SigningScheme({"sig", "sv"}, r"sig|s(v|e|t|p|r|pr|ip|i|s|rt|dd|es|k\w+|aoid|uoid|cid|duoid)|rsc[cdelt]"),
)

# The names of parameters that plainly hold a token or a key. A `page_token` does not, and a `key` often names a file.
_TOKEN_KINDS = "access|api|app|auth|bearer|client|download|id|jwt|oauth|private|refresh|secret|security|session|user"
_KEY_KINDS = "access|api|app|auth|client|consumer|developer|license|private|secret|subscription"
TOKEN_NAMES = (
    rf"(?:[\w-]*[-_]|x)?(?:(?:{_TOKEN_KINDS})[-_]?token|(?:{_KEY_KINDS})[-_]?key)"
    r"|_*token_*|auth|authorization|bearer|jwt|tempauth|credentials?|(?:j|php)?sess(?:ion)?[-_]?id|oauth_signature"
)
GOOGLE_API_KEY = "key=AIza"

# These never get a digest, because a short password can be guessed from one.
PASSWORD_NAMES = r"password|passwd|pwd|(?:(?:api|app|client|consumer)[-_]?)?secret"

DIGEST_PARAMETER = "link_digest"
DIGEST_LENGTH = 16  # in hex digits

# A quick first test, which matches a link that has `user:password@` or a parameter that could be a credential.
_SECRET_NAMES = f"(x-amz-|x-goog-)?sig(nature)?|{TOKEN_NAMES}|{PASSWORD_NAMES}"
CREDENTIALS_PATTERN = rf"(?i)^https?://([^/?#]*@|.*[?&](({_SECRET_NAMES})=|{GOOGLE_API_KEY}))"
_may_be_secret = re.compile(CREDENTIALS_PATTERN).match
_is_token = re.compile(f"(?i)(?:{TOKEN_NAMES})=|{GOOGLE_API_KEY}").match
_is_password = re.compile(f"(?i)(?:{PASSWORD_NAMES})=").match

_USER_AND_PASSWORD = re.compile(r"(?<=://)[^/?#]*@")
_LINK_IN_TEXT = re.compile(r"(?i)https?://[^\s'\"]+")
_DIGEST = re.compile(rf"[?&]{DIGEST_PARAMETER}=[0-9a-f]{{{DIGEST_LENGTH}}}(?=#|$)")

# The signs that a link names its image without the help of a token.
_FILE_SUFFIX = re.compile(r"(?i)\.(?!(php|as[hp]x?|axd|jsp|f?cgi|cfm|do|action|pl|py|html?)$)\w+$")
_API_VERSION = re.compile(r"(?i)v\d+\w*|v?\d+\.\d+")
_NAMING_PARAMETER = re.compile(r"(?i)(.*[-_]|file|image|photo)?(id|uuid|file|name|path|url|src)=")


def without_credentials(link: str) -> str:
    """Returns a link without its password, signature and tokens, so that every signing of it gives the same text.

    If nothing but its tokens can name the image, the link gets their digest. Any other text is returned as it is.
    """
    if not _may_be_secret(link):
        return link
    link = _USER_AND_PASSWORD.sub("", link, count=1)
    address, fields, member = _split(link)
    fields = _without_signature(fields)
    public_fields = [field for field in fields if not _is_token(field) and not _is_password(field)]
    if not _names_a_file(address, public_fields):
        public_fields += _digest_fields(fields)
    return _joined(address, public_fields, member)


def with_digest(link: str) -> str:
    """Adds the digest of a link's tokens to it, which `without_credentials` keeps and no server is sent."""
    if not _may_be_secret(link):
        return link
    address, fields, member = _split(link)
    digest_fields = _digest_fields(_without_signature(fields))
    if not digest_fields:
        return link
    return _joined(address, fields + digest_fields, member)


def without_digest(link: str) -> str:
    """Returns a link as its server knows it."""
    return _DIGEST.sub("", link, count=1)


def ambiguous_uris(links: Iterable[str]) -> set[str]:
    """Returns the uris that links with different tokens would share. `told_apart` keeps such links apart."""
    distinct_by_uri = defaultdict(set)
    for link in links:
        if _may_be_secret(link):
            distinct_by_uri[without_credentials(link)].add(without_credentials(with_digest(link)))
    return {uri.partition("#")[0] for uri, distinct in distinct_by_uri.items() if len(distinct) > 1}


def told_apart(link: str, ambiguous: set[str]) -> str:
    """Returns a link with the digest of its tokens if its uri, or that of its archive, is among `ambiguous`."""
    uri, _, _ = without_credentials(link).partition("#")
    return with_digest(link) if uri in ambiguous else link


def redacted(text: str) -> str:
    """Returns a message with the credentials removed from every link in it."""
    return _LINK_IN_TEXT.sub(lambda match: without_credentials(match[0]), text)


def _split(link: str) -> tuple[str, list[str], str]:
    """Returns a link's address, its `name=value` fields, and the `#member` that names a file inside an archive."""
    link, hash_sign, member = link.partition("#")
    address, _, query = link.partition("?")
    fields = [field for field in query.split("&") if field]
    return address, fields, hash_sign + member


def _joined(address: str, fields: list[str], member: str) -> str:
    """Puts together what `_split` took apart."""
    if not fields:
        return address + member
    return f"{address}?{'&'.join(fields)}{member}"


def _names_a_file(address: str, fields: list[str]) -> bool:
    """Returns whether a link has a file's name, a number in its path, or a parameter such as `id`."""
    segments = address.split("/")[3:]  # after the host
    if segments and _FILE_SUFFIX.search(segments[-1]):
        return True
    if any(re.search(r"\d", segment) and not _API_VERSION.fullmatch(segment) for segment in segments):
        return True
    return any(_NAMING_PARAMETER.match(field) for field in fields)


def _digest_fields(fields: list[str]) -> list[str]:
    """Returns the one field that stands for the tokens among these, or none if there is no token or a digest."""
    tokens = sorted(filter(_is_token, fields))
    has_digest = any(field.startswith(f"{DIGEST_PARAMETER}=") for field in fields)
    if has_digest or not tokens:
        return []
    digest = hashlib.sha256("&".join(tokens).encode()).hexdigest()
    return [f"{DIGEST_PARAMETER}={digest[:DIGEST_LENGTH]}"]


def _without_signature(fields: list[str]) -> list[str]:
    """Drops the parameters of a signature. The others keep their order and spelling."""
    named_fields = [(field.partition("=")[0].lower(), field) for field in fields]
    for scheme in SIGNING_SCHEMES:
        names = {name for name, _ in named_fields}
        if scheme.markers.issubset(names):
            signed = f"{scheme.parameters}|response-.*"
            named_fields = [(name, field) for name, field in named_fields if not re.fullmatch(signed, name)]
    return [field for _, field in named_fields]
