"""An object in a child process, whose methods are called from here. Run as a module, this file is that child.

These are plain subprocesses because multiprocessing's would run the user's main script again, and its pools cannot
say which task killed a worker. A child ends when its pipe closes, so `kill -9` of the parent leaves no orphan.
"""

import itertools
import logging
import os
import pickle
import pkgutil
import subprocess
import sys
import threading
import traceback
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from embedstore.errors import EmbedstoreError


class ChildDied(Exception):
    pass


class Child:
    def __init__(
        self, kind: type, *arguments: object, descriptors: Sequence[int] = (), environment: Mapping[str, str] = {}
    ) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=descriptors,
            env={**os.environ, **environment, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # Ctrl-C is the coordinator's to handle
        )
        self._numbers = itertools.count()
        self._waiting: dict[int, Future[Any]] = {}
        self._sending = threading.Lock()
        self._status: int | None = None
        self._started = self._send(f"{kind.__module__}:{kind.__name__}", arguments)
        threading.Thread(target=self._listen, name="child", daemon=True).start()

    def call(self, method: str, *arguments: object, timeout: float | None = None) -> Any:
        """Any number of threads may call at once."""
        try:
            self._started.result()
        except ChildDied:
            if self._status and self._status > 0:  # no image is to blame
                raise RuntimeError("A child process could not start. Its traceback is above.") from None
            raise
        try:
            return self._send(method, arguments).result(timeout)
        except TimeoutError:
            self.kill()
            raise ChildDied(f"took over {timeout} s") from None

    def kill(self) -> None:
        self._process.kill()

    def _send(self, method: str, arguments: Sequence[object]) -> Future[Any]:
        answer: Future[Any] = Future()
        with self._sending:
            if self._status is not None:
                raise ChildDied(f"crashed its process (status {self._status})")
            self._waiting[number := next(self._numbers)] = answer
            with suppress(OSError):  # then `_listen` finds it dead
                assert self._process.stdin
                self._process.stdin.write(pickle.dumps((number, method, arguments), protocol=5))
                self._process.stdin.flush()
        return answer

    def _listen(self) -> None:
        assert self._process.stdin and self._process.stdout
        with suppress(EOFError, OSError, pickle.UnpicklingError), self._process.stdout as answers:
            while True:
                number, answer = pickle.load(answers)
                if number is None:
                    logging.getLogger("embedstore").log(*answer)
                elif isinstance(answer, Exception):
                    self._waiting.pop(number).set_exception(answer)
                else:
                    self._waiting.pop(number).set_result(answer)
        status = self._process.wait()
        with self._sending, suppress(OSError):
            self._status = status
            for answer in self._waiting.values():
                answer.set_exception(ChildDied(f"crashed its process (status {status})"))
            self._process.stdin.close()


class Server(logging.Handler):
    """The child's end. What it logs is logged in the parent."""

    def __init__(self) -> None:
        super().__init__()
        self._answers, self._sending = os.fdopen(os.dup(1), "wb"), threading.Lock()
        self._served: object = None

    def serve(self) -> None:
        logging.getLogger("embedstore").addHandler(self)
        logging.getLogger("embedstore").setLevel(logging.INFO)
        # Codecs print their complaints, which would garble our answers and the user's progress bar.
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        threads = ThreadPoolExecutor(256)
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                threads.submit(self._answer, *pickle.load(sys.stdin.buffer))
        os._exit(0)  # without waiting for a call that hangs

    def emit(self, record: logging.LogRecord) -> None:
        self._send(None, (record.levelno, record.getMessage()))

    def _answer(self, number: int, method: str, arguments: Sequence[object]) -> None:
        answer: object = None
        try:
            if number:
                answer = getattr(self._served, method)(*arguments)
            else:
                self._served = pkgutil.resolve_name(method)(*arguments)
        except EmbedstoreError as error:
            answer = error
        except BaseException:
            answer = RuntimeError(f"A child process failed:\n{traceback.format_exc()}")
        self._send(number, answer)

    def _send(self, number: int | None, answer: object) -> None:
        with self._sending:
            self._answers.write(pickle.dumps((number, answer), protocol=5))
            self._answers.flush()


if __name__ == "__main__":
    Server().serve()
