"""Spreads calls that release the GIL over threads, for as long as there are any to make.

`concurrent.futures` will not do: it takes no work while a fork waits, and a fork waits for a compilation.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self


class Crew:
    """Its caller is one of the `threads`. Leaving it as a context drops the calls that have not begun."""

    def __init__(self, threads: int) -> None:
        self._most_helpers = threads - 1
        self._helpers: list[threading.Thread] = []
        self._waiting: deque[tuple[int, Callable[[], Any]]] = deque()
        self._results: list[Any] = []
        self._errors: list[Exception] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._waiting.clear()
        self._wait()

    def start(self, call: Callable[[], Any]) -> None:
        self._results.append(None)
        self._waiting.append((len(self._results) - 1, call))
        self._helpers = [helper for helper in self._helpers if helper.is_alive()]
        if len(self._helpers) < self._most_helpers:
            with suppress(RuntimeError):  # the system has no more threads, so `results` does the work
                (helper := threading.Thread(target=self._work, daemon=True)).start()
                self._helpers.append(helper)

    def results(self) -> list[Any]:
        """In the order that the calls were started."""
        self._work()
        self._wait()
        if self._errors:
            raise self._errors[0]
        return self._results

    def _work(self) -> None:
        while True:
            try:
                number, call = self._waiting.popleft()
            except IndexError:
                return
            try:
                self._results[number] = call()
            except Exception as error:
                self._errors.append(error)

    def _wait(self) -> None:
        for helper in self._helpers:
            helper.join()
