import numpy as np
import pytest

from graphkiln.ops.segments import Find, SegmentBestProduct, SegmentReduce, SegmentSort
from graphkiln.runtime.processor import runnable_cpus
from tests.graphs import agrees, kinds, normal

LENGTHS = [0, 1, 70, 0, 13, 24, 0]
OFFSETS, ROWS = np.cumsum([0, *LENGTHS]), sum(LENGTHS)


def with_wild_values(x):
    x[[3, 80, 90]] = np.reshape([np.nan, np.inf, -np.inf], (3, *[1] * (x.ndim - 1)))
    return x


def test_find_gives_the_first_equal_row_of_the_segment():
    random = np.random.default_rng(0)
    table, keys = random.integers(-3, 3, (2, ROWS)) << 40, random.integers(-3, 3, (2, 500)) << 40
    segments = random.integers(0, len(LENGTHS), 500)
    agrees(lambda g, *inputs: g.emit(Find(), *inputs), OFFSETS, segments, *table, *keys)
    small = map(np.array, ([0, 1, 4], [1, 0, 0, 1], [7, 5, 7, 7], [7, 7, 5, 6]))
    assert Find().evaluate(*small).tolist() == [2, 0, -1, -1]


def test_a_sort_is_stable_and_stays_within_segments():
    x = with_wild_values(normal(ROWS).round())
    agrees(lambda g, *xs: [g.emit(SegmentSort(), each, xs[0]) for each in xs[1:]], OFFSETS, x, np.sort(x))


def test_reductions_give_zeros_for_empty_segments():
    def build(g, offsets, *tensors):
        return [g.emit(SegmentReduce(combine), x, offsets) for x in tensors for combine in ("add", "min")]

    agrees(
        build,
        OFFSETS,
        with_wild_values(normal(ROWS)),
        with_wild_values(normal(ROWS, 2, 19, dtype=np.float64)),
    )


@pytest.mark.parametrize("cpu", [None, *sorted({"x86-64-v2", "x86-64-v3"} & set(runnable_cpus()))])
def test_the_best_product_of_bits_and_of_floats(cpu):
    def build(g, offsets, packed, floats, right):
        return [
            g.emit(SegmentBestProduct("max", "big"), packed, right, offsets),
            g.emit(SegmentBestProduct("min"), floats, g.constant(normal(5, 3)), offsets),
        ]

    packed = np.random.default_rng(0).integers(-128, 128, (ROWS, 4), np.int8)
    floats = normal(ROWS, 5)
    floats[3, 0] = np.nan
    code = agrees(build, OFFSETS, packed, floats, (32, "n"), sizes=[{"n": 1}, {"n": 35}], cpu=cpu)
    assert kinds(code).count("BestProduct") == 2
