import operator

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from graphkiln.errors import ModelError
from graphkiln.ir import Symbol, dims

n, m, signed = Symbol("n", 0, 40), Symbol("m", 0, 40), Symbol("s", -20, 20)

# Each operation on dimensions, beside its meaning for integers.
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (dims.floor_div, operator.floordiv),
    (dims.minimum, min),
    (dims.maximum, max),
    (dims.less, lambda a, b: int(a < b)),
    (dims.equal, lambda a, b: int(a == b)),
]

trees = st.recursive(
    st.sampled_from([n, m, signed]) | st.integers(-6, 9),
    lambda inner: st.tuples(st.sampled_from(OPERATIONS), inner, inner),
    max_leaves=7,
)
bindings = st.fixed_dictionaries({symbol: st.integers(symbol.low, symbol.high) for symbol in (n, m, signed)})
properties = settings(
    max_examples=250,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)


def build(tree):
    return tree[0][0](build(tree[1]), build(tree[2])) if isinstance(tree, tuple) else tree


def compute(tree, values):
    if isinstance(tree, tuple):
        return tree[0][1](compute(tree[1], values), compute(tree[2], values))
    return values.get(tree, tree)


@properties
@given(trees, bindings)
def test_simplifying_keeps_the_value_and_the_bounds_hold_it(tree, values):
    try:
        expected = compute(tree, values)
    except ZeroDivisionError:
        return
    dim = build(tree)
    low, high = dims.bounds(dim)
    assert dims.substitute(dim, values) == expected
    assert low <= expected <= high


@properties
@given(trees, trees, bindings)
def test_what_is_proved_is_true(a, b, values):
    try:
        holds = compute(a, values) <= compute(b, values)
    except ZeroDivisionError:
        return
    assert holds or not dims.known_le(build(a), build(b))


@properties
@given(trees, trees)
def test_the_order_of_operands_does_not_matter(a, b):
    a, b = build(a), build(b)
    assert (a + b, a * b) == (b + a, b * a)
    assert hash(a + b) == hash(b + a)
    assert a + b - b == a


@pytest.mark.parametrize(
    ("dim", "expected"),
    [
        ((n + m) * (n - m), n * n - m * m),
        (12 * n * m // (4 * m), 3 * n),
        (n // 2 // 2, n // 4),
        ((4 * n + 3) // 4, n),
        (dims.minimum(n, n + m), n),
        (dims.maximum(n // 2, n), n),
        (dims.equal(n, -1), 0),
        (n % 1, 0),
    ],
)
def test_normal_forms(dim, expected):
    assert dim == expected
    assert type(dim) is type(expected)


def test_symbols_with_one_name_are_different():
    assert Symbol("n") != Symbol("n")


def test_an_expression_has_no_truth_value():
    with pytest.raises(TypeError, match="run time"):
        bool(n)


def test_only_unsteady_late_symbols_depend_on_data():
    count, scaled = Symbol("count", late=True), Symbol("scaled", late=True, steady=True)
    assert [dims.is_late(size + n) for size in (m, scaled, count)] == [False, True, True]
    assert [dims.depends_on_data(size + n) for size in (m, scaled, count)] == [False, False, True]


def test_a_product_of_very_many_sums_is_refused():
    with pytest.raises(ModelError, match="more than 1024 terms"):
        dims.product(Symbol("n") + 1 for _ in range(32))
