"""The program of a decoder process: it answers pickled requests on standard input until that closes."""

import hashlib
import os
import pickle
import sys
import traceback
from collections.abc import Sequence

from embedstore.models.decode import Undecodable, decode
from embedstore.models.preprocess import Method, Picture, Preprocess
from embedstore.sources.items import MAX_BYTES, TOO_LARGE, Item, unreadable
from embedstore.storage import storage_for


class Batch:
    """Reading and decoding are two requests, so that bytes that turn out to be known are never decoded."""

    def read(self, items: Sequence[Item]) -> list[tuple[str, int] | str]:
        """Each item's SHA-256 and size, or why it cannot be read."""
        remote = next((item.uri for item in items if item.data is None and item.uri.startswith("s3://")), "/")
        self._contents = storage_for(remote).map(_read, items)
        return [
            data if isinstance(data, str) else (hashlib.sha256(data).hexdigest(), len(data)) for data in self._contents
        ]

    def decode(self, positions: Sequence[int], preprocess: Preprocess, method: Method) -> list[Picture | str]:
        """Each of those items' picture, or why it has none."""
        pictures: list[Picture | str] = []
        for data in (self._contents[position] for position in positions):
            try:
                pictures.append(data if isinstance(data, str) else decode(data, preprocess, method))
            except Undecodable as error:
                pictures.append(str(error))
        return pictures


def _read(item: Item) -> bytes | str:
    if item.size > MAX_BYTES:
        return TOO_LARGE
    try:
        return storage_for(item.uri).read(item.uri) if item.data is None else item.data
    except OSError as error:
        return unreadable(error)


def main() -> None:
    answers, batch = os.fdopen(os.dup(1), "wb"), Batch()
    # Codecs print their complaints, which would garble our answers and the user's progress bar.
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    answer: object = "ready"
    while True:
        try:
            pickle.dump(answer, answers, protocol=5)
            answers.flush()
            method, arguments = pickle.load(sys.stdin.buffer)
        except (EOFError, BrokenPipeError):
            return
        try:
            answer = getattr(batch, method)(*arguments)
        except Exception:
            answer = RuntimeError(f"A decoder process failed:\n{traceback.format_exc()}")


if __name__ == "__main__":
    main()
