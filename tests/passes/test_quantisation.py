"""Products of dequantised tensors keep their integers, and their results."""

import numpy as np
import pytest

from graphkiln.frontends.onnx.operators.quantisation import dequantize, quantize
from graphkiln.ir import DType, check, run_graph
from graphkiln.ir.float_formats import FLOAT8S
from graphkiln.ops import Conv, Gather, MatMul, Pool, Window
from graphkiln.ops.quantisation import Dequantize, DequantizingMatMul, IntegerConv
from graphkiln.passes import apply_rules, quantisation
from tests.graphs import assert_close, module_of, normal

F32 = DType.FLOAT32
WINDOW = Window((3, 3), (1, 1), (1, 1), (1, 1), (5, 5))


def codes(*shape, dtype=np.int8):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


def restored(g, x, shape=None, axis=0, block=1, shifted=True):
    """With parameters of this shape."""
    x = g.constant(x) if isinstance(x, np.ndarray) else x
    shape = shape or (1,) * x.rank
    zero = codes(*shape, dtype=x.dtype.numpy) * shifted
    return g.emit(Dequantize(F32, axis, block), x, g.constant(np.abs(normal(*shape))), g.constant(zero))


def operand_types(kind, build, *inputs):
    """Those of the one node of this kind, once the rules have run."""
    graph = module_of(build, *inputs).graph
    assert quantisation.is_quantised(graph)
    rewritten = apply_rules(graph, quantisation.RULES)
    check(rewritten)
    assert_close(*(run_graph(version, inputs)[0] for version in (rewritten, graph)))
    (node,) = (node for node in rewritten.nodes if isinstance(node.op, kind))
    return [str(value.dtype) for value in node.inputs[:2]]


@pytest.mark.parametrize("dtype", FLOAT8S, ids=str)
@pytest.mark.parametrize(("zero", "scales"), [(0, (1, 6)), (1, (1, 6)), (0, (8, 1))])
def test_float8_is_multiplied_as_it_is_if_its_scales_can_wait(dtype, zero, scales):
    def scaled(g, x, shape, zero=0):
        return g.emit(
            Dequantize(F32), x, g.constant(normal(*shape)), g.constant(np.full(shape, zero, x.dtype.numpy))
        )

    def product(g, x):
        return scaled(g, x, (3, 1)) @ scaled(g, g.constant(normal(8, 6, dtype=dtype.numpy)), scales, zero)

    def convolution(g, x):
        weights = g.constant(normal(6, 8, 3, 3, dtype=dtype.numpy))
        return g.emit(Conv(WINDOW, 1, F32), x, scaled(g, weights, (*scales[::-1], 1, 1), zero))

    narrow = str(dtype) if (zero, scales) == (0, (1, 6)) else "float32"
    assert operand_types(MatMul, product, normal(3, 8, dtype=dtype.numpy)) == [narrow, narrow]
    assert operand_types(Conv, convolution, normal(1, 8, 5, 5)) == ["float32", narrow]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_matmul_of_bytes_through_views(dtype):
    def build(g, x):
        weights = g.transpose(restored(g, codes(6, 8, dtype=dtype), (6, 1)), (1, 0))
        return g.reshape(restored(g, x), (2, 3, 8)) @ weights

    assert operand_types(MatMul, build, codes(6, 8, dtype=np.uint8)) == ["uint8", "int8"]


@pytest.mark.parametrize(
    ("kind", "parameters", "expected"),
    [
        (DequantizingMatMul, {"shape": (1, 6), "shifted": False}, "int8"),
        (DequantizingMatMul, {"shape": (1, 6)}, "int8"),
        (DequantizingMatMul, {"shape": (3, 6), "block": 4}, "int8"),
        (MatMul, {"shape": (10, 1)}, "float32"),
        (MatMul, {"shape": (10, 3), "axis": 1, "block": 2}, "float32"),
    ],
)
def test_weights_stay_narrow_if_each_column_has_its_own_scales(kind, parameters, expected):
    def build(g, x):
        return x @ restored(g, codes(10, 6), **parameters)

    assert operand_types(kind, build, normal(2, 3, 10)) == ["float32", expected]


def test_a_sum_that_could_wrap_stays_in_floats():
    x = np.full((1, 70_000), 255, np.uint8)

    def build(g, x):
        return restored(g, x, shifted=False) @ restored(g, np.full((70_000, 2), -128, np.int8), shifted=False)

    graph = apply_rules(module_of(build, x).graph, quantisation.RULES)
    assert (run_graph(graph, [x])[0] < 0).all()


@pytest.mark.parametrize(
    ("kind", "x", "expected"),
    [(IntegerConv, codes(1, 4, 5, 5), ["int8", "int16"]), (Conv, normal(1, 4, 5, 5), ["float32", "int16"])],
)
def test_convolution(kind, x, expected):
    def build(g, x):
        weights = restored(g, codes(6, 4, 3, 3, dtype=np.uint8), (6, 1, 1, 1))
        return g.emit(Conv(WINDOW, 1, F32), x if x.dtype is F32 else restored(g, x), weights)

    assert operand_types(kind, build, x) == expected


def test_gather_and_max_pool_work_on_the_integers():
    def look_up(g, index):
        return g.gather(restored(g, codes(9, 8), (9, 2), 1, 4), 0, index)

    graph = apply_rules(module_of(look_up, np.array([[1, 7]])).graph, quantisation.RULES)
    assert next(node.output.dtype for node in graph.nodes if isinstance(node.op, Gather)) is DType.INT8
    assert operand_types(Dequantize, look_up, np.array([[1, 7]])) == ["int8", "float32"]
    pooled = operand_types(Pool, lambda g, x: g.emit(Pool("max", WINDOW), restored(g, x)), codes(1, 2, 5, 5))
    assert pooled == ["int8"]


def test_float16_weights_are_not_widened_in_memory():
    def build(g, x):
        return x @ g.transpose(g.cast(g.constant(normal(300, 200, dtype=np.float16)), F32), (1, 0))

    assert operand_types(MatMul, build, normal(2, 3, 200)) == ["float32", "float16"]


@pytest.mark.parametrize(("scale", "fill", "roundings"), [(0.3, 0, 0), (0.31, 0, 1), (0.3, 1, 1)])
def test_rounding_again_is_dropped_only_if_it_changes_nothing(scale, fill, roundings):
    def build(g, x):
        zero, step = g.constant(np.uint8(7)), g.constant(np.float32(scale))
        padded = g.pad(dequantize(g, x, g.constant(np.float32(0.3)), zero), (0, 1), (0, 1), fill)
        return dequantize(g, quantize(g, padded, step, zero), step, zero)

    x = codes(16, 16, dtype=np.uint8)
    graph = module_of(build, x).graph
    rewritten = apply_rules(graph, quantisation.RULES)
    assert sum(str(node.op) == "round" for node in rewritten.nodes) == roundings
    np.testing.assert_array_equal(run_graph(rewritten, [x])[0], run_graph(graph, [x])[0])
