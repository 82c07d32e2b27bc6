import numpy as np
import pytest

from graphkiln.frontends.onnx import read_model
from graphkiln.ir import dims
from graphkiln.runtime.options import Options
from graphkiln.schedule.steps import Kernel, Map, Repeat
from graphkiln.targets import cpu
from tests.onnx_models import check, parse, random

ROWS, COLUMNS = 300, 20


def loop(body):
    """Carries a table and a row. `at` and `before` index this trip's row, and the last trip's."""
    return parse(f"""(int64 n, float[t, {COLUMNS}] x, float[1, {COLUMNS}] h, float[{COLUMNS}, {COLUMNS}] w)
        => (float[t, {COLUMNS}] y, float[1, {COLUMNS}] z) {{
        y, z = Loop<body = trip (int64 i, bool go, float[t, {COLUMNS}] table, float[1, {COLUMNS}] row)
            => (bool more, float[t, {COLUMNS}] table2, float[1, {COLUMNS}] row2)
            <int64[2] cell = {{1, 1}}, int64 one = {{1}}, int64[1] zero = {{0}}, int64[1] top = {{1}}> {{
            more = Identity(go)
            at = Reshape(i, cell)
            before = Sub(at, one)
            {body}
        }}>(n, , x, h)
    }}""")


FEEDS = {
    "n": np.array(5),
    "x": random(ROWS, COLUMNS),
    "h": random(1, COLUMNS),
    "w": random(COLUMNS, COLUMNS) / 4,
}
SMALL_TRIPS = {
    "unchanged": "table2 = Identity(table) old = GatherND(table, at) row2 = Add(row, old)",
    "exchanged": "row2 = GatherND(table, at) table2 = ScatterND(table, at, row)",
    "read back": "table2 = ScatterND(table, at, row) old = GatherND(table2, before) row2 = Add(row, old)",
    "twice": "half = ScatterND(table, at, row) row2 = GatherND(half, before)"
    ' table2 = ScatterND<reduction = "add">(half, before, row2)',
    "product first": "old = Slice(table, zero, top, zero) product = MatMul(old, w) origin = Sub(at, at)"
    " table2 = ScatterND(table, origin, row) row2 = Tanh(product)",
}
LARGE_TRIPS = {
    "old table needed": "table2 = ScatterND(table, at, row) row2 = ReduceSum(table, zero)",
    "sum first": "total = ReduceSum(table, zero) table2 = ScatterND(table, at, row) row2 = Tanh(total)",
    "result dropped": "table2 = Identity(table) other = ScatterND(table, at, row)"
    " row2 = ReduceSum(other, zero)",
}


@pytest.mark.parametrize("name", SMALL_TRIPS | LARGE_TRIPS)
def test_a_trip_sees_the_table_as_it_was_at_each_point(target, name):
    feeds = {name: x.copy() for name, x in FEEDS.items()}
    check(target, loop((SMALL_TRIPS | LARGE_TRIPS)[name]), feeds, atol=1e-4)
    np.testing.assert_array_equal(feeds["x"], FEEDS["x"])


@pytest.mark.parametrize("name", SMALL_TRIPS)
def test_a_trip_copies_no_table(name):
    graph = cpu.prepare(read_model(loop(SMALL_TRIPS[name])).lower().graph)
    (repeat,) = (
        step for step in cpu.write_program(graph, Options()).schedule.steps if isinstance(step, Repeat)
    )
    maps = [step for step in repeat.body if isinstance(step, Kernel) and isinstance(step.routine, Map)]
    assert maps and all(dims.known_le(dims.product(step.results[0].shape), COLUMNS) for step in maps)


def test_a_product_sees_the_table_that_was_flattened_before_a_scatter(target):
    weights = ", ".join(map(str, random(24, 5).ravel()))
    proto = parse(f"""(int64 n, float[1, 4, 6] x, float[1, 5] h) => (float[1, 4, 6] y, float[1, 5] z) {{
        y, z = Loop<body = trip (int64 i, bool go, float[1, 4, 6] table, float[1, 5] row)
            => (bool more, float[1, 4, 6] table2, float[1, 5] row2)
            <float[24, 5] w = {{{weights}}}, int64[1, 3] at = {{0, 1, 2}}, float[1] mark = {{100}}> {{
            more = Identity(go)
            turned = Transpose<perm = [0, 2, 1]>(table)
            flat = Flatten(turned)
            table2 = ScatterND(table, at, mark)
            row2 = MatMul(flat, w)
        }}>(n, , x, h)
    }}""")
    check(target, proto, {"n": np.array(1), "x": random(1, 4, 6), "h": random(1, 5)})


def test_attention_sees_the_mask_that_was_made_before_a_scatter(target):
    proto = parse("""(int64 n, float[1, 20] x, float[9, 8] h, float[8, 20] k, float[20, 8] v,
        float[9, 1] rows) => (float[1, 20] y, float[9, 8] z) {
        y, z = Loop<body = trip (int64 i, bool go, float[1, 20] columns, float[9, 8] q)
            => (bool more, float[1, 20] columns2, float[9, 8] q2)
            <int64[1, 2] at = {0, 2}, float[1] mark = {100}> {
            more = Identity(go)
            mask = Mul(rows, columns)
            columns2 = ScatterND(columns, at, mark)
            scores = MatMul(q, k)
            masked = Add(scores, mask)
            weights = Softmax(masked)
            q2 = MatMul(weights, v)
        }>(n, , x, h)
    }""")
    shapes = {"x": (1, 20), "h": (9, 8), "k": (8, 20), "v": (20, 8), "rows": (9, 1)}
    check(target, proto, {"n": np.array(1), **{name: random(*shape) for name, shape in shapes.items()}})
