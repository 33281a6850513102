"""The application: the routes of the two pages, the API, and how a refusal is worded."""

from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from cheroot.errors import MaxSizeExceeded
from flask import Flask, Response, abort, request
from werkzeug.exceptions import HTTPException

from embedstore.errors import EmbedstoreError, first_line
from embedstore.formats.outputs import WouldOverwrite
from embedstore.tables.writing import as_records, jsonable
from embedstore.web import request_params
from embedstore.web.api import api
from embedstore.web.filters import OPERATORS
from embedstore.web.labels import Conflict, changes_of
from embedstore.web.server import MOST_BYTES
from embedstore.web.site import Site

PAGE = 60
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def application(site: Site, home: str) -> Flask:
    app, collection = Flask(__name__), site.collection
    app.config.update(MAX_CONTENT_LENGTH=MOST_BYTES)
    app.json.sort_keys = False  # type: ignore[attr-defined]
    app.register_blueprint(api(site))

    @app.get("/")
    @app.get("/<any(browse, review):view>")
    def page(view: str = home) -> Response:
        return app.send_static_file(f"{view}.html")

    @app.get("/about")
    def about() -> Any:
        classes = site.index.class_names if site.index else {}
        return {
            "name": site.store.root.rpartition("/")[2],
            "classes": [(key, name.partition("|")[0]) for key, name in classes.items()],
            "columns": collection.filterable(site.store.now())[1:],
            "operators": OPERATORS,
            "read_only": site.read_only,
        }

    def ranked(start: int, count: int) -> tuple[pa.Table, pa.Table] | None:
        """The rows of those hits that are still in the store, and the hits."""
        with request_params.turn():
            if (hits := request_params.hits(site, min(start + count, request_params.MOST_HITS))) is None:
                return None
        rows = collection.find("uri", hits["uri"][start:].to_pylist())
        hits = hits.filter(pc.is_in(hits["uri"], rows["uri"]))
        return rows.take(pc.index_in(hits["uri"], rows["uri"])), hits

    @app.post("/rows")
    def rows() -> Any:
        start = request_params.number("start", 0, 0, 1 << 40)
        found, hits = ranked(start, PAGE) or (collection.page(request_params.filters(site), start, PAGE), None)
        site.pictures.expect(found)
        cards = collection.delivered(found, everything=True).to_pylist()
        for card, hit in zip(cards, hits.to_pylist() if hits else [], strict=False):
            card |= {"score": round(hit["score"], 3), "box": hit.get("box"), "query": hit["probability"]}
        return {"rows": jsonable(cards), "more": len(cards) == PAGE}

    @app.post("/selection.csv")
    def selection() -> Response:
        found = ranked(0, request_params.number("count", PAGE, 1, 1 << 40))
        tables = map(collection.delivered, found[:1] if found else collection.everything(request_params.filters(site)))
        return Response(as_records(".csv", chain([next(tables)], tables)), mimetype="text/csv")

    @app.get("/pictures/<any('240', '900'):side>")
    def picture(side: str) -> Response:
        if not site.pictures.knows(uri := request.args.get("uri", "")):
            site.pictures.expect(collection.find("uri", [uri]) or abort(404, "That image is not in the store."))
        jpeg = site.pictures.jpeg(uri, int(side)) or abort(404, "That image can no longer be read.")
        return Response(jpeg, mimetype="image/jpeg", headers={"Cache-Control": "private, max-age=60"})

    def may_label() -> None:
        if site.read_only:
            abort(403, "This server is read-only.")

    @app.post("/labels")
    def labels() -> Any:
        may_label()
        return site.labels.set(changes_of(request.get_json()))

    @app.post("/<any(suggested, suspects, status):view>")
    def screen(view: str) -> Any:
        may_label()
        session, skipped = site.session(), request_params.value("skipped") or []
        session.skip([each for each in skipped if isinstance(each, str)] if isinstance(skipped, list) else [])
        cards = session.suggested() if view == "suggested" else session.suspects() if view == "suspects" else []
        session.refined()
        site.pictures.expect(collection.find("uri", [card.uri for card in cards]))
        return {"cards": cards, "status": session.status}

    @app.errorhandler(HTTPException)
    def refused(error: HTTPException) -> Any:
        headers = [each for each in error.get_headers() if each[0] != "Content-Type"]
        return {"error": error.description}, error.code, headers

    @app.errorhandler(EmbedstoreError)
    @app.errorhandler(UnicodeError)
    @app.errorhandler(RecursionError)  # from JSON that is nested too deep
    def mistaken(error: Exception) -> Any:
        return {"error": first_line(error)}, 400

    @app.errorhandler(WouldOverwrite)
    def occupied(error: WouldOverwrite) -> Any:
        return {"error": f"{error.cause} Move it away, and reload this page."}, 409

    @app.errorhandler(MaxSizeExceeded)  # a body in chunks, whose length was not known before
    def too_large(_: Exception) -> Any:
        return {"error": f"A body can have at most {MOST_BYTES >> 20} MB."}, 413

    @app.errorhandler(Conflict)
    def conflicting(error: Conflict) -> Any:
        return {"error": str(error), "labels": error.labels}, 409

    @app.after_request
    def guarded(response: Response) -> Response:
        response.headers.update(HEADERS)
        return response

    return app
