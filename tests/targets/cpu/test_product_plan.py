"""The plan of a product is a pure function, and an instruction is a value that any kernel can take."""

import dataclasses

import numpy as np
import pytest

from graphkiln.ir import DType, Symbol
from graphkiln.runtime.processor import runnable_cpus
from graphkiln.targets.cpu.isa.machine import KIB, MACHINES
from graphkiln.targets.cpu.isa.microkernel import Microkernel
from graphkiln.targets.cpu.isa.microkernels import cheapest
from graphkiln.targets.cpu.isa.microkernels.int16_pairs import Int16Pairs
from graphkiln.targets.cpu.kernels.matmul.plan import plan_product
from tests.graphs import agrees, normal

MACHINE = MACHINES["x86-64-v4"]
PLAIN = Microkernel.on(MACHINE, DType.FLOAT32)


def test_small_weights_are_neither_cut_nor_prefetched():
    plan = plan_product(MACHINE, PLAIN, rows=100, columns=128, steps=64)
    assert (plan.tiles, plan.panels) == (17, 2)
    assert plan.is_shallow
    assert not (plan.has_slabs or plan.prefetches)


@pytest.mark.parametrize(
    ("rows", "threads", "blocks"), [(128, 1, 1), (128, 2, 2), (128, 16, 2), (49, 2, 1), (800, 2, 4)]
)
def test_threads_get_whole_blocks_if_each_has_enough_rows(rows, threads, blocks):
    assert plan_product(MACHINE, PLAIN, rows, columns=1024, steps=1024).blocks(threads) == blocks


@pytest.mark.parametrize(("l2_bytes", "slab"), [(1024 * KIB, 1000), (256 * KIB, 250)])
def test_deep_panels_are_cut_into_even_slabs_that_fit_the_cache(l2_bytes, slab):
    machine = dataclasses.replace(MACHINE, l2_bytes=l2_bytes)
    plan = plan_product(machine, PLAIN, Symbol("rows"), columns=768, steps=3000)
    assert (plan.slab, plan.has_slabs, plan.prefetches) == (slab, True, True)


@pytest.mark.parametrize(
    ("rows", "lent"), [(0, 0), (2, 0), (6, 0), (7, 2), (128, 2), (9, 1), (10, 0), (12, 0)]
)
def test_a_short_last_tile_takes_rows_from_the_one_before(rows, lent):
    machine = MACHINES["x86-64-v3"]
    assert plan_product(machine, Microkernel.on(machine, DType.FLOAT32), rows, 64, 64).lent_rows == lent
    weights = normal(70, 32)
    for count in rows, "m":
        agrees(lambda g, x: x @ g.constant(weights), (count, 70), sizes=[{"m": rows}], cpu=runnable_cpus()[0])


def test_a_window_is_cut_between_its_taps():
    plan = plan_product(MACHINE, PLAIN, rows=49, columns=512, steps=256, taps=9)
    assert (plan.extent, plan.slab) == (9, 3)


@pytest.mark.parametrize(("columns", "vectors"), [(16, 1), (48, 3), (96, 3), (256, 4), (Symbol("n"), 4)])
def test_a_microkernel_is_as_wide_as_wastes_least(columns, vectors):
    assert Microkernel.on(MACHINE, DType.FLOAT32, columns).vectors == vectors


@pytest.mark.parametrize("rows", [3, 8])
def test_one_registered_offer_is_all_that_a_new_instruction_needs(rows, monkeypatch):
    heights = set()

    class Cheap(Int16Pairs):
        cost = 0

        def step(self, left, *others):
            heights.add(len(left))
            super().step(left, *others)

    def offer(machine, operands):
        return Cheap.on(machine, DType.INT32, operands.columns, rows=rows)

    monkeypatch.setattr(f"{cheapest.__module__}.OFFERS", [offer])
    x, weights = np.arange(17 * 300).reshape(17, 300).astype(np.int8), np.full((300, 40), -3, np.int8)
    agrees(lambda g, x: g.matmul(x, g.constant(weights), DType.INT32), x)
    assert heights == {rows, 17 % rows}
