"""Assembles the Flask application from its routes, and turns errors into responses."""

from typing import Any

from flask import Flask, Response, request
from werkzeug.exceptions import HTTPException

from embedstore.errors import EmbedstoreError, first_line
from embedstore.formats.outputs import WouldOverwrite
from embedstore.web.api import api_routes
from embedstore.web.browse.routes import BrowseRoutes
from embedstore.web.error_pages import refusal
from embedstore.web.labels import LabelConflict
from embedstore.web.limits import BodyLimits
from embedstore.web.page_routes import labelling_routes, picture_routes
from embedstore.web.site import Site

SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # With no-referrer, a form would post without its Origin.
    "X-Content-Type-Options": "nosniff",
}


def application(site: Site, home: str) -> Flask:
    """Returns the application for a site. `home` is the page at its root: "browse" or "review"."""
    app = Flask(__name__)
    BodyLimits(app)
    app.json.sort_keys = False  # type: ignore[attr-defined]
    app.register_blueprint(api_routes(site))
    app.register_blueprint(BrowseRoutes(site).blueprint())
    app.register_blueprint(picture_routes(site))
    app.register_blueprint(labelling_routes(site))
    _register_error_handlers(app)

    @app.get("/")
    @app.get("/<any(browse, review):view>")
    def page(view: str = home) -> Response:
        return app.send_static_file(f"{view}.html")

    @app.after_request
    def add_security_headers(response: Response) -> Response:
        for name, value in SECURITY_HEADERS.items():
            response.headers.setdefault(name, value)  # An error page brings a policy of its own.
        return response

    return app


def _register_error_handlers(app: Flask) -> None:
    """Makes every refusal say what went wrong: as a page to a browser, and else as a JSON object's `error`."""

    @app.errorhandler(HTTPException)  # also a bug, which Flask logs and turns into a 500
    def http_error(error: HTTPException) -> Any:
        headers = [(name, value) for name, value in error.get_headers() if name != "Content-Type"]
        return refusal(request, error.code or 500, error.description or error.name, headers)

    @app.errorhandler(EmbedstoreError)
    @app.errorhandler(UnicodeError)
    @app.errorhandler(RecursionError)  # from JSON that is nested too deep
    def bad_request(error: Exception) -> Any:
        return refusal(request, 400, first_line(error))

    @app.errorhandler(WouldOverwrite)
    def output_exists(error: WouldOverwrite) -> Any:
        return refusal(request, 409, f"{error.cause} Move it away, and reload this page.")

    @app.errorhandler(LabelConflict)
    def label_conflict(error: LabelConflict) -> Any:
        return refusal(request, 409, str(error), labels=error.labels)
