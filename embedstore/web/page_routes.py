"""Defines the routes that the scripts of the browse and review pages call."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from flask import Blueprint, Response, abort, request, stream_with_context

from embedstore.tables.writing import encode_records, jsonable
from embedstore.web import request_params, visitor
from embedstore.web.filters import OPERATORS
from embedstore.web.labels import parse_changes
from embedstore.web.site import Site

PAGE_SIZE = 60  # The images that the browse page loads at a time.
MAX_POSITION = 1 << 40  # Bounds `start` and `count`, far beyond the size of any store.


def browse_routes(site: Site) -> Blueprint:
    """Returns the routes that only read the store."""
    routes = Blueprint("browse", __name__)

    @routes.get("/about")
    def about() -> Any:
        classes = site.index.class_names if site.index else {}
        columns = visitor.visible_columns(site.collection.filterable_columns(site.store.now()))
        return {
            "name": site.store.root.rpartition("/")[2],
            "classes": [(class_id, name.partition("|")[0]) for class_id, name in classes.items()],
            "columns": columns[1:],  # The first is `prediction`, which has a menu to itself.
            "operators": OPERATORS,
            "read_only": not visitor.may_write(site),
        }

    @routes.post("/rows")
    def rows() -> Any:
        start = request_params.number("start", default=0, minimum=0, maximum=MAX_POSITION)
        cards = _page_of_cards(site, start)
        return {"rows": jsonable(cards), "more": len(cards) == PAGE_SIZE}

    @routes.post("/selection.csv")
    def selection() -> Response:
        count = request_params.number("count", default=PAGE_SIZE, minimum=1, maximum=MAX_POSITION)
        tables = (visitor.visible(site.collection.as_exported(rows)) for rows in _selected_rows(site, count))
        first = next(tables)  # Made before the response starts, so that a bad filter can still be refused.
        return Response(stream_with_context(encode_records(".csv", chain([first], tables))), mimetype="text/csv")

    @routes.get("/pictures/<any('240', '900'):side>")
    def picture(side: str) -> Response:
        uri = request.args.get("uri", "")
        if not site.pictures.is_known(uri):
            site.pictures.prefetch(request_params.stored_image(site, uri))
        jpeg = site.pictures.jpeg(uri, int(side))
        if not jpeg:
            abort(404, "That image can no longer be read.")
        return Response(jpeg, mimetype="image/jpeg", headers={"Cache-Control": "private, max-age=60"})

    return routes


def labelling_routes(site: Site) -> Blueprint:
    """Returns the routes that save labels and choose images to review. A read-only server refuses them."""
    routes = Blueprint("labelling", __name__)

    @routes.before_request
    def require_writable() -> None:
        visitor.require_writable(site)

    @routes.post("/labels")
    def labels() -> Any:
        return site.labels.set(parse_changes(request.get_json()))

    @routes.post("/<any(suggested, suspects, status):view>")
    def screen(view: str) -> Any:
        session = site.session()
        session.skip(request_params.strings("skipped"))
        if view == "suggested":
            cards = session.suggested()
        elif view == "suspects":
            cards = session.suspects()
        else:
            cards = []
        session.refine()  # brings the status up to date
        site.pictures.prefetch(site.collection.find("uri", [card.uri for card in cards]))
        return {"cards": cards, "status": session.status}

    return routes


def _page_of_cards(site: Site, start: int) -> list[dict[str, Any]]:
    """Returns one page of images: the hits if the request has a query, and else the rows in the store's order."""
    if ranked := _ranked_rows(site, start, PAGE_SIZE):
        rows, hits = ranked
    else:
        rows = site.collection.page(request_params.filters(site), start, PAGE_SIZE)
        hits = None
    site.pictures.prefetch(rows)
    cards: list[dict[str, Any]] = visitor.visible(site.collection.as_exported(rows, with_details=True)).to_pylist()
    if hits is not None:
        for card, hit in zip(cards, hits.to_pylist(), strict=False):
            card["score"] = round(hit["score"], 3)
            card["box"] = hit.get("box")
            card["query"] = hit["probability"]  # The card's `probability` is that of its class.
    return cards


def _selected_rows(site: Site, count: int) -> Iterable[pa.Table]:
    """Returns the best `count` hits if the request has a query, and else every row that passes its filters."""
    if ranked := _ranked_rows(site, 0, count):
        rows, _ = ranked
        return [rows]
    return site.collection.scan(request_params.filters(site))


def _ranked_rows(site: Site, start: int, count: int) -> tuple[pa.Table, pa.Table] | None:
    """Searches, and returns the store's rows for a range of hits along with those hits. None if there is no query.

    A hit that has left the store since the search is dropped.
    """
    with request_params.model_slot():
        hits = request_params.run_search(site, min(start + count, request_params.MAX_HITS))
    if hits is None:
        return None
    rows = site.collection.find("uri", hits["uri"][start:].to_pylist())
    hits = hits.filter(pc.is_in(hits["uri"], rows["uri"]))
    return rows.take(pc.index_in(hits["uri"], rows["uri"])), hits
