"""Defines the routes that the browsing page calls. They are no part of the API."""

from collections import defaultdict
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from flask import Blueprint, Response, abort, stream_with_context

from embedstore.errors import EmbedstoreError
from embedstore.formats.store.reader import Snapshot
from embedstore.tables.writing import encode_records
from embedstore.web import request_params, visitor
from embedstore.web.browse.cards import answers_by_position, exported, make_cards
from embedstore.web.browse.facets import count_facets, describe_facets, parse_requests
from embedstore.web.browse.ranking import Ranking, Rankings
from embedstore.web.browse.results import Results, ResultsCache
from embedstore.web.labels import SeenLabels
from embedstore.web.site import Site

PAGE_SIZE = 60  # The images that the page loads at a time.


class BrowseRoutes:
    """The handlers of the routes, with the lists of images that they share."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._collection = site.collection
        self._rankings = Rankings(site)
        # Viewers have their own, so that they can neither read the owner's lists nor crowd them out.
        self._caches: dict[bool, ResultsCache] = defaultdict(ResultsCache)

    def blueprint(self) -> Blueprint:
        routes = Blueprint("browse", __name__)
        routes.get("/about")(self.about)
        routes.get("/facets")(self.facets)
        routes.post("/results")(self.results)
        routes.post("/search")(self.search)
        routes.post("/results/<results_id>/cards")(self.cards)
        routes.post("/results/<results_id>/answers")(self.answers)
        routes.post("/results/<results_id>/counts")(self.counts)
        routes.post("/results/<results_id>/csv")(self.csv)
        routes.post("/results/<results_id>/label")(self.label)
        routes.get("/changes")(self.changes)
        routes.post("/undo")(self.undo)
        return routes

    def about(self) -> Any:
        """Names the collection and its questions, and says whether the visitor may label. Both pages ask for it."""
        questions = [
            {
                "name": question.name,
                "title": question.title,
                "column": self._collection.answer_column(question),
                "classes": list(question.class_names.items()),
            }
            for question in self._collection.questions
        ]
        columns = visitor.visible_columns(self._site.store.now().metadata.names)
        return {
            "name": self._site.store.root.rpartition("/")[2],
            "questions": questions,
            "read_only": not visitor.may_write(self._site),
            "position_columns": [column for column in columns if visitor.is_position(column)],
        }

    def facets(self) -> Any:
        """Lists the sections of the sidebar."""
        facets = self._collection.fresh(partial(describe_facets, self._collection))
        return [facet for facet in facets if visitor.visible_columns([facet["column"]])]

    def results(self) -> Any:
        """Lists the images that pass `filters`, and returns the first page."""
        return self._first_page(None)

    def search(self) -> Any:
        """Lists those that are nearest to a query. With `check_all`, even a large store is scanned for a text."""
        with request_params.model_slot():
            query = request_params.query(self._site)
            if query is None:
                abort(400, "Give a text as q, or post a file named image.")
            check_all = bool(request_params.value("check_all"))
            ranking = self._rankings.rank(query, request_params.filters(self._site), check_all=check_all)
        return self._first_page(ranking)

    def cards(self, results_id: str) -> Any:
        """Returns the page of a list that begins at `start`."""
        results = self._kept(results_id)
        return self._page(results, request_params.number("start", default=0, minimum=0, maximum=len(results.keys)))

    def answers(self, results_id: str) -> Any:
        """Returns the present answers of a list's images up to `end`, by position."""
        results = self._kept(results_id)
        end = request_params.number("end", default=0, minimum=0, maximum=len(results.keys))
        return self._collection.fresh(partial(answers_by_position, self._collection, results, end))

    def counts(self, results_id: str) -> Any:
        """Returns the counts of the columns in `facets`, for a list's filters and the matches down to `cut`."""
        results = self._kept(results_id)
        cut = request_params.number("cut", default=-1.0, minimum=-2.0, maximum=2.0)

        def count(store: Snapshot) -> Any:
            columns = visitor.visible_columns(self._collection.filterable_columns(store))
            requests = parse_requests(request_params.value("facets"), columns)
            return count_facets(self._collection, results, cut, requests, store)

        return self._collection.fresh(count)

    def csv(self, results_id: str) -> Response:
        """Sends a row for each image in `ranges` of a list."""
        results = self._kept(results_id)
        tables = exported(self._collection, results.keys[results.positions(request_params.value("ranges"))])
        first = next(tables)  # Made before the response starts, so that the request can still be refused.
        return Response(stream_with_context(encode_records(".csv", chain([first], tables))), mimetype="text/csv")

    def label(self, results_id: str) -> Any:
        """Gives `label` to the images in `ranges` of a list, as one change. A null clears their labels for `question`.

        `seen` pairs the positions that the page has shown with the label that each had.
        """
        visitor.require_writable(self._site)
        results = self._kept(results_id)
        questions = self._collection.questions
        question = questions[request_params.number("question", default=0, minimum=0, maximum=len(questions) - 1)]
        label = request_params.value("label")
        if not isinstance(label, str | None):
            raise EmbedstoreError("label must be a text, or null to clear it.")
        keys = results.keys[results.positions(request_params.value("ranges"))]
        change = self._site.labels.set_many(question, keys, label, _parse_seen(request_params.value("seen"), results))
        return {"change": change.number if change else None, "images": change.images if change else 0}

    def changes(self) -> Any:
        """Lists the latest changes that the pages have made, newest first."""
        visitor.require_writable(self._site)
        return self._site.labels.recent_changes()

    def undo(self) -> Any:
        """Takes back the change with the number `change`."""
        visitor.require_writable(self._site)
        number = request_params.number("change", default=0, minimum=1, maximum=1 << 62)
        images, changed_since = self._site.labels.undo(number)
        return {"images": images, "changed_since": changed_since}

    def _kept(self, results_id: str) -> Results:
        results = self._caches[visitor.is_viewer()].get(results_id)
        if results is None:
            abort(410, "The server no longer has this list of images. Reload the page.")
        return results

    def _first_page(self, ranking: Ranking | None) -> dict[str, Any]:
        filters = request_params.filters(self._site)
        results = self._collection.fresh(partial(Results.find, self._collection, filters, ranking))
        return {
            "id": self._caches[visitor.is_viewer()].add(results),
            "total": len(results.keys),
            "collection_size": self._collection.fresh(self._collection.size),
            "search": _describe_search(results),
            **self._page(results, 0),
        }

    def _page(self, results: Results, start: int) -> dict[str, Any]:
        end = min(start + PAGE_SIZE, len(results.keys))
        return {"cards": self._collection.fresh(partial(make_cards, self._site, results, start, end)), "end": end}


def _describe_search(results: Results) -> dict[str, Any] | None:
    """Returns what the page needs to draw the line. `steps` pairs each strength with the images at least as strong."""
    ranking = results.ranking
    if ranking is None:
        return None
    strengths, counts = np.unique(ranking.strengths[results.ranks], return_counts=True)
    return {
        "is_text": ranking.is_text,
        "default_cut": ranking.default_cut,
        "steps": list(zip(strengths[::-1].tolist(), counts[::-1].cumsum().tolist(), strict=True)),
        "is_scanned": ranking.is_scanned,
        "passing": results.passing,
    }


def _parse_seen(raw: object, results: Results) -> SeenLabels:
    """Returns the labels in a client's list of [position, label], by the key of their row."""
    problem = "Expected seen as a JSON list of [position, label]."
    if not isinstance(raw, list):
        raise EmbedstoreError(problem)
    seen = {}
    for entry in raw:
        match entry:
            case [int(position), str() | None as label] if 0 <= position < len(results.keys):
                seen[int(results.keys[position])] = label
            case _:
                raise EmbedstoreError(problem)
    return seen
