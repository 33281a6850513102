"""review: label images in the browser, and have the index refined after each screenful."""

import socket
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass

from embedstore.errors import EmbedstoreError
from embedstore.files.locations import Location, absolute
from embedstore.formats.index import read_index
from embedstore.formats.outputs import claim_index
from embedstore.formats.store.reader import Store
from embedstore.labelling.server import listen
from embedstore.labelling.session import Session


@dataclass(frozen=True)
class ReviewSummary:
    labelled: int
    index: str
    """Where the refined index is, if any image was labelled."""


def review(
    store: Location,
    *,
    index: Location,
    out: Location | None = None,
    port: int = 0,
    overwrite: bool = False,
    ready: Callable[[str], None],
) -> ReviewSummary:
    """Serve the review page on loopback until Ctrl-C. `ready` is given its address, which holds a secret.

    Labels go into `store`. The refined index goes to `out`, by default INDEX-reviewed. Port 0 is any free one.
    """
    prototypes = read_index(index, opened := Store.open(store))
    if (target := absolute(out or f"{absolute(index)}-reviewed")) == absolute(index):
        raise EmbedstoreError(f"--out is {index} itself. Give the refined index a new name.")
    claim_index(target, overwrite, keeping=prototypes.refined_on, store=opened)
    try:  # first here, because the server would end the process over it
        socket.create_server(("127.0.0.1", port)).close()
    except (OSError, OverflowError):
        raise EmbedstoreError(f"Cannot listen on port {port}. Choose another, or leave --port out.") from None
    with closing(Session(opened, prototypes, target)) as session:
        server, address = listen(session, port)
        with server, suppress(KeyboardInterrupt):
            ready(address)
            server.serve_forever()
    return ReviewSummary(session.labelled, target)
