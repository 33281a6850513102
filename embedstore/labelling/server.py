"""The page's routes. All lie below a secret path, so another page in the browser can neither read nor post."""

import secrets
from typing import Any

from flask import Flask, Response, abort, request
from flask.typing import ResponseReturnValue
from werkzeug.serving import BaseWSGIServer, WSGIRequestHandler, make_server

from embedstore.errors import EmbedstoreError, first_line
from embedstore.labelling.pictures import Pictures
from embedstore.labelling.session import Session

HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class Unlogged(WSGIRequestHandler):
    def log_request(self, *_: Any, **__: Any) -> None:
        """Each line would hold the secret."""


def listen(session: Session, port: int) -> tuple[BaseWSGIServer, str]:
    """A server on loopback that has yet to be run, and the page's address."""
    token = secrets.token_urlsafe(24)
    server = make_server("127.0.0.1", port, application(session, token), threaded=True, request_handler=Unlogged)
    return server, f"http://127.0.0.1:{server.server_port}/{token}/"


def application(session: Session, token: str) -> Flask:
    app, pictures = Flask(__name__, static_url_path=f"/{token}"), Pictures()
    # The Host check stops a page whose own name has been made to resolve to this machine.
    app.config.update(TRUSTED_HOSTS=["127.0.0.1", "localhost"], MAX_CONTENT_LENGTH=1 << 20)

    @app.get(f"/{token}/")
    def page() -> Response:
        return app.send_static_file("review.html")

    @app.get(f"/{token}/classes")
    def classes() -> ResponseReturnValue:
        return list(session.classes.items())

    @app.post(f"/{token}/<any(suggested, suspects):view>")
    def batch(view: str) -> ResponseReturnValue:
        cards = session.suggested() if view == "suggested" else session.suspects()
        pictures.expect([session.uri_of(card.id) or "" for card in cards])
        return {"cards": cards, "status": session.status}

    @app.post(f"/{token}/labels")
    def labels() -> ResponseReturnValue:
        session.set_labels(given if isinstance(given := request.get_json(), dict) else abort(400))
        return {}

    @app.get(f"/{token}/images/<id>/<any('240', '900'):side>")
    def image(id: str, side: str) -> Response:
        jpeg = pictures.jpeg(session.uri_of(id) or abort(404), int(side)) or abort(404)
        return Response(jpeg, mimetype="image/jpeg", headers={"Cache-Control": "private, max-age=3600"})

    @app.errorhandler(EmbedstoreError)
    @app.errorhandler(OSError)
    def refused(error: Exception) -> ResponseReturnValue:
        return {"error": first_line(error)}, 400

    @app.after_request
    def guarded(response: Response) -> Response:
        response.headers.update(HEADERS)
        return response

    return app
