"""Operators that make, reshape, cut, join, pad and index tensors."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import graphkiln
from graphkiln import GraphkilnError, InputError, ModelError
from tests.onnx_models import (
    assert_same,
    check_node,
    const,
    node_model,
    onnxruntime_outputs,
    random,
    run_node,
)

X, IMAGE, MAX = random(3, 4, 5), random(2, 8, 4, 6), 2**63 - 1
ROWS = np.array([[2, -1, 0], [0, 0, 1]])
WORDS = np.array([["b", "a"], ["", "b"]], object)

AS_ONNX_RUNTIME = [
    ("ConstantOfShape", [[2, 0, 3]], {}),
    ("ConstantOfShape", [[2, 3]], {"value": np.array([7], np.int8)}),
    ("Constant", [], {"value_floats": [1.5, 2.0]}),
    ("Constant", [], {"value_string": "é"}),
    ("Shape", [X], {"start": -2, "end": 9}),
    ("Size", [X], {}),
    ("Range", [10, 3, -3], {}),
    ("Range", [5, 1, 1], {}),
    ("Range", [0.5, 2.1, 0.25], {}),
    ("EyeLike", [X[0]], {"k": -1, "dtype": TensorProto.INT32}),
    ("Trilu", [X, 1], {"upper": 0}),
    ("OneHot", [ROWS, 3, [1.0, 5.0]], {"axis": 1}),
    ("Reshape", [X, [0, -1, 2]], {}),
    ("Reshape", [X[:, :0], [0, 7]], {"allowzero": 1}),
    ("Flatten", [X], {"axis": -1}),
    ("Flatten", [X], {"axis": 3}),
    ("Squeeze", [X[:1, :, :1]], {}),
    ("Squeeze", [X[:1, :, :1]], {"axes": [-1], "opset": 11}),
    ("Unsqueeze", [X, [4, 0]], {}),
    ("Transpose", [X], {}),
    ("Expand", [X[:, :1], [2, 1, 4, 1]], {}),
    ("Tile", [X, [2, 1, 3]], {}),
    ("DepthToSpace", [IMAGE], {"blocksize": 2}),
    ("DepthToSpace", [IMAGE], {"blocksize": 2, "mode": "CRD"}),
    ("SpaceToDepth", [IMAGE], {"blocksize": 2}),
    ("Slice", [X], {"starts": [1, -3], "ends": [99, -1], "opset": 9}),
    ("Slice", [X, [-1, 1], [-MAX, MAX], const([2, 0]), [-2, MAX]], {}),
    ("Split", [X, [1, 0, 3]], {"axis": 1, "outputs": 3}),
    ("Split", [X], {"axis": -1, "num_outputs": 3, "outputs": 3}),
    ("Split", [X], {"axis": 1, "outputs": 2, "opset": 11}),
    ("Concat", [X, X[:, :0], X[:, :2]], {"axis": -2}),
    ("Concat", [WORDS, WORDS], {"axis": 0}),
    ("Pad", [X, [1, -1, 0, 0, 2, -2], 4.0], {}),
    ("Pad", [X], {"pads": [0, 1, 2, 0, 0, 1], "value": 2.0, "opset": 10}),
    ("CenterCropPad", [X, [8, 2]], {"axes": [0, -1]}),
    ("Gather", [X, ROWS], {"axis": 1}),
    ("Gather", [X, const([[-1]])], {"axis": -1}),
    ("GatherElements", [X[0], ROWS], {"axis": 1}),
    ("GatherND", [X, ROWS.T], {}),
    ("GatherND", [X, ROWS.T], {"batch_dims": 1}),
    ("Scatter", [X[0], ROWS[:1], random(1, 3)], {"opset": 9}),
    ("ScatterElements", [X[0], ROWS, random(2, 3)], {"axis": 1, "reduction": "add"}),
    ("ScatterElements", [X[0] > 0, ROWS, random(2, 3) > 0], {"axis": 1, "reduction": "mul"}),
    ("ScatterND", [X, ROWS[1][:, None], random(3, 4, 5, seed=1)], {"reduction": "max"}),
    ("TensorScatter", [X, X[:, :2] * 2, [0, 3, 1]], {"mode": "circular", "opset": 24}),
    ("ReverseSequence", [X, [3, 1, 2, 3]], {}),
    ("ReverseSequence", [X, [4, 1, 2]], {"batch_axis": 0, "time_axis": 1}),
    ("Where", [X[0] > 0, X, 1.0], {}),
    ("NonZero", [X > 0.5], {}),
    ("Compress", [X, [False, True, True]], {"axis": 2}),
    ("Compress", [X, const([False, True])], {}),
    ("Unique", [ROWS], {"outputs": 4}),
    ("Unique", [ROWS], {"outputs": 4, "sorted": 0}),
    ("Unique", [ROWS[[1, 0, 1]]], {"outputs": 4, "axis": 0}),
    ("Unique", [WORDS], {"outputs": 4, "sorted": 0}),
    ("Dropout", [X, 0.5, False], {"outputs": 2}),
    ("Cast", [[1.5, -0.0, np.inf, np.nan, 1e-7]], {"to": TensorProto.STRING}),
    ("Cast", [["1e-2", "-INF", "nan", "7"]], {"to": TensorProto.FLOAT}),
    ("Cast", [["-9007199254740993", "100.5"]], {"to": TensorProto.INT64}),
]


@pytest.mark.parametrize(
    ("operator", "inputs", "options"), AS_ONNX_RUNTIME, ids=[c[0] for c in AS_ONNX_RUNTIME]
)
def test_agrees_with_onnx_runtime_on_open_sizes(target, operator, inputs, options):
    check_node(target, operator, inputs, dynamic=True, **options)


@pytest.mark.parametrize(
    ("operator", "inputs", "options", "expected"),
    [
        ("Reshape", [X], {"shape": [0, -1], "opset": 1}, X.reshape(3, 20)),
        ("Concat", [X, X], {"opset": 1}, np.hstack([X, X])),
        ("Tile", [X, 2, const(1)], {"opset": 1}, np.hstack([X, X])),
        ("Cast", [ROWS], {"to": "DOUBLE", "opset": 1}, ROWS.astype(np.float64)),
        ("Pad", [[1.0]], {"paddings": [1, 0], "opset": 1}, np.float32([0, 1])),
        ("Pad", [["a"], [0, 1]], {}, np.array(["a", ""])),
        ("OneHot", [[-1], 2, [0, 1]], {"opset": 9}, np.array([[0, 0]])),
        ("NonZero", [WORDS], {}, np.array([[0, 0, 1], [0, 1, 1]])),
        ("Unique", [[np.nan, 1.0, np.nan]], {}, np.float32([1, np.nan])),
        ("Unique", [X[:0]], {}, np.float32([])),
        ("ScatterND", [[-2, 8], [[0], [0]], [-3, -3]], {"reduction": "mean", "opset": 29}, np.array([-3, 8])),
        ("BitCast", [[1.0]], {"to": TensorProto.UINT32, "opset": 26}, np.uint32([0x3F800000])),
        ("CastLike", [[1.9], np.int8(0)], {}, np.int8([1])),
    ],
)
def test_forms_that_onnx_runtime_lacks(target, operator, inputs, options, expected):
    check_node(target, operator, inputs, expected, **options)


@pytest.mark.parametrize(
    ("to", "options", "values", "expected"),
    [
        (TensorProto.FLOAT8E4M3FN, {}, [1e9, -np.inf, np.nan, 1.06], [448, -448, np.nan, 1]),
        (TensorProto.FLOAT8E4M3FN, {"saturate": 0}, [1e9, 2], [np.nan, 2]),
        (TensorProto.FLOAT8E5M2, {"saturate": 0}, [1e9, 2], [np.inf, 2]),
        (TensorProto.FLOAT8E8M0, {}, [1.1, 2, 0, np.inf, np.nan], [2, 2, 2**-127, 2**127, np.nan]),
        (TensorProto.FLOAT8E8M0, {"round_mode": "down"}, [1.9], [1]),
        (TensorProto.FLOAT8E8M0, {"round_mode": "nearest", "saturate": 0}, [1.4, 1.5, 0], [1, 2, np.nan]),
        (TensorProto.INT4, {}, [-8.5, 7.9], [-8, 7]),
    ],
)
def test_casts_to_narrow_types(target, to, options, values, expected):
    (y,) = run_node(target, "Cast", [np.float32(values)], to=to, opset=24, **options)
    np.testing.assert_array_equal(y.astype(np.float32), np.float32(expected))


@pytest.mark.parametrize("dtype", [bool, np.uint16, np.float16, ml_dtypes.bfloat16, np.float64])
def test_eye_like_and_concat_keep_any_type(target, dtype):
    eye = np.eye(2, 3, 1).astype(dtype)
    check_node(target, "EyeLike", [eye], eye, k=1, opset=22, dynamic=True)
    check_node(target, "Concat", [eye, eye], np.hstack([eye, eye]), axis=-1, dynamic=True)


@pytest.mark.parametrize("k", [-MAX - 1, -3, 4, MAX])
def test_a_diagonal_outside_the_matrix_leaves_zeros(target, k):
    check_node(target, "EyeLike", [X[:, :, 0]], np.zeros((3, 4), np.float32), k=k)


@pytest.mark.parametrize("step", [1, 2, -1])
def test_constant_slices_of_any_length(step):
    bounds = [-MAX, -(2**31), -3, -1, 0, 1, 3, 2**31 - 1, MAX]
    for start, end in itertools.product(bounds, bounds):
        inputs = [X[0, 0], const([start]), const([end]), None, const([step])]
        program = graphkiln.compile(node_model("Slice", inputs, dynamic=True)[0], target="ref")
        for length in 5, 2, 1, 0:
            x = random(length)
            first = max(start, -length) if step < 0 else start  # where Python would take nothing
            assert_same(program.run({"x0": x})["y0"], x[first:end:step])


@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
@pytest.mark.parametrize("given", [const, np.array])
def test_padding_with_a_tensors_own_elements(target, mode, given):
    proto, feeds = node_model("Pad", [X[0], given([2, 3]), None, const([1])], mode=mode, dynamic=True)
    program = graphkiln.compile(proto, target=target)
    for x in X[0], X[0, :, :2], X[0, :, :1]:
        assert_same(program.run(feeds | {"x0": x})["y0"], np.pad(x, [(0, 0), (2, 3)], mode))


def test_one_reshape_serves_every_shape_input(target):
    proto, feeds = node_model("Reshape", [X, [0, 0, 0]])
    program = graphkiln.compile(proto, target=target)
    for shape in [0, 0, 0], [-1, 2, 0], [0, -1, 1], [6, 5, 2]:
        feeds["x1"] = np.array(shape)
        assert_same(list(program.run(feeds).values()), onnxruntime_outputs(proto, feeds))
    for shape in [-1, -1, 1], [-2, 2, 5], [7, -1, 1], [1, 1, 1]:
        with pytest.raises(InputError, match="Reshape 'y0'"):
            program.run(feeds | {"x1": np.array(shape)})


@pytest.mark.parametrize("seed", [{}, {"seed": 3}])
def test_dropout_in_training_mode(target, seed):
    x = random(4000)
    y, kept = run_node(target, "Dropout", [x, 0.25, True], outputs=2, **seed)
    assert 0.7 < kept.mean() < 0.8
    assert_same(y, x * kept / np.float32(0.75))


@pytest.mark.parametrize(
    ("operator", "inputs", "options", "cause"),
    [
        ("Concat", [X, X], {"axis": 3}, "axis 3"),
        ("Concat", [X, X[0]], {"axis": 0}, "ranks differ"),
        ("Concat", [X, X[:, :2]], {"axis": 0}, "outside axis 0"),
        ("Concat", [X, X > 0], {"axis": 0}, "types differ"),
        ("EyeLike", [X], {}, "rank 2"),
        ("Squeeze", [X, const([0])], {}, "size 3"),
        ("Unsqueeze", [X, const([0, -5])], {}, "repeat"),
        ("Slice", [X, const([0]), const([1, 2])], {}, "differ in length"),
        ("Slice", [X, [0], [1], None, [0]], {}, "step"),
        ("Split", [X, [1, 1]], {"outputs": 2}, "2 and 3"),
        ("Pad", [X, const([1, 1])], {}, "2 pads for 3 axes"),
        ("Pad", [X[0, 0], [-3, -3]], {}, "negative"),
        ("Pad", [X[0, 0, :0], [1, 0]], {"mode": "edge"}, "empty axis"),
        ("Range", [0, 5, 0], {}, "step"),
        ("Expand", [X, [2, 1]], {}, "broadcast"),
        ("ConstantOfShape", [[-1]], {}, "negative"),
        ("Reshape", [X[:0], const([0, 0, -1])], {"allowzero": 1}, "-1"),
        ("Gather", [X, 3], {}, "index 3"),
        ("Gather", [X, const(-4)], {}, "index -4"),
        ("ScatterND", [X[0, 0], [[5]], [1.0]], {}, "index 5"),
        ("ReverseSequence", [X, [3, 1, 2, 4]], {}, "length"),
        ("TensorScatter", [X, X[:, :2], [0, -1, 1]], {"opset": 24}, "write index"),
        ("Cast", [["seven"]], {"to": 1}, "seven"),
    ],
)
def test_refusals(target, operator, inputs, options, cause):
    with pytest.raises(GraphkilnError, match=f"{operator} 'y0'.*{cause}"):
        run_node(target, operator, inputs, **options)


def test_a_result_too_large_to_count_is_an_error(target):
    with pytest.raises(InputError, match=r"elements|memory|large"):
        run_node(target, "ConstantOfShape", [[2**47, 2**47]])


def test_sizes_that_cannot_fit_are_refused_before_any_run():
    with pytest.raises(ModelError, match="60 elements"):
        graphkiln.compile(node_model("Reshape", [X, const([7, -1])])[0], target="ref")


@pytest.mark.parametrize(
    ("start", "limit", "delta"),
    [
        (2**60, 2**60 + 5, 1),
        (0, 2**60, 2**58),
        (-(2**60), -(2**60) - 7, -2),
        (3, 2, 2),
        (2, 3, -2),
        (4, 4, 3),
    ],
)
def test_a_range_may_have_bounds_larger_than_any_size(target, start, limit, delta):
    expected = np.array(range(start, limit, delta), np.int64)
    check_node(target, "Range", [np.int64(start), np.int64(limit), np.int64(delta)], expected)


def test_an_index_with_no_coordinates_picks_the_whole_tensor(target):
    x, updates, indices = random(2), random(3, 2), np.zeros((3, 0), np.int64)
    check_node(target, "GatherND", [x, indices], np.tile(x, (3, 1)))
    check_node(target, "ScatterND", [x, indices, updates], x + updates.sum(0), reduction="add")


def test_a_reshape_cannot_copy_an_axis_that_is_not_there():
    with pytest.raises(ModelError, match="only 2 axes"):
        run_node("ref", "Reshape", [random(0, 2), const([0, 2, 0])])


@pytest.mark.parametrize(
    ("operator", "cause"), [("DepthToSpace", "6 channels"), ("SpaceToDepth", "side of 5")]
)
def test_blocks_that_do_not_fit_are_refused_with_the_cause(operator, cause):
    with pytest.raises(ModelError, match=cause):
        run_node("ref", operator, [random(1, 6, 4, 5)], blocksize=2)
