"""Builds small IR graphs, and holds the cpu target to the interpreter's results."""

import numpy as np

from graphkiln.ir import DType, Module, Symbol, TensorType, check, run_graph
from graphkiln.ops import Builder
from graphkiln.runtime.native import NativeExecutable
from graphkiln.runtime.options import Options
from graphkiln.targets import cpu as cpu_target


def normal(*shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def module_of(build, *inputs, dtype=np.float32):
    """`build(g, *values)` gives the outputs. An input is an array, or a shape with names for open axes."""
    g, symbols, values = Builder(), {}, []
    for index, given in enumerate(inputs):
        shape, element = (given.shape, given.dtype) if isinstance(given, np.ndarray) else (given, dtype)
        sizes = tuple(symbols.setdefault(n, Symbol(n)) if isinstance(n, str) else n for n in shape)
        values.append(g.input(TensorType(DType.of(element), sizes), f"x{index}"))
    outputs = build(g, *values)
    graph = g.finish(outputs if isinstance(outputs, list | tuple) else [outputs])
    check(graph)
    return Module(graph, tuple(f"y{index}" for index in range(len(graph.outputs))))


def compiled(module, **options):
    code = cpu_target.build(module, Options(**options))
    assert isinstance(code, NativeExecutable), code.fallbacks
    return code


def kinds(code):
    return [kernel.kind for kernel in code.artifact.kernels]


def run(code, *arrays):
    return list(code.run(dict(zip(code.inputs, arrays, strict=True))).values())


def assert_close(actual, expected, tolerance=2e-5):
    """Within a share of the largest finite value. Integers, NaN and infinity must be exact."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if not DType.of(expected.dtype).is_float:
        np.testing.assert_array_equal(actual, expected)
        return
    with np.errstate(invalid="ignore"):  # signalling NaNs
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-30)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def agrees(build, *inputs, sizes=({},), dtype=np.float32, tolerance=2e-5, **options):
    """Compile once, and compare for each choice of the dynamic sizes. Gives the code."""
    module = module_of(build, *inputs, dtype=dtype)
    code = compiled(module, **options)
    for chosen in sizes:
        arrays = [
            x if isinstance(x, np.ndarray) else normal(*(chosen.get(n, n) for n in x), dtype=dtype, seed=seed)
            for seed, x in enumerate(inputs)
        ]
        for actual, expected in zip(run(code, *arrays), run_graph(module.graph, arrays), strict=True):
            assert_close(actual, expected, tolerance)
    return code
