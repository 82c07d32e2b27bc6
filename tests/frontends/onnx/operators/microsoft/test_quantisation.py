"""ONNX Runtime's quantised operators, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

from graphkiln import ModelError
from graphkiln.frontends.onnx import read_model
from graphkiln.ops.quantisation import DequantizingMatMul
from graphkiln.targets import cpu
from tests.onnx_models import (
    assert_same,
    check,
    check_node,
    const,
    node_model,
    onnxruntime_outputs,
    random,
    run,
    run_node,
)

MICROSOFT = {"domain": "com.microsoft"}


def codes(*shape, dtype=np.uint8, seed=0):
    """Signed ones are small enough that ONNX Runtime's sums cannot saturate."""
    low, high = (0, 256) if dtype is np.uint8 else (-64, 64)
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def steps(scale=0.037, zero=120):
    return [const(scale), const(zero, np.uint8)]


@pytest.mark.parametrize(
    ("bits", "zeros"), [(4, None), (4, "packed"), (4, "float"), (8, "packed"), (2, None)]
)
def test_matmul_n_bits(target, bits, zeros):
    zero_points = {None: None, "packed": const(codes(20, -(-3 * bits // 8))), "float": const(random(20, 3))}
    weights = const(codes(20, 3, 4 * bits))
    inputs = [
        random(2, 5, 90),
        weights,
        const(random(20, 3) / 2**bits),
        zero_points[zeros],
        None,
        const(random(20)),
    ]
    sizes = {"K": 90, "N": 20, "bits": bits, "block_size": 32}
    program = check_node(target, "MatMulNBits", inputs, atol=1e-4, **sizes, **MICROSOFT)
    assert target == "ref" or not program.fallbacks


def test_matmul_n_bits_with_given_weights_and_groups(target):
    groups = np.arange(32, dtype=np.int32) % 2
    x, packed, scales = random(3, 32), codes(6, 2, 8), random(6, 2)
    weights = (np.stack([packed & 15, packed >> 4], -1).reshape(6, 32) - np.float32(8)) * scales[:, groups]
    inputs = [x, packed, scales, None, groups]
    check_node(target, "MatMulNBits", inputs, x @ weights.T, atol=1e-4, K=32, N=6, block_size=16, **MICROSOFT)


def test_matmul_n_bits_refuses_weights_of_the_wrong_size():
    inputs = [random(3, 32), const(codes(6, 2, 7)), const(random(6, 2))]
    with pytest.raises(ModelError, match=r"MatMulNBits.*84 elements"):
        run_node("ref", "MatMulNBits", inputs, K=32, N=6, block_size=16, **MICROSOFT)


@pytest.mark.parametrize(
    ("table", "zeros", "bits"),
    [
        (codes(9, 24), None, 4),
        (codes(9, 24), codes(9, 2), 4),
        (codes(9, 48), codes(9, 3), 8),
        ((codes(9, 48, dtype=np.int8) // 8).astype(ml_dtypes.int4), None, 4),
    ],
)
def test_gather_block_quantized(target, table, zeros, bits):
    indices = np.array([[0, 8], [-1, 3]])
    inputs = [const(table), indices, const(random(9, 3)), None if zeros is None else const(zeros)]
    check_node(target, "GatherBlockQuantized", inputs, bits=bits, block_size=16, **MICROSOFT)


WEIGHTS, SCALES = const(codes(24, 36, dtype=np.int8)), const(np.abs(random(36)) / 100)
FLOAT_RESULTS = {
    "DynamicQuantizeMatMul": (
        [random(2, 5, 24), const(codes(24, 36)), SCALES, const(codes(36)), random(36)],
        {},
    ),
    "MatMulIntegerToFloat": ([codes(5, 24), WEIGHTS, 0.02, SCALES, np.uint8(99), None, random(36)], {}),
    "QGemm": ([codes(24, 5), *steps(), WEIGHTS, const(0.01), const(0, np.int8)], {"transA": 1, "alpha": 0.5}),
    "QAttention": (
        [codes(2, 5, 24), WEIGHTS, const(random(36)), 0.01, SCALES, np.int32([5, 3]), np.uint8(128)],
        {"num_heads": 2},
    ),
}


@pytest.mark.parametrize("operator", FLOAT_RESULTS)
def test_products_with_float_results(target, operator):
    inputs, attributes = FLOAT_RESULTS[operator]
    program = check_node(target, operator, inputs, atol=1e-4, **attributes, **MICROSOFT)
    assert target == "ref" or not program.fallbacks


A, B, RESULT = [codes(2, 4, 6, 6), *steps()], [codes(2, 4, 6, 6, seed=1), *steps(0.021, 7)], steps(0.043, 111)
BYTE_RESULTS = [
    ("QLinearAdd", A + B + RESULT, {}),
    ("QLinearMul", A + B + RESULT, {}),
    ("QLinearWhere", [codes(2, 4, 6, 6) > 99, *A, *B, *RESULT], {}),
    ("QLinearConcat", RESULT + A + B, {"axis": 1}),
    ("QLinearSigmoid", A + steps(1 / 256, 0), {}),
    ("QLinearLeakyRelu", A + RESULT, {"alpha": 0.3}),
    ("QLinearGlobalAveragePool", A + RESULT, {"channels_last": 1}),
    ("QLinearAveragePool", A + RESULT, {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}),
    ("QLinearConv", [*A, const(codes(5, 6, 3, 3)), *steps(0.0004), *RESULT], {"channels_last": 1}),
    ("QLinearConv", [*A, const(codes(6, 2, 3, 3)), *steps(0.0004), *RESULT], {"group": 2}),
    ("NhwcMaxPool", A[:1], {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1}),
    (
        "QGemm",
        [codes(5, 24), *steps(), WEIGHTS, const(0.001), const(0, np.int8), np.int32([900]), *RESULT],
        {},
    ),
]


@pytest.mark.parametrize(("operator", "inputs", "attributes"), BYTE_RESULTS)
def test_byte_results_are_within_a_step(target, operator, inputs, attributes):
    proto, feeds = node_model(operator, inputs, **attributes, **MICROSOFT)
    (actual,), (expected,) = run(target, proto, feeds), onnxruntime_outputs(proto, feeds)
    assert actual.dtype == expected.dtype
    assert_same(actual.astype(np.float32), expected.astype(np.float32), rtol=0, atol=1)
    assert (actual == expected).mean() > 0.95


def test_softmax_and_mean(target):
    x = (A[0].astype(np.float64) - 120) * np.float32(0.037)
    softmax = np.rint(np.exp(x) / np.exp(x).sum((2, 3), keepdims=True) * 256).astype(np.uint8)
    proto, feeds = node_model("QLinearSoftmax", A + steps(1 / 256, 0), axis=2, **MICROSOFT)
    proto.graph.node[0].attribute.append(helper.make_attribute("opset", 11))
    check(target, proto, feeds, softmax)
    mean = (np.rint(x.mean(2) / np.float32(0.043)) + 111).astype(np.uint8)
    check_node(target, "QLinearReduceMean", A + RESULT, mean, axes=[2], keepdims=0, **MICROSOFT)


@pytest.mark.parametrize("shape", [(2,), (2, 16)])
def test_lstm_with_byte_weights(target, shape):
    """It is the float LSTM on the weights that the bytes stand for, and near ONNX Runtime's result."""
    x, stored = random(5, 3, 6), [codes(2, depth, 16, dtype=np.int8) for depth in (6, 4)]
    scale, zero = np.abs(random(*shape)) / 200, np.zeros(shape, np.int8)
    options = {"direction": "bidirectional", "hidden_size": 4, "outputs": 3}
    floats = [(weights * scale.reshape(2, 1, -1)).transpose(0, 2, 1) for weights in stored]
    inputs = [x, *map(const, stored), *[None] * 5, *map(const, [scale, zero, scale, zero])]
    proto, feeds = node_model("DynamicQuantizeLSTM", inputs, **options, **MICROSOFT)
    program = check(target, proto, feeds, onnxruntime_outputs(*node_model("LSTM", [x, *floats], **options)))
    assert_same(list(program.run(feeds).values()), onnxruntime_outputs(proto, feeds), atol=0.02)
    assert target == "ref" or not program.fallbacks
    if target == "cpu":  # no kernel widens the weights, and both directions' inputs take one product
        nodes = cpu.prepare(read_model(proto).lower().graph).walk()
        assert sum(isinstance(step.op, DequantizingMatMul) for step in nodes) == 3


@pytest.mark.parametrize("has_segments", [False, True])
def test_embeddings_of_bytes(target, has_segments):
    def for_segments(value):
        return value if has_segments else None

    ids, mask = np.int32([[1, 8, 3], [0, 2, 2]]), np.int32([[1, 1, 1], [1, 0, 0]])
    tables = [const(codes(*shape, seed=at)) for at, shape in enumerate([(9, 8), (5, 8), (2, 8), (8,), (8,)])]
    scales, zeros = map(list, zip(*(steps(0.01 * at, 100 + at) for at in range(1, 6)), strict=True))
    for group in tables, scales, zeros:
        group[2] = for_segments(group[2])
    inputs = [ids, for_segments(mask), *tables, mask, *scales, *zeros]
    check_node(target, "QEmbedLayerNormalization", inputs, outputs=2, atol=1e-4, **MICROSOFT)
