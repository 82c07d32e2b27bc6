"""Files that bend the standard, which ONNX Runtime runs, and whose meaning is plain."""

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.errors import InputError, ModelError
from tests.onnx_models import (
    assert_same,
    check,
    check_node,
    const,
    model,
    node,
    node_model,
    random,
    run,
    tensor,
)

X, IMAGE, DOUBLING = random(2, 3), random(1, 2, 4, 4), const([1.0, 1, 2, 2])
STUMP = {
    "domain": "ai.onnx.ml",
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_featureids": [0, 0, 0],
    "nodes_values": [0.0, 0.0, 0.0],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
    "target_treeids": [0, 0, 0, 0],
    "target_nodeids": [1, 1, 2, 2],
    "target_ids": [0, 0, 0, 0],
    "target_weights": [1.0, 1.0, 2.0, 2.0],
}
SAMPLES = np.float32([[-1], [1], [np.nan]])


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes"),
    [
        ("PRelu", [X, const(random(1, 1, 3))], {}),
        ("PRelu", [random(2, 1), const(X)], {}),
        ("LayerNormalization", [X, const(random(3))], {"stash_type": 0}),
        ("RMSNormalization", [X, const(random(3))], {"stash_type": 0, "opset": 23}),
        ("DynamicSlice", [X, np.array([1]), np.array([3]), const([1])], {"opset": 9}),
        ("MemcpyToHost", [X], {}),
        ("MaxPool", [IMAGE], {"kernel_shape": [7, 2], "strides": [7, 2]}),
        ("AveragePool", [IMAGE], {"kernel_shape": [5, 5], "strides": [2, 2]}),
        ("Resize", [IMAGE, None, const([1, 1, 0.6, 1.7])], {"nearest_mode": ""}),
        ("Resize", [IMAGE, None, const([[1.0, 1, 2, 2]])], {}),
        ("Resize", [IMAGE, None, None, const([[1, 2, 7, 5]])], {}),
        ("Resize", [IMAGE, None, DOUBLING], {"coordinate_transformation_mode": "tf_crop_and_resize"}),
        ("Upsample", [IMAGE, DOUBLING], {"mode": "cubic", "opset": 9}),
        ("Compress", [X, np.array([True, False, True, True])], {"axis": 1}),
        ("Compress", [X, X > 0], {}),
        ("RoiAlign", [IMAGE, np.float32([[0, 0, 2, 2]]), np.array([0])], {"mode": "AVG"}),
        (
            "CropAndResize",
            [IMAGE, np.float32([[0, 0, 0.9, 1]]), np.int32([0]), np.int32([2, 2])],
            {"mode": "NEAREST", "domain": "com.microsoft"},
        ),
        ("TreeEnsembleRegressor", [SAMPLES], STUMP | {"n_targets": 1}),
        ("TreeEnsembleRegressor", [SAMPLES], STUMP | {"n_targets": 2}),
        (
            "TreeEnsembleRegressor",
            [SAMPLES],
            STUMP | {"n_targets": 1, "nodes_missing_value_tracks_true": [1]},
        ),
    ],
)
def test_a_bent_node_gives_what_onnxruntime_gives(target, operator, inputs, attributes):
    check_node(target, operator, inputs, dynamic=True, **attributes)


def test_concat_skips_empty_inputs_of_any_width(target):
    proto, feeds = node_model("Concat", [random(0, 1), X, random(0, 7)], axis=0, dynamic=True)
    program = check(target, proto, feeds)
    assert_same(program.run({"x0": X, "x1": random(0, 2), "x2": X})["y0"], np.concatenate([X, X]))
    with pytest.raises(InputError, match="differ"):
        program.run(feeds | {"x0": random(1, 1)})


def test_concat_skips_an_empty_input_beside_a_selection(target):
    nodes = [node("Compress", "x keep", "kept", axis=0), node("Concat", "none kept", "y", axis=0)]
    feeds = {"x": X, "keep": np.array([False, True]), "none": random(0, 1)}
    check(target, model(nodes, feeds | {"none": tensor("f", [None, None])}, ["y"]), feeds, X[1:])


@pytest.mark.parametrize("empty", [random(0), random(5, 0)])
def test_concat_skips_an_empty_constant(target, empty):
    check_node(target, "Concat", [const(empty), X], X, axis=1, dynamic=True)


def constant(name, value):
    return node("Constant", [], name, value=np.float32(value))


def test_a_constant_may_be_written_again_with_the_same_value():
    nodes = [constant("k", [2]), node("Add", "x k", "t"), constant("k", [2]), node("Mul", "t k", "y")]
    for initializers in ({}, {"k": [2.0]}):
        check("ref", model(nodes, {"x": X}, ["y"], initializers), {"x": X})
    with pytest.raises(ModelError, match="already has a value"):
        graphkiln.compile(model([constant("k", [3]), *nodes], {"x": X}, ["y"]))


def test_a_constant_that_is_also_an_input_is_its_default():
    proto = model([constant("k", X), node("Add", "x k", "y")], {"x": X, "k": X}, ["y"])
    check("ref", proto, {"x": X}, 2 * X)
    check("ref", proto, {"x": X, "k": -X}, 0 * X)


def test_a_damaged_initializer_that_nothing_reads_is_ignored():
    proto = model([node("Neg", "x", "y")], {"x": X}, ["y"])
    proto.graph.initializer.append(onnx.TensorProto(name="spare", data_type=1, dims=[3]))
    check("ref", proto, {"x": X})


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [({"keys_int64s": [1], "values_strings": ["b"]}, "b"), ({"classes_strings": ["a", "c"]}, "c")],
)
def test_a_domain_that_is_not_imported_has_the_latest_version_that_fits(attributes, expected):
    proto, feeds = node_model("LabelEncoder", [[1]], domain="ai.onnx.ml", **attributes)
    del proto.opset_import[1]
    assert_same(run("ref", proto, feeds), [np.array([expected], object)])


def test_a_model_may_import_only_the_ml_domain():
    x = random(2, 3, 4)
    nodes = [node("Binarizer", "x", "t", domain="ai.onnx.ml"), node("Softmax", "t", "y", axis=1)]
    proto = model(nodes, {"x": x}, ["y"])
    del proto.opset_import[0]
    check("ref", proto, {"x": x})


def test_a_scalar_may_be_reduced_along_its_last_axis(target):
    proto, feeds = node_model("ReduceSum", [random(), const([-1])])
    proto.graph.input[0].type.tensor_type.ClearField("shape")  # or ONNX Runtime's shape inference objects
    check(target, proto, feeds)


def test_gemm_of_a_vector_gives_a_vector(target):
    check_node(target, "Gemm", [X[0], const(X.T)], X[0] @ X.T)
