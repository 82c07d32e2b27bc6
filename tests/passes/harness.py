"""Builds graphs from functions, and checks that rewriting keeps their meaning."""

import numpy as np

from graphkiln.ir import Constant, DType, Sizes, Symbol, TensorType, check, dims, format_graph, run_graph
from graphkiln.ops import Builder
from graphkiln.passes import optimise

N, M = Symbol("n"), Symbol("m")
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0]


def tensor(*shape, dtype=DType.FLOAT32):
    return TensorType(dtype, shape)


def weights(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def build(function, *types):
    g = Builder()
    results = function(g, *map(g.input, types))
    return g.finish(results if isinstance(results, tuple) else [results])


def _samples(graph):
    """Inputs that are ordinary, empty, and sprinkled with NaN and infinity."""
    random = np.random.default_rng(0)
    for sizes, special in ({N: 3, M: 5}, False), ({N: 0, M: 1}, False), ({N: 4, M: 2}, True):
        arrays = []
        for value in graph.inputs:
            array = np.asarray(random.standard_normal([dims.substitute(dim, sizes) for dim in value.shape]))
            if special and value.dtype.is_float:
                array.flat[: len(SPECIAL)] = SPECIAL
            elif not value.dtype.is_float:
                array = array > 0 if value.dtype is DType.BOOL else (array * 300).astype(np.int64)
            arrays.append(np.asarray(array).astype(value.dtype.numpy))
        yield arrays


def assert_same_meaning(before, after, tolerance=1e-4):
    check(after)
    assert [value.type for value in after.outputs] == [value.type for value in before.outputs]
    for inputs in _samples(before):
        for want, got in zip(run_graph(before, inputs), run_graph(after, inputs), strict=True):
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, strict=True)


def optimised(function, *types, tolerance=1e-4):
    before = build(function, *types)
    after = optimise(before)
    assert_same_meaning(before, after, tolerance)
    return after


def steps(graph):
    """The names of the nodes that compute or check something."""
    ops = (node.op for node in graph.nodes if not isinstance(node.op, Constant | Sizes))
    return " ".join(str(op).split("(")[0] for op in ops)


def assert_becomes(function, expected, *types):
    assert format_graph(optimised(function, *types)) == format_graph(build(expected, *types))


def assert_stays(function, *types):
    assert_becomes(function, function, *types)
