"""Assembles the Flask application from its routes, and turns errors into JSON responses."""

from typing import Any

from cheroot.errors import MaxSizeExceeded
from flask import Flask, Response
from werkzeug.exceptions import HTTPException

from embedstore.errors import EmbedstoreError, first_line
from embedstore.formats.outputs import WouldOverwrite
from embedstore.web.api import api_routes
from embedstore.web.labels import LabelConflict
from embedstore.web.page_routes import browse_routes, labelling_routes
from embedstore.web.server import MAX_BODY_BYTES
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
    app.config.update(MAX_CONTENT_LENGTH=MAX_BODY_BYTES)
    app.json.sort_keys = False  # type: ignore[attr-defined]
    app.register_blueprint(api_routes(site))
    app.register_blueprint(browse_routes(site))
    app.register_blueprint(labelling_routes(site))
    _register_error_handlers(app)

    @app.get("/")
    @app.get("/<any(browse, review):view>")
    def page(view: str = home) -> Response:
        return app.send_static_file(f"{view}.html")

    @app.after_request
    def add_security_headers(response: Response) -> Response:
        response.headers.update(SECURITY_HEADERS)
        return response

    return app


def _register_error_handlers(app: Flask) -> None:
    """Makes every refusal a JSON object whose `error` says what went wrong."""

    @app.errorhandler(HTTPException)
    def http_error(error: HTTPException) -> Any:
        headers = [(name, value) for name, value in error.get_headers() if name != "Content-Type"]
        return {"error": error.description}, error.code, headers

    @app.errorhandler(EmbedstoreError)
    @app.errorhandler(UnicodeError)
    @app.errorhandler(RecursionError)  # from JSON that is nested too deep
    def bad_request(error: Exception) -> Any:
        return {"error": first_line(error)}, 400

    @app.errorhandler(WouldOverwrite)
    def output_exists(error: WouldOverwrite) -> Any:
        return {"error": f"{error.cause} Move it away, and reload this page."}, 409

    @app.errorhandler(MaxSizeExceeded)  # a body in chunks, whose length was not known before
    def body_too_large(_: Exception) -> Any:
        return {"error": f"A body can have at most {MAX_BODY_BYTES >> 20} MB."}, 413

    @app.errorhandler(LabelConflict)
    def label_conflict(error: LabelConflict) -> Any:
        return {"error": str(error), "labels": error.labels}, 409
