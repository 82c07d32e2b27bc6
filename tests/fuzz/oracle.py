"""Judges a case: `ref` against ONNX Runtime's results, and `cpu` against `ref`."""

from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import numpy as np

import graphkiln
from graphkiln.runtime.system import runnable_cpus
from graphkiln.targets.cpu.machine import MACHINES
from tests.guard_pages import SIDES, guard_pages

_TOLERANCE = 1e-3  # of the largest value, or of 1
_TINY_CACHE = 1 << 14  # so that small tensors are cut into bands and blocks too


def check(case, seed):
    """The seed picks the instruction set, the cache's size, the threads, and where unreadable pages are."""
    proto, side = case.model(), (None, *SIDES)[seed % 3]
    reference = graphkiln.compile(proto, "ref")
    cpu = runnable_cpus()[0 if seed % 5 == 4 else -1]
    machine = replace(MACHINES[cpu], l2_bytes=_TINY_CACHE) if seed % 4 > 1 else MACHINES[cpu]
    with guard_pages(side) if side else nullcontext(), mock.patch.dict(MACHINES, {cpu: machine}):
        program = graphkiln.compile(proto, "cpu", threads=1 + seed % 2, cpu=cpu)
        for run, feeds in enumerate(case.feeds()):
            expected = reference.run(feeds)
            for name, result in expected.items():
                value = case.values[name]
                _compare(
                    result, value.arrays[run], value.is_exact, f"ref differs from ONNX Runtime in {name}"
                )
            for name, result in program.run(feeds).items():
                _compare(
                    result, expected[name], case.values[name].is_exact, f"cpu differs from ref in {name}"
                )


def _compare(actual, expected, is_exact, message):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (
        message,
        actual.shape,
        expected.shape,
    )
    actual, expected = actual.astype(float), expected.astype(float)
    error = np.abs(actual - expected).max(initial=0)
    assert error <= (1e-5 if is_exact else _TOLERANCE) * np.abs(expected).max(initial=1), (
        f"{message} by {error}"
    )
