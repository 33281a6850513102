"""The routes for programs. `openapi.yaml` describes them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
import yaml
from flask import Blueprint, abort

from embedstore.tables.writing import jsonable
from embedstore.web import request_params
from embedstore.web.site import Site


def api(site: Site) -> Blueprint:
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
        with request_params.turn():
            hits = request_params.hits(site, request_params.number("top_k", 10, 1, request_params.MOST_HITS))
        return (
            abort(400, "Give a text as q, or post a file named image.") if hits is None else jsonable(hits.to_pylist())
        )

    @routes.post("/api/classify")
    def classify() -> Any:
        return answer(site.classifier.predict)

    @routes.post("/api/tag")
    def tag() -> Any:
        return answer(site.classifier.tag)

    def answer(method: Callable[..., pa.Table]) -> Any:
        with request_params.turn():
            options: dict[str, float] = {"top_k": request_params.number("top_k", 5, 1, request_params.MOST_HITS)}
            if request_params.value("min_probability") is not None:
                options["min_probability"] = request_params.number("min_probability", 0.0, 0.0, 1.0)
            images = request_params.images() or abort(400, "Post one or more multipart files named image.")
            return jsonable(method(images, **options).to_pylist())

    return routes
