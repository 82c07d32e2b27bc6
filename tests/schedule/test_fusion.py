from graphkiln.ir import Symbol
from graphkiln.ops import recur
from graphkiln.schedule import build_schedule
from graphkiln.schedule.liveness import plan_storage
from graphkiln.schedule.strides import dense_strides, order_of, reshaped_strides
from tests.graphs import agrees, kinds, module_of, normal


def test_reshaping_strides_splits_and_merges_symbolic_axes_only_where_they_are_even():
    n = Symbol("n")
    assert reshaped_strides((n, 6), (12, 1), (n, 2, 3)) == (12, 3, 1)
    assert reshaped_strides((n, 6), (12, 1), (6 * n,)) is None
    assert reshaped_strides((4, n, 6), dense_strides((4, n, 6)), (4 * n, 1, 6)) == (6, 0, 1)


def test_an_open_length_that_is_divided_by_a_lot_still_counts_as_long():
    assert order_of(dense_strides((3, Symbol("n") // 320, 8), (1, 2, 0))) == (1, 2, 0)
    assert order_of(dense_strides((3, Symbol("n") // 320, 8), (2, 1, 0))) == (2, 1, 0)


def test_a_value_that_one_kernel_uses_twice_is_not_stored():
    def build(g, x):
        y = x @ g.constant(normal(8, 16)) + normal(16)
        return y * g.apply("sigmoid", y) + x[:, :1]

    assert kinds(agrees(build, (5, 8))) == ["Product"]


def test_producers_write_into_their_places_in_a_concat():
    def build(g, x, y):
        return g.concat([g.apply("tanh", x @ g.constant(normal(8, 16))), y @ g.constant(normal(4, 20))], 1)

    assert kinds(agrees(build, ("n", 8), ("n", 4), sizes=[{"n": 7}])) == ["Product", "Product"]


def test_a_chain_needs_two_slots_however_long_it_is():
    def build(g, x):
        for _ in range(20):
            x = g.concat([x[1:], x[:1]], 0) * 2
        return x

    assert len(plan_storage(build_schedule(module_of(build, (10, 4)).graph, {})).planned) == 2


def test_two_directions_of_a_recurrence_run_side_by_side():
    def build(g, state, steps):
        def cell(h, x):
            return [g.apply("tanh", h @ g.constant(normal(8, 8) / 4) + x)] * 2

        return [*recur(g, cell, [state], [steps]), *recur(g, cell, [state], [steps], reverse=True)]

    sizes = [{"t": t, "n": n} for t, n in [(5, 1), (4, 15), (0, 2), (3, 0)]]
    assert kinds(agrees(build, ("n", 8), ("t", "n", 8), sizes=sizes)).count("Spread") == 1
