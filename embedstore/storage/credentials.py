"""Removes credentials from web addresses. Credentials are sent to the server, but never stored or printed."""

import re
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

# A quick first test, which matches a link that has `user:password@` or a parameter that could be a signature.
CREDENTIALS_PATTERN = r"(?i)^https?://([^/?#]*@|.*[?&](x-amz-|x-goog-)?sig(nature)?=)"
_may_be_secret = re.compile(CREDENTIALS_PATTERN).match

_USER_AND_PASSWORD = re.compile(r"(?<=://)[^/?#]*@")
_LINK_IN_TEXT = re.compile(r"(?i)https?://[^\s'\"]+")


def without_credentials(link: str) -> str:
    """Returns a link without its password and signature, so that every signing of one address gives the same text.

    Text that is not such a link is returned as it is.
    """
    if not _may_be_secret(link):
        return link
    link = _USER_AND_PASSWORD.sub("", link, count=1)
    link, hash_sign, member = link.partition("#")  # `member` names a file inside an archive
    address, _, query = link.partition("?")
    if query := _without_signature(query):
        address += f"?{query}"
    return address + hash_sign + member


def redacted(text: str) -> str:
    """Returns a message with the credentials removed from every link in it."""
    return _LINK_IN_TEXT.sub(lambda match: without_credentials(match[0]), text)


def _without_signature(query: str) -> str:
    """Drops the parameters of a signature from a query string. The others keep their order and spelling."""
    fields = [field for field in query.split("&") if field]  # each is `name=value`
    named_fields = [(field.partition("=")[0].lower(), field) for field in fields]
    for scheme in SIGNING_SCHEMES:
        names = {name for name, _ in named_fields}
        if scheme.markers.issubset(names):
            signed = f"{scheme.parameters}|response-.*"
            named_fields = [(name, field) for name, field in named_fields if not re.fullmatch(signed, name)]
    return "&".join(field for _, field in named_fields)
