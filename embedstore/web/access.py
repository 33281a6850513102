"""Works out who sent a request, from the secret that it carries.

There are four ways in. A program sends the token in a header. A browser opens the printed address, whose `key` is
exchanged for a cookie. A Share link has `view_key` in its path, and keeps it there: so it can be bookmarked and passed
on, and an owner who opens it sees just what a colleague will.
"""

import hashlib
import hmac
import re
from collections.abc import Iterable
from urllib.parse import urlsplit
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment
from wsgiref.util import shift_path_info

from flask import Flask, redirect, request
from werkzeug import Request, Response
from werkzeug.datastructures import WWWAuthenticate
from werkzeug.exceptions import Forbidden, Unauthorized
from werkzeug.middleware.proxy_fix import ProxyFix

from embedstore.web.visitor import ROLE, Role

PAGES = ("", "/", "/browse", "/review")  # The paths that a browser shows in its address bar.
STRETCH_ROUNDS = 100_000  # So that guessing a weak token from a Share link is slow.
REFUSAL = "The token is missing or wrong. Open the address that the server printed, or ask for a new link."
OTHER_SITE = "This request came from another site's page."


class Access:
    """Holds a server's secrets. All follow from its token, and none that is derived gives the token away."""

    def __init__(self, token: str) -> None:
        self._token = token.encode()
        stretched = hashlib.pbkdf2_hmac("sha256", self._token, b"embedstore", STRETCH_ROUNDS)

        def derive(purpose: bytes) -> str:
            return hmac.new(stretched, purpose, "sha256").hexdigest()[:32]

        # A token that is short, or that cannot stand in a path, is replaced there.
        self.key = token if re.fullmatch(r"[\w-]{16,}", token, re.ASCII) else derive(b"key")
        self.view_key = f"view-{derive(b'view')}"
        # Browsers share cookies between the ports of a host, so each server's cookie has a name of its own.
        self._cookie_name = f"embedstore-{derive(b'name')[:8]}"
        self._cookie = derive(b"cookie")

    def guard(self, app: Flask) -> "Guarded":
        """Makes the application refuse strangers, and adds the route that gives the Share link."""
        app.before_request_funcs.setdefault(None, []).insert(0, self._admit)  # before anything reads the body
        app.add_url_rule("/share", "share", lambda: {"url": self._share_link()}, methods=["GET", "POST"])
        return Guarded(self, ProxyFix(app, x_for=0, x_proto=1))

    def role_of(self, environ: WSGIEnvironment) -> Role:
        """Returns what a request's secret allows. A key in the path wins over a header, and that over the cookie."""
        secret = _first_component(environ).encode("latin-1")
        if hmac.compare_digest(secret, self.view_key.encode()):
            return Role.VIEWER
        if hmac.compare_digest(secret, self.key.encode()):
            return Role.OWNER

        scheme, _, bearer = environ.get("HTTP_AUTHORIZATION", "").encode("latin-1").partition(b" ")
        if scheme.lower() == b"bearer" and hmac.compare_digest(bearer.strip(), self._token):
            return Role.OWNER
        cookie = Request(environ, populate_request=False).cookies.get(self._cookie_name, "")
        if hmac.compare_digest(cookie.encode(), self._cookie.encode()):
            return Role.OWNER
        return Role.STRANGER

    def _admit(self) -> Response | None:
        """Runs before each request. Refuses it, answers it with a redirect, or returns None to let it through."""
        if request.environ[ROLE] is Role.STRANGER:
            if request.path == "/health":
                return None
            raise Unauthorized(REFUSAL, www_authenticate=WWWAuthenticate("Bearer"))

        key = request.script_root.removeprefix("/")
        path = request.environ["PATH_INFO"]
        if key == self.key and path in PAGES and request.method == "GET":
            return self._exchange_for_cookie(path)
        if key == self.view_key and not path:
            return _redirect_keeping_query(f"{key}/")

        relies_on_cookie = not key and request.headers.get("Authorization", "")[:6].lower() != "bearer"
        if relies_on_cookie and request.method not in ("GET", "HEAD") and _is_from_another_site():
            raise Forbidden(OTHER_SITE)
        return None

    def _exchange_for_cookie(self, path: str) -> Response:
        """Sends the browser to the same page without the key, and gives it the cookie."""
        response = _redirect_keeping_query(f"..{path}" if path else "./")
        response.set_cookie(self._cookie_name, self._cookie, secure=request.is_secure, httponly=True, samesite="Lax")
        return response

    def _share_link(self) -> str:
        """Returns the address for viewing only. It is relative, since a proxy may have changed the rest."""
        up = "../" if request.script_root else ""
        return f"{up}{self.view_key}/browse"


class Guarded:
    """A WSGI application that notes each request's role, and takes a key out of its path."""

    def __init__(self, access: Access, app: WSGIApplication) -> None:
        self.access = access
        self._app = app

    def __call__(self, environ: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        role = self.access.role_of(environ)
        environ[ROLE] = role
        if role is not Role.STRANGER and _first_component(environ) in (self.access.key, self.access.view_key):
            shift_path_info(environ)
        return self._app(environ, respond)


def _first_component(environ: WSGIEnvironment) -> str:
    """Returns the first part of a request's path, which may be a key."""
    path: str = environ.get("PATH_INFO", "")
    return path[1:].partition("/")[0]


def _redirect_keeping_query(location: str) -> Response:
    """Redirects to a relative address, which keeps the scheme, host and prefix that the browser used."""
    if request.query_string:
        location += "?" + request.query_string.decode("latin-1")
    response = redirect(location, 303)
    response.cache_control.no_store = True
    return response


def _is_from_another_site() -> bool:
    """Says whether a browser sent this request for another origin's page. SameSite does not tell ports apart."""
    if fetch_site := request.headers.get("Sec-Fetch-Site"):  # sent only over HTTPS and to localhost
        return fetch_site not in ("same-origin", "none")
    origin = request.headers.get("Origin")
    if origin is None:
        return False
    return urlsplit(origin).netloc not in (request.host, request.headers.get("X-Forwarded-Host"))
