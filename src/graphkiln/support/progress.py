"""Tells someone at a terminal that a long compilation is still going."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_PATIENCE_SECONDS = 2.0


@contextmanager
def showing_progress(activity: str) -> Iterator[None]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    start, done = time.monotonic(), threading.Event()

    def tick() -> None:
        line = ""
        while not done.wait(0.5 if line else _PATIENCE_SECONDS):
            line = f"graphkiln: {activity} ({time.monotonic() - start:.0f} s)"
            print(f"\r{line}", end="", file=sys.stderr, flush=True)
        if line:
            print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)

    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()
