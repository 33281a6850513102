"""Defines the routes for programs. `openapi.yaml` describes them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
import yaml
from flask import Blueprint, abort

from embedstore.tables.writing import jsonable
from embedstore.web import request_params
from embedstore.web.request_params import MAX_HITS
from embedstore.web.site import Site


def api_routes(site: Site) -> Blueprint:
    """Returns the routes that search, classify and tag, with the health check and the API's description."""
    routes = Blueprint("api", __name__)

    @routes.get("/health")
    def health() -> Any:
        return {"status": "ok"}

    @routes.get("/openapi.json")
    @routes.get("/api/openapi.json")
    def description() -> Any:
        return yaml.safe_load(Path(__file__).with_name("openapi.yaml").read_text())

    @routes.route("/api/search", methods=["GET", "POST"])
    def search() -> Any:
        with request_params.model_slot():
            top_k = request_params.number("top_k", default=10, minimum=1, maximum=MAX_HITS)
            hits = request_params.run_search(site, top_k)
        if hits is None:
            abort(400, "Give a text as q, or post a file named image.")
        return jsonable(hits.to_pylist())

    @routes.post("/api/classify")
    def classify() -> Any:
        return _answer_uploads(site.classifier.predict)

    @routes.post("/api/tag")
    def tag() -> Any:
        return _answer_uploads(site.classifier.tag)

    return routes


def _answer_uploads(method: Callable[..., pa.Table]) -> Any:
    """Calls a method of `Classifier` on the uploaded images, and returns its rows for a JSON response."""
    with request_params.model_slot():
        options: dict[str, float] = {}
        options["top_k"] = request_params.number("top_k", default=5, minimum=1, maximum=MAX_HITS)
        if request_params.value("min_probability") is not None:
            options["min_probability"] = request_params.number("min_probability", default=0.0, minimum=0.0, maximum=1.0)
        images = request_params.images()
        if not images:
            abort(400, "Post one or more multipart files named image.")
        return jsonable(method(images, **options).to_pylist())
