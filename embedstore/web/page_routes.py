"""Defines the routes that serve pictures, and those that the script of the review page calls."""

from typing import Any

from flask import Blueprint, Response, abort, request

from embedstore.errors import IF_MOVED
from embedstore.web import request_params, visitor
from embedstore.web.labels import parse_changes
from embedstore.web.site import Site


def picture_routes(site: Site) -> Blueprint:
    """Returns the route that renders a stored image, for both pages."""
    routes = Blueprint("pictures", __name__)

    @routes.get("/pictures/<any('240', '900'):side>")
    def picture(side: str) -> Response:
        uri = request.args.get("uri", "")
        if not site.pictures.is_known(uri):
            site.pictures.prefetch(request_params.stored_image(site, uri))
        jpeg = site.pictures.jpeg(uri, int(side))
        if not jpeg:
            abort(404, f"That image can no longer be read. {IF_MOVED}.")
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
