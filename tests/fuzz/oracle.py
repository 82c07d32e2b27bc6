"""Judges a case: `ref` against ONNX Runtime's results, and `cpu` against `ref`."""

from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import graphkiln
from graphkiln.runtime.system import runnable_cpus
from graphkiln.targets.cpu.machine import MACHINES
from tests.fuzz.rounding import distance, is_finite
from tests.guard_pages import SIDES, guard_pages

_MARGIN = 4  # a value's error is an estimate
_TINY_CACHE = 1 << 14  # so that small tensors are cut into bands and blocks too


def check(case, seed):
    """The seed picks the instruction set, the cache's size, the threads, and where unreadable pages are."""
    proto, side = case.model(), (None, *SIDES)[seed % 3]
    reference = graphkiln.compile(proto, "ref")
    cpus = runnable_cpus()
    cpu = cpus[seed // 5 % len(cpus) if seed % 5 == 4 else -1]
    machine = replace(MACHINES[cpu], l2_bytes=_TINY_CACHE) if seed % 4 > 1 else MACHINES[cpu]
    # Winograd's method spreads NaN over a whole tile.
    winograd = all(is_finite(case.values[n.input[0]].arrays) for n in case.nodes if n.op_type == "Conv")
    with guard_pages(side) if side else nullcontext(), mock.patch.dict(MACHINES, {cpu: machine}):
        program = graphkiln.compile(proto, "cpu", threads=1 + seed % 2, cpu=cpu, winograd=winograd)
        for run, feeds in enumerate(case.feeds()):
            expected, actual = reference.run(feeds), program.run(feeds)
            for value in map(case.values.get, case.outputs):
                _compare(expected[value.name], value.arrays[run], value, "ref differs from ONNX Runtime")
                _compare(actual[value.name], expected[value.name], value, "cpu differs from ref")


def _compare(actual, expected, value, message):
    types = [f"{x.dtype}{list(x.shape)}" for x in (actual, expected)]
    assert types[0] == types[1], f"{message} in {value.name}: {types}"
    gap, allowed = distance(actual, expected), _MARGIN * value.error
    assert gap <= allowed, f"{message} in {value.name} by {gap:.3g}, where {allowed:.3g} is allowed"
