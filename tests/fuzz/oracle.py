"""Judges a case: `ref` against ONNX Runtime's results, and `cpu` against `ref`."""

import random
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import graphkiln
from graphkiln.runtime.processor import runnable_cpus
from graphkiln.targets.cpu.isa.machine import MACHINES
from tests.fuzz.rounding import distance
from tests.guard_pages import SIDES, guard_pages

_MARGIN = 4  # a value's error is an estimate
_TINY_CACHE = 1 << 14  # so that small tensors are cut into bands and blocks too


def check(case, seed):
    """The seed picks the instruction set, the cache's size, the threads, and where unreadable pages are."""
    choose, cpus = random.Random(f"settings {seed}").choice, runnable_cpus()
    cpu, threads, side = choose([*cpus, *cpus[-3:]]), choose([1, 2]), choose([None, *SIDES])
    machine = choose([MACHINES[cpu], replace(MACHINES[cpu], l2_bytes=_TINY_CACHE)])
    proto = case.model()
    reference = graphkiln.compile(proto, "ref")
    with guard_pages(side) if side else nullcontext(), mock.patch.dict(MACHINES, {cpu: machine}):
        program = graphkiln.compile(proto, "cpu", threads, cpu=cpu, winograd=case.winograd)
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
