"""A stand-in for `torch.cuda`. It lacks the calls that wait for the whole device."""

from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from tests.targets.gpu.harness import torch

from graphkiln.targets.gpu import device  # isort: skip (it imports torch)

TICK = 1e-9  # seconds between two readings of the clock, with no kernel between


class Cuda:
    """Logs what is asked of it. The kernels are interpreted."""

    def __init__(self):
        self.log, self.sources, self.current, self.capturing = [], set(), self.named("first"), None
        self.clock, self.streams_made = 0.0, 0

    def Stream(self, place):
        self.streams_made += 1
        return self.named("side")

    def named(self, name):
        return SimpleNamespace(
            name=name, cuda_stream=hash(name), wait_event=lambda _: self.log.append(f"{name} waits")
        )

    def Event(self, enable_timing=False):
        def record(stream):
            self.log.append(f"{stream.name} finishes")
            event.time = self.clock
            self.clock += TICK

        def elapsed_time(end):
            assert enable_timing and end.is_over
            return (end.time - event.time) * 1000

        event = SimpleNamespace(record=record, elapsed_time=elapsed_time, is_over=False)
        event.synchronize = lambda: setattr(event, "is_over", True)
        return event

    def CUDAGraph(self):
        def capture_begin(capture_error_mode):
            assert (self.current.name, capture_error_mode) == ("side", "thread_local")
            self.log.append("capture")
            self.capturing = graph

        def capture_end():
            self.capturing = None

        def replay():
            self.log.append(f"replay on {self.current.name}")
            for launch in graph.launches:
                launch()

        graph = SimpleNamespace(
            launches=[], capture_begin=capture_begin, capture_end=capture_end, replay=replay
        )
        return graph

    @contextmanager
    def stream(self, stream):
        outer, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = outer

    def device(self, place):
        return nullcontext()

    def current_stream(self):
        return self.current

    def is_current_stream_capturing(self):
        return self.capturing is not None

    def compiled(self, source, machine, place):
        cuda, kernel = self, device.interpreted_kernel(source)
        self.sources.add(source)

        class Kernel:
            def __getitem__(self, grid):
                return lambda *arguments: cuda.launch(partial(cuda.execute, source, kernel, grid, arguments))

        return Kernel()

    def spills(self, source):
        return 0

    def seconds(self, source):
        """What the clock says that a kernel takes."""
        return 1.0

    def execute(self, source, kernel, grid, arguments):
        self.clock += self.seconds(source)
        with np.errstate(all="ignore"):
            kernel[grid](*arguments)

    def launch(self, run):
        if self.capturing:
            self.capturing.launches.append(run)
        else:
            self.log.append(f"launch on {self.current.name}")
            run()

    def work(self):
        """The kinds of work since the last call."""
        kinds = {entry.split()[0] for entry in self.log} & {"launch", "capture", "replay"}
        self.log.clear()
        return kinds


def stand_in(monkeypatch):
    if not device.is_interpreting():
        pytest.skip("it stands in for a GPU")
    fake = Cuda()
    device._capturing_stream.cache_clear()
    monkeypatch.setattr(device, "torch", SimpleNamespace(**vars(torch) | {"cuda": fake}))
    monkeypatch.setattr(device, "_compiled", fake.compiled)
    monkeypatch.setattr(device, "_spills", lambda source, *_: fake.spills(source))
    monkeypatch.setattr(
        device, "open_device", lambda tf32: device.Gpu(device.INTERPRETER, torch.device("cpu"), "a stand-in")
    )
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, x: fake.log.append(f"{x.name} holds memory"))
    return fake
