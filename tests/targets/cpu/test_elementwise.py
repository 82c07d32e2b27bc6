import itertools
import math

import numpy as np
import pytest

from graphkiln.ir import DType, run_graph
from graphkiln.ops import FUNCTIONS
from graphkiln.targets.cpu.emit.conversions import NATIVE_TYPES
from graphkiln.targets.cpu.emit.elementwise import ELEMENTWISE
from tests.graphs import agrees, compiled, module_of, normal, run

SPECIAL = [0, -0.0, 1, -1, 2, -3, 0.5, -2.5, 1e-40, 1e-20, 88.5, -100, 3e7, 3e38, np.inf, -np.inf, np.nan]


def test_every_function_has_code():
    assert ELEMENTWISE.keys() == FUNCTIONS.keys()


def results(names, operands, **options):
    """Each function's native result, beside the reference's at double precision."""

    def build(g, *values):
        return [g.apply(name, *values) for name in names]

    wide = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in operands]
    expected = run_graph(module_of(build, *wide).graph, wide)
    return zip(names, run(compiled(module_of(build, *operands), **options), *operands), expected, strict=True)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 6e-7), (np.float64, 2e-15)])
@pytest.mark.parametrize("arity", [1, 2])
def test_float_functions_are_accurate_over_their_whole_range(cpu, dtype, tolerance, arity):
    ordinary = np.concatenate([normal(3001) * scale for scale in (1e-4, 1, 8, 500)])
    grid = np.array(list(itertools.product(SPECIAL, repeat=arity))).T
    operands = [np.concatenate([np.roll(ordinary, 4000 * n), grid[n]]).astype(dtype) for n in range(arity)]
    names = [name for name, f in FUNCTIONS.items() if f.arity == arity and "float" in f.kinds]
    floors = {"gelu": tolerance, "gelu_tanh": tolerance, "sigmoid": tolerance / 100}  # far out in their tails
    for name, actual, expected in results(names, operands, cpu=cpu):
        with np.errstate(over="ignore"):
            expected = expected.astype(actual.dtype)
        floor = floors.get(name, 2 * np.finfo(dtype).tiny)
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=floor, err_msg=name)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64, np.uint64])
def test_integer_functions_never_trap(dtype):
    info = np.iinfo(dtype)
    values = [n for n in (info.min, -7, -2, -1, 0, 1, 2, 3, 8, 31, 64, info.max) if n >= info.min]
    operands = list(np.array(list(itertools.product(values, repeat=2)), dtype).T.copy())
    names = [name for name, f in FUNCTIONS.items() if f.arity == 2 and "signed" in f.kinds]
    for name, actual, expected in results(names, operands):
        np.testing.assert_array_equal(actual, expected, err_msg=name)


NARROW_FLOATS = sorted((dtype for dtype in NATIVE_TYPES if dtype.wide is not dtype), key=str)


@pytest.mark.parametrize("dtype", NARROW_FLOATS, ids=str)
def test_narrow_floats_convert_exactly_both_ways(cpu, dtype):
    codes = np.arange(2**dtype.bits, dtype=f"u{dtype.itemsize}").view(dtype.numpy)
    with np.errstate(all="ignore"):
        exact = np.unique(codes.astype(np.float32))
        exact = exact[np.isfinite(exact)]
        halfway = exact[1:] / 2 + exact[:-1] / 2
        nearby = [np.nextafter(halfway, np.float32(side)) for side in (-np.inf, np.inf)]
        floats = np.concatenate([exact, halfway, *nearby, exact * np.float32(1.07), np.float32([np.inf])])

    def build(g, codes, floats):
        return [g.cast(codes, DType.FLOAT32), g.cast(floats, dtype)]

    agrees(build, codes, floats, tolerance=0, cpu=cpu)


def test_casts_to_integers_truncate_saturate_and_wrap(cpu):
    targets = [DType.BOOL, DType.INT4, DType.UINT8, DType.INT32, DType.INT64, DType.UINT64]
    x = np.array([*SPECIAL, 300.7, -300.7, 1e19, -1e19], np.float32)
    agrees(lambda g, x: [g.cast(x, dtype) for dtype in targets], x, cpu=cpu)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8])
def test_transposing_and_interleaving_at_awkward_sizes(cpu, dtype):
    def build(g, x, colours):
        return [g.transpose(x, (1, 0)) + 1, g.transpose(colours, (1, 0))]

    sizes = [{"m": m, "n": n} for m, n in [(1, 1), (16, 32), (37, 19), (3, 1100), (0, 5)]]
    agrees(build, ("m", "n"), (3, "n"), sizes=sizes, dtype=dtype, cpu=cpu)


@pytest.mark.parametrize(("wide", "narrow"), [("i4", "u1"), ("i4", "i2"), ("i8", "i4")])
def test_a_last_element_that_is_narrowed_leaves_its_neighbour_alone(cpu, wide, narrow):
    x, memory = np.arange(17, dtype=wide), np.full(32, 99, narrow)
    code = compiled(module_of(lambda g, x: g.cast(g.apply("max", x, 3), DType.of(memory.dtype)), x), cpu=cpu)
    result = code.run_into({"x0": x}, {"y0": memory[:17]})["y0"]
    assert [*result, *memory[17:]] == [*x.clip(3), *[99] * 15]


def ulps(actual, expected):
    with np.errstate(all="ignore"):
        expected = expected.astype(actual.dtype)
        assert np.array_equal(np.isnan(actual), np.isnan(expected))
        assert np.array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))
        differs = (actual != expected) & ~np.isnan(expected)
        return (np.abs(actual - expected) / np.spacing(np.abs(expected)))[differs].max(initial=0)


def of_every_magnitude(dtype, seed):
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    exponents = [rng.uniform(*ends, 3000) for ends in [(info.minexp - 20, info.maxexp), (-4, 10), (10, 50)]]
    sizes = 2 ** np.concatenate(exponents)
    near = [1 + normal(500, dtype=float) * 1e-3, rng.integers(1, 10**6, 500) * (np.pi / 2)]
    return rng.permutation(np.concatenate([sizes, -sizes, *near, [0, -0.0, 710.4, info.max]])).astype(dtype)


@pytest.mark.parametrize(("dtype", "most"), [(np.float32, 1), (np.float64, 3)])
def test_circular_and_hyperbolic_functions_keep_their_last_places(cpu, dtype, most):
    names = [prefix + name + h for prefix in ("", "a") for name in ("sin", "cos", "tan") for h in ("", "h")]
    names.remove("tanh")
    x, y = (of_every_magnitude(dtype, seed) for seed in (0, 1))
    for name, actual, expected in [
        *results(names, [x], cpu=cpu),
        *results(["atan2", "pow"], [x, y], cpu=cpu),
    ]:
        assert ulps(actual, expected) <= most, name


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_remainders_and_whole_powers_are_exact(cpu, dtype):
    x, y = (of_every_magnitude(dtype, seed) for seed in (0, 1))
    with np.errstate(all="ignore"):
        x[::3] = y[::3] * np.arange(len(y[::3]), dtype=dtype)
    bases, exponents = np.mgrid[-40:41, 0:5].reshape(2, -1).astype(dtype)
    for name, operands in [("fmod", [x, y]), ("pow", [bases, exponents])]:
        ((_, actual, expected),) = results([name], operands, cpu=cpu)
        assert ulps(actual, expected) == 0, name


def test_float64_powers_and_error_functions_hold_far_out(cpu):
    bases = np.random.default_rng(0).uniform(0.5, 2, 4000)
    exponents = np.linspace(-700, 700, 4000) / np.log(bases)
    assert ulps(*next(results(["pow"], [bases, exponents], cpu=cpu))[1:]) <= 2
    x = np.linspace(-37, 9, 4001)
    (_, erf, expected), (_, gelu, _) = results(["erf", "gelu"], [x], cpu=cpu)
    assert ulps(erf, expected) <= 2
    assert ulps(gelu, x / 2 * np.array([math.erfc(-n * math.sqrt(0.5)) for n in x])) <= 6
