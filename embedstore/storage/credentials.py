"""Web addresses without their credentials, which are sent but never stored or printed."""

import re

# By the parameters that show a link to be signed: those that its signature is made of.
SIGNATURES = (
    ({"x-amz-signature"}, r"x-amz-.*|x-id"),  # S3
    ({"x-goog-signature"}, r"x-goog-.*"),  # Google Cloud Storage
    ({"signature", "awsaccesskeyid"}, r"signature|awsaccesskeyid|expires|x-amz-.*"),
    ({"signature", "googleaccessid"}, r"signature|googleaccessid|expires"),
    ({"signature", "key-pair-id"}, r"signature|key-pair-id|expires|policy|hash-algorithm"),  # CloudFront
    ({"sig", "sv"}, r"sig|s(v|e|t|p|r|pr|ip|i|s|rt|dd|es|k\w+|aoid|uoid|cid|duoid)|rsc[cdelt]"),  # Azure
)
MAY_BE_SECRET = r"(?i)^https?://([^/?#]*@|.*[?&](x-amz-|x-goog-)?sig(nature)?=)"
_may_be_secret = re.compile(MAY_BE_SECRET).match


def without_credentials(link: str) -> str:
    """The same for every signing of one address. Any other text is left as it is."""
    if not _may_be_secret(link):
        return link
    link, mark, member = re.sub(r"(?<=://)[^/?#]*@", "", link, count=1).partition("#")
    address, _, query = link.partition("?")
    pairs = [(pair.partition("=")[0].lower(), pair) for pair in query.split("&") if pair]
    for shown_by, parts in SIGNATURES:
        if shown_by <= {name for name, _ in pairs}:
            pairs = [(name, pair) for name, pair in pairs if not re.fullmatch(f"{parts}|response-.*", name)]
    return address + "?" * bool(pairs) + "&".join(pair for _, pair in pairs) + mark + member


def redacted(text: str) -> str:
    return re.sub(r"(?i)https?://[^\s'\"]+", lambda link: without_credentials(link[0]), text)
