import numpy as np
import pytest

from graphkiln.ir import DType, run_graph
from graphkiln.passes import optimise
from tests.passes.harness import N, assert_becomes, assert_stays, build, optimised, steps, tensor


@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.INT32])
@pytest.mark.parametrize(
    "function",
    [
        lambda g, x: 1 * x,
        lambda g, x: x / 1,
        lambda g, x: x - 0,
        lambda g, x: x + g.full(x.shape, 0, x.dtype),
        lambda g, x: x * np.ones(3),
        lambda g, x: g.apply("pow", x, 1),
        lambda g, x: g.clip(x, *x.dtype.extremes),
        lambda g, x: g.apply("neg", -x),
        lambda g, x: g.where(g.constant([True] * 3), x, 5),
        lambda g, x: g.where((x < 0) & g.constant(False), 5, x),
    ],
)
def test_work_that_changes_nothing_is_dropped(function, dtype):
    assert_becomes(function, lambda g, x: x, tensor(N, 3, dtype=dtype))


@pytest.mark.parametrize(
    "function",
    [
        lambda g, x: x * 0,
        lambda g, x: x - x,
        lambda g, x: x / x,
        lambda g, x: 0 - x,
        lambda g, x: 1 / x,
        lambda g, x: g.apply("eq", x, x),
        lambda g, x: x * np.array([1, 2, 1]),
        lambda g, x: g.apply("floor", x / 49),
        lambda g, x: x / 0,
    ],
)
def test_identities_of_real_numbers_that_floats_break_stay(function):
    assert_stays(function, tensor(N, 3))


def test_a_neutral_operand_still_broadcasts():
    assert steps(optimised(lambda g, x: x * np.ones(3), tensor(N, 1))) == "Broadcast"


def test_bitwise_logic_is_not_taken_for_logic_on_truths():
    assert_stays(lambda g, x: (x & 1, x | 1), tensor(N, dtype=DType.INT32))


def test_exact_division_is_a_multiplication_only_for_floats():
    assert_becomes(lambda g, x: x / 8, lambda g, x: x * 0.125, tensor(N))
    assert_stays(lambda g, x: x / 8, tensor(N, dtype=DType.INT32))


@pytest.mark.parametrize("exponent", [2, 3, 4, 0.5, -0.5, -1])
def test_powers_keep_their_special_values(exponent):
    def function(g, x):
        return g.apply("pow", x, np.full(4, exponent))

    assert "pow" not in steps(optimised(function, tensor(N, 4)))


def test_a_half_power_is_positive_at_minus_zero_and_minus_infinity():
    graph = build(lambda g, x: g.apply("pow", x, 0.5), tensor(3))
    for version in graph, optimise(graph):
        (y,) = run_graph(version, [np.float32([-np.inf, -0.0, 4])])
        assert y.tobytes() == np.float32([np.inf, 0, 2]).tobytes()


def test_the_root_of_a_square_needs_no_special_case():
    assert steps(optimised(lambda g, x: g.apply("pow", x * x + 1, 0.5), tensor(N))) == "mul add sqrt"


def test_integer_powers():
    integers = tensor(N, dtype=DType.INT32)
    assert steps(optimised(lambda g, x: g.apply("pow", x, 3), integers)) == "mul mul"
    assert_stays(lambda g, x: g.apply("pow", x, -1), integers)


def test_a_negated_condition_swaps_the_choices():
    types = tensor(N, dtype=DType.BOOL), tensor(N), tensor(N)
    assert_becomes(lambda g, c, a, b: g.where(~c, a, b), lambda g, c, a, b: g.where(c, b, a), *types)
