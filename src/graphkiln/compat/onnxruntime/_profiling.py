"""`enable_profiling`: a trace of each run and its kernels, in the format that Chrome and Perfetto open."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any

from graphkiln.compat.onnxruntime._devices import PROVIDER
from graphkiln.errors import GraphkilnError
from graphkiln.runtime.program import Program, Tensors
from graphkiln.runtime.saved import replacing


class Trace:
    def __init__(self, prefix: str) -> None:
        self.start_ns = time.time_ns()
        self._path = f"{prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
        self._events: list[dict[str, Any]] = []

    @contextmanager
    def recording(self, program: Program, inputs: Tensors) -> Iterator[None]:
        """The kernels are timed in a run of their own, before the one that gives the results."""
        kernels: Any = ()
        with suppress(GraphkilnError):  # interpreted code has none, and the run itself explains bad inputs
            kernels = program.profile(inputs, runs=1).kernels
        now = start = self._microseconds()
        yield
        self._add("Session", "model_run", start, self._microseconds() - start, {})
        for kernel in kernels:
            name, duration = "+".join(kernel.nodes) or kernel.kind, round(kernel.seconds * 1e6)
            details = {"op_name": kernel.kind, "provider": PROVIDER}
            self._add("Node", f"{name}_kernel_time", now, duration, details)
            now += duration

    def write(self) -> str:
        with replacing(self._path) as file:
            file.write(json.dumps(self._events, indent=0).encode())
        return self._path

    def _microseconds(self) -> int:
        return (time.time_ns() - self.start_ns) // 1000

    def _add(self, category: str, name: str, start: int, duration: int, details: dict[str, str]) -> None:
        event = {"cat": category, "name": name, "ph": "X", "ts": start, "dur": duration, "args": details}
        self._events.append(event | {"pid": os.getpid(), "tid": threading.get_native_id()})
