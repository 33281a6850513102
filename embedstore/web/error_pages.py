"""Makes the response to a refused request: a page for a person's browser, and JSON for everything else."""

import base64
import hashlib
import html
import json
from collections.abc import Iterable, Mapping
from http import HTTPStatus

from werkzeug import Request, Response

TITLES = {
    401: "This link does not open the collection",
    403: "This link does not allow that",
    404: "There is nothing here",
    500: "Something went wrong",
    503: "The server is busy",
}

# The style is in the page, because a visitor who is refused cannot load a style sheet either.
STYLE = """
html { color-scheme: light dark; }
body { display: grid; place-items: center; min-height: 90dvh; margin: 0; font: 16px/1.5 Inter, system-ui, sans-serif; }
main { max-width: 32rem; padding: 24px; overflow-wrap: anywhere; }
h1 { margin: 4px 0 8px; font-size: 24px; line-height: 1.25; }
p { margin: 0; opacity: .7; }
a { display: inline-block; margin-top: 8px; padding: 12px 0; }
"""
STYLE_HASH = base64.b64encode(hashlib.sha256(STYLE.encode()).digest()).decode()
CONTENT_SECURITY_POLICY = f"default-src 'none'; style-src 'sha256-{STYLE_HASH}'; img-src data:; frame-ancestors 'none'"

PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title} · embedstore</title>
<link rel="icon" href="data:,">
<style>{style}</style>
<main><p>embedstore · {status}</p><h1>{title}</h1><p>{message}</p>{link}</main>
</html>
"""


def refusal(
    request: Request,
    status: int,
    message: str,
    headers: Mapping[str, str] | Iterable[tuple[str, str]] | None = None,
    **json_fields: object,
) -> Response:
    """Returns an error page if the request prefers HTML, and otherwise a JSON object whose `error` is the message."""
    if request.accept_mimetypes.best_match(["application/json", "text/html"]) != "text/html":
        return Response(json.dumps({"error": message, **json_fields}), status, headers, "application/json")

    link = ""
    if status != HTTPStatus.UNAUTHORIZED:
        home = "./" + "../" * (request.path.count("/") - 1)  # relative, so that it holds behind a proxy
        link = f'<a href="{home}">Go to the collection</a>'
    title = TITLES.get(status, HTTPStatus(status).phrase)
    page = PAGE.format(title=title, style=STYLE, status=status, message=html.escape(message), link=link)
    response = Response(page, status, headers, "text/html")
    response.headers["Content-Security-Policy"] = CONTENT_SECURITY_POLICY
    return response
