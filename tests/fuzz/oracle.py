"""Judges a case: `ref` against ONNX Runtime's results, and `cpu` against `ref`."""

import random
from dataclasses import replace
from unittest import mock

import numpy as np

import graphkiln
from graphkiln.runtime.processor import runnable_cpus
from graphkiln.targets.cpu.isa.machine import MACHINES
from tests.fuzz.rounding import gaps
from tests.fuzz.values import Value, as_fed
from tests.guard_pages import SIDES, guard_pages, no_cache

_MARGIN = 4  # a value's error is an estimate
_TINY_CACHE = 1 << 14  # so that small tensors are cut into bands and blocks too


def check(case, seed):
    """The seed picks the instruction set, its tuning, the threads, and where unreadable pages are."""
    choose, cpus = random.Random(f"settings {seed}").choice, runnable_cpus()
    cpu, threads = choose([*cpus, *cpus[-3:]]), choose([1, 2])
    # Unreadable pages keep buffers apart, and a large model is there to make them share the arena.
    side = choose([None] if case.is_large else [None, *SIDES])
    machine = choose([MACHINES[cpu], replace(MACHINES[cpu], l2_bytes=_TINY_CACHE)])
    machine = choose([machine, replace(machine, vendor="amd", has_addition_pipes=True)])
    proto = case.model()
    reference = graphkiln.compile(proto, "ref")
    with guard_pages(side) if side else no_cache(), mock.patch.dict(MACHINES, {cpu: machine}):
        program = graphkiln.compile(proto, "cpu", threads, cpu=cpu, winograd=case.winograd)
        for run, is_wild, feeds in case.runs():
            expected, actual = reference.run(feeds), program.run(feeds)
            for name in case.outputs:
                value, place = case.values[name].in_run(run), f"in {name} of run {'wild' if is_wild else run}"
                peers = as_fed(value, is_wild)
                compare(expected[name], peers, value, is_wild, f"ref differs from ONNX Runtime {place}")
                compare(actual[name], expected[name], value, is_wild, f"cpu differs from ref {place}")


def compare(actual, expected, value, is_wild, message):
    """Within the tolerance of a value of one run."""
    if not isinstance(value, Value):
        lists = [[] if x is None else x if isinstance(x, list) else [x] for x in (actual, expected)]
        assert type(actual) is type(expected) and len(lists[0]) == len(value), f"{message}: {actual}"
        for pair in zip(*lists, value, strict=True):
            compare(*pair, is_wild, message)
        return
    types = [f"{x.dtype}{list(x.shape)}" for x in (actual, expected)]
    assert types[0] == types[1], f"{message}: {types}"
    errors = (
        np.choose(value.wild.marks, [value.error, value.wild.error, np.inf])
        if is_wild and value.wild
        else value.error
    )
    gap, allowed = np.broadcast_arrays(gaps(actual, expected), _MARGIN * errors)
    wrong = np.flatnonzero(gap > allowed)
    assert not wrong.size, (
        f"{message}: {wrong.size} of {gap.size} elements. Number {wrong[0]} is {actual.flat[wrong[0]]}, "
        f"and not within {allowed.flat[wrong[0]]:.3g} of {expected.flat[wrong[0]]}"
    )
