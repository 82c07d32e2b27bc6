"""A GPU, or Triton's interpreter in its place. All that differs between the two is here."""

from __future__ import annotations

import gc
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from subprocess import CalledProcessError
from typing import Any, TypeAlias

import numpy as np
import torch
import triton

from graphkiln.errors import GraphkilnError
from graphkiln.ir import DType
from graphkiln.runtime.device_tensors import as_torch
from graphkiln.targets.gpu.compilation import MAX_KERNELS, compile_kernel, interpreted_kernel, is_interpreting
from graphkiln.targets.gpu.machine import INTERPRETER, Machine
from graphkiln.targets.gpu.resources import resources_of
from graphkiln.targets.gpu.writer import KernelSource

Action: TypeAlias = Callable[[], Any]

_OLDEST_NVIDIA = 80
_TRIALS = 3  # of a timing, since the first may include setting up
_ONE_AT_A_TIME = threading.Lock()  # for the interpreter, and for capturing: both have process-wide state


def shared_type(dtype: DType) -> Any:
    """torch's type of the same name, if it has one that it can hold a tensor of."""
    return getattr(torch, dtype.numpy_name, None) if dtype.bits >= 8 else None


class Turns:
    """Orders the runs that share some memory, whichever threads and streams they come from."""

    def __init__(self, memory: Callable[[], Sequence[Any]]) -> None:
        self.memory, self.lock = memory, threading.Lock()
        self.stream: int | None = None  # the one that the latest run used, by its handle
        self.finished: Any = None


class Device:
    """The interpreter, whose memory is the host's."""

    def __init__(self, machine: Machine, place: Any, name: str = "Triton's interpreter") -> None:
        self.machine, self.place, self.name = machine, place, name

    @property
    def description(self) -> str:
        return self.name

    def allocate(self, size: int) -> Any:
        try:
            with torch.inference_mode(False):  # or only runs in that mode could write to it
                return torch.empty(size, dtype=torch.uint8, device=self.place)
        except (RuntimeError, TypeError, ValueError) as error:
            reason = str(error).splitlines()[0]
            raise GraphkilnError(f"too little device memory for {size} more bytes: {reason}") from None

    def sent(self, value: Any) -> Any:
        """An array as a tensor on the device, if torch has its type. Anything else stays as it is."""
        dtype = shared_type(DType.of(value.dtype)) if isinstance(value, np.ndarray) else None
        return value if dtype is None else as_torch(value, dtype).to(self.place)

    def holds(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.device.type == self.place.type

    def can_address(self, value: Any) -> bool:
        """torch copies from another GPU, but a kernel cannot reach its memory."""
        return self.holds(value) and value.device == self.place

    def launcher(self, source: KernelSource, programs: int, arguments: Sequence[Any]) -> Action:
        def launch() -> None:
            with _ONE_AT_A_TIME, np.errstate(all="ignore"):
                interpreted_kernel(source)[(programs,)](*arguments)

        return launch

    def spills(self, source: KernelSource) -> int:
        return 0

    def captured(self, launches: Sequence[Action]) -> Action:
        """One action that repeats launches which have all run before."""
        return lambda: [launch() for launch in launches]

    def seconds(self, launches: Sequence[Action], repeats: int) -> float:
        """How long the launches take, as a mean of some repeats. It waits for the device."""
        for launch in launches:
            launch()
        return self.shortest(self.captured([*launches] * repeats)) / repeats

    def shortest(self, action: Action) -> float:
        return min(self._elapsed(action) for _ in range(_TRIALS))

    def _elapsed(self, action: Action) -> float:
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    @contextmanager
    def turn(self, turns: Turns) -> Iterator[None]:
        with turns.lock, torch.inference_mode(False):
            yield


class Gpu(Device):
    """Work goes to the current stream. torch has the same names for CUDA and for HIP."""

    @property
    def description(self) -> str:
        machine, is_nvidia = self.machine, self.machine.backend == "cuda"
        architecture = f"sm_{machine.architecture}" if is_nvidia else machine.architecture
        runtime = f"CUDA {torch.version.cuda}" if is_nvidia else f"HIP {torch.version.hip}"
        return f"{self.name}, {architecture}, {machine.processors} processors, {runtime}"

    def launcher(self, source: KernelSource, programs: int, arguments: Sequence[Any]) -> Action:
        with _building(source):
            run = _compiled(source, self.machine, self.place)[(programs, 1, 1)]
        return lambda: run(*arguments)

    def spills(self, source: KernelSource) -> int:
        with _building(source):
            return _spills(source, self.machine, self.place)

    def captured(self, launches: Sequence[Action]) -> Action:
        """`torch.cuda.graph` would wait for the whole device, and empty torch's caches."""
        graph = torch.cuda.CUDAGraph()
        # Capturing needs a stream of its own, and must leave other threads free to use the GPU.
        with _ONE_AT_A_TIME, _not_collecting(), torch.cuda.stream(_capturing_stream(self.place)):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                for launch in launches:
                    launch()
            finally:
                graph.capture_end()
        return _Graph(graph, launches)

    def _elapsed(self, action: Action) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        stream = torch.cuda.current_stream()
        start.record(stream)
        action()
        end.record(stream)
        end.synchronize()
        return start.elapsed_time(end) / 1000

    @contextmanager
    def turn(self, turns: Turns) -> Iterator[None]:
        with super().turn(turns), torch.cuda.device(self.place):
            if torch.cuda.is_current_stream_capturing():
                raise GraphkilnError(
                    "a program captures its own graphs, and cannot run inside another capture"
                )
            stream = torch.cuda.current_stream()
            if turns.finished is None:
                turns.finished = torch.cuda.Event()
            if stream.cuda_stream != turns.stream:
                stream.wait_event(turns.finished)
                for block in turns.memory():  # so that torch does not reuse it while this stream does
                    block.record_stream(stream)
                turns.stream = stream.cuda_stream
            try:
                yield
            except torch.OutOfMemoryError as error:
                raise GraphkilnError(f"too little device memory: {error}") from None
            finally:
                turns.finished.record(stream)


class _Graph:
    def __init__(self, graph: Any, launches: Sequence[Action]) -> None:
        self._graph = graph
        self._launches = launches  # they keep alive the code and the memory that the graph points to

    def __call__(self) -> None:
        self._graph.replay()


@cache
def _capturing_stream(place: Any) -> Any:
    """Always the same: torch deals out 32 in turn, so new ones would come round to one that a caller uses."""
    return torch.cuda.Stream(place)


@contextmanager
def _not_collecting() -> Iterator[None]:
    """The collector could destroy some old graph, which the driver forbids to a thread that is capturing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@lru_cache(MAX_KERNELS)
def _compiled(source: KernelSource, machine: Machine, place: Any) -> Any:
    """A kernel is loaded onto one GPU, so each `place` needs its own."""
    return compile_kernel(source, machine)


@lru_cache(MAX_KERNELS)
def _spills(source: KernelSource, machine: Machine, place: Any) -> int:
    return resources_of(_compiled(source, machine, place)).spills


@contextmanager
def _building(source: KernelSource) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, CalledProcessError, triton.TritonError) as error:
        raise GraphkilnError(f"Triton could not build the kernel {source.name}: {error}") from error


def open_device(*, tf32: bool) -> Device:
    """torch's current GPU."""
    if is_interpreting():
        return Device(INTERPRETER, torch.device("cpu"))
    if not (torch.version.cuda or torch.version.hip):
        raise GraphkilnError(
            f"torch {torch.__version__} is built for the CPU only; the gpu target needs a CUDA or ROCm build"
        )
    try:
        index = torch.cuda.current_device()
    except (RuntimeError, AssertionError) as error:  # torch says whether it is the GPU or its driver
        raise GraphkilnError(f"no GPU can be used: {error}") from None
    try:
        driver = triton.runtime.driver.active
        target, limits = driver.get_current_target(), driver.utils.get_device_properties(index)
    except Exception as error:  # it builds a small C module first, which can fail in many ways
        raise GraphkilnError(f"Triton cannot reach the GPU's driver: {error}") from None
    if target.backend == "cuda" and target.arch < _OLDEST_NVIDIA:
        raise GraphkilnError(
            f"this GPU is sm_{target.arch}, and the gpu target needs sm_{_OLDEST_NVIDIA} or later"
        )
    machine = Machine(
        target.backend,
        target.arch,
        target.warp_size,
        limits["max_shared_mem"],
        limits["multiprocessor_count"],
    )
    return Gpu(machine.allowing_tf32(tf32), torch.device("cuda", index), torch.cuda.get_device_name(index))
