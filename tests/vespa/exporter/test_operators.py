"""Models keep their values when they are exported and loaded back."""

import re

import numpy as np
import pytest

from graphkiln import ModelError
from tests import tree_models
from tests.onnx_models import const, model, node, node_model, parse, random, run
from tests.vespa_models import export, round_trip

X, SPECIAL = random(2, 3, 4), np.array([-2.5, -0.5, 0, 0.5, 1.5, np.inf, -np.inf, np.nan], np.float32)
IMAGE, WHOLE = random(1, 4, 5, 6), random(3, 4, dtype=np.int32)
MAPS = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Elu Erf Exp Floor Gelu HardSwish Identity LeakyRelu
    Log Mish Neg Reciprocal Relu Round Selu Sigmoid Sign Sin Softplus Sqrt Tan Tanh"""
REDUCTIONS = "L1 L2 LogSumExp Max Mean Min Prod Sum SumSquare"

CASES = [
    *((name, [SPECIAL[:5]], {}) for name in MAPS.split()),
    *((name, [X, random(3, 1)], {}) for name in "Add Div Greater Less Max Mean Min Mul Sub".split()),  # noqa: SIM905
    *((f"Reduce{name}", [X, const([0, -1])], {}) for name in REDUCTIONS.split()),
    *((name, [WHOLE, const(np.int32([3, -2, 5, -7]))], {}) for name in ("Div", "Mod", "Equal")),
    ("Pow", [const(2.0), X], {}),
    ("Add", [X.astype(np.float64), random(4, dtype=np.float64)], {}),
    ("Add", [np.int8([100, -100]), np.int8([100, -100])], {}),
    ("Add", [X, const([0, -np.inf, np.nan, np.inf])], {}),
    ("Mul", [SPECIAL, const(0.0)], {}),
    ("Max", [SPECIAL, SPECIAL[::-1].copy()], {}),
    ("Where", [SPECIAL > 0, SPECIAL, SPECIAL[::-1].copy()], {}),
    ("Cast", [X * 3], {"to": 6}),
    ("Cast", [SPECIAL], {"to": 9}),
    ("ReduceSum", [X], {"axes": [1], "keepdims": 0, "opset": 11}),
    ("Softmax", [X], {"axis": 1, "opset": 11}),
    ("Softmax", [X], {"axis": 1}),
    ("MatMul", [random(2, 1, 3, 4), random(5, 4, 2)], {}),
    ("MatMul", [random(3, 1), random(1, 2)], {}),
    (
        "Gemm",
        [random(4, 2), const(random(3, 4)), const(random(1, 3))],
        {"transA": 1, "transB": 1, "beta": 2.0},
    ),
    ("Concat", [random(1, seed=i) for i in range(40)], {"axis": 0}),
    ("Concat", [X, random(2, 0, 4), const(np.ones((2, 2, 4), np.float32))], {"axis": -2}),
    ("Reshape", [X, const([4, -1])], {}),
    ("Slice", [X, const([-1, 1]), const([0, 2]), const([2, 0]), const([-2, 1])], {}),
    ("Split", [X], {"axis": 2, "num_outputs": 2, "outputs": 2}),
    ("Expand", [random(3, 1), const([2, 3, 4])], {}),
    ("Tile", [X, const([2, 1, 2])], {}),
    ("Pad", [X, const([0, 1, 2, 1, 0, -1]), const(7.0)], {}),
    ("Pad", [X, const([0, 1, 2, 0, 2, 1])], {"mode": "reflect"}),
    ("Gather", [X, np.array([[-1, 0], [2, 1]])], {"axis": 1}),
    ("Gather", [X, np.array(-2)], {"axis": 2}),
    ("Gather", [X, const([3, -4, 1, 1])], {"axis": 2}),
    ("GatherElements", [X, np.abs(random(2, 2, 4, dtype=np.int64)) % 3], {"axis": 1}),
    ("ScatterND", [X, np.array([[1, 0], [0, -1]]), random(2, 4)], {}),
    ("ScatterElements", [X[0], np.array([[1, 1]] * 3), random(3, 2)], {"axis": 1, "reduction": "add"}),
    ("CumSum", [X, const(1)], {"reverse": 1}),
    ("TopK", [WHOLE.astype(np.float32) // 4, const([3])], {"outputs": 2}),
    ("ArgMax", [X], {"axis": 1}),
    ("EyeLike", [X[0]], {"k": 1}),
    ("Shape", [X], {}),
    ("LayerNormalization", [X, const(random(4)), const(random(4, seed=1))], {}),
    ("Conv", [IMAGE, const(random(6, 2, 3, 2))], {"group": 2, "pads": [1, 0, 1, 1], "strides": [2, 1]}),
    ("ConvTranspose", [IMAGE, const(random(4, 2, 3, 3))], {"strides": [2, 2]}),
    ("MaxPool", [IMAGE], {"kernel_shape": [2, 3], "pads": [1, 1, 0, 1], "dilations": [2, 1]}),
    ("AveragePool", [IMAGE], {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1], "strides": [2, 2]}),
    ("Attention", [random(1, 2, 3, 4, seed=i) for i in range(3)], {"is_causal": 1, "opset": 23}),
    (
        "GRU",
        [random(3, 2, 4), const(random(2, 15, 4)), const(random(2, 15, 5)), None, np.int32([3, 2])],
        {"hidden_size": 5, "direction": "bidirectional", "outputs": 2},
    ),
    (
        "LSTM",
        [random(3, 1, 4), const(random(1, 8, 4)), const(random(1, 8, 2))],
        {"hidden_size": 2, "outputs": 3},
    ),
]


@pytest.mark.parametrize(("operator", "inputs", "options"), CASES, ids=[case[0] for case in CASES])
def test_operator(tmp_path, operator, inputs, options):
    round_trip(tmp_path, *node_model(operator, inputs, **options))


def test_branches_and_counted_loops(tmp_path):
    proto = parse("""(float[3] x, bool c) => (y, steps) <int64 n = {3}, bool go = {1}> {
        start = If(c) <then_branch = t () => (a) { a = Neg(x) }, else_branch = e () => (b) { b = Exp(x) }>
        y, steps = Loop(n, go, start) <body = l (int64 i, bool on, float[3] v) => (bool more, w, s) {
            more = Identity(on)  s = Gather(v, i)  w = Add(v, s)
        }>
    }""")
    for condition in True, False:
        round_trip(tmp_path, proto, {"x": random(3), "c": np.array(condition)})


@pytest.mark.parametrize("aggregate", ["SUM", "MAX"])
@pytest.mark.parametrize("rows", [1, 7])
def test_trees_with_missing_values_and_categories(tmp_path, rows, aggregate):
    trees = tree_models.forest("target", 6, lambda tree: [tree % 2])
    x = tree_models.samples(rows)
    proto, feeds = node_model(
        "TreeEnsembleRegressor", [x], n_targets=2, aggregate_function=aggregate, **trees
    )
    text = round_trip(tmp_path, proto, feeds, run("ref", proto, feeds))
    assert all(form in text for form in ("if(", " in [", "!("))
    with_trees = [line for line in text.splitlines() if " in [" in line or "!(" in line]
    assert not any(re.search(r"tensor|concat|reduce|query|\{", line) for line in with_trees)


def test_a_tree_deeper_than_the_stack(tmp_path):
    depth = 1200
    ids = np.arange(2 * depth + 1)
    is_branch = (ids % 2 == 0) & (ids < 2 * depth)
    leaves = ids[~is_branch].tolist()
    attributes = {
        "nodes_nodeids": ids.tolist(),
        "nodes_modes": np.where(is_branch, "BRANCH_LT", "LEAF").tolist(),
        "nodes_values": ids.astype(float).tolist(),
        "nodes_truenodeids": (is_branch * (ids + 1)).tolist(),
        "nodes_falsenodeids": (is_branch * (ids + 2)).tolist(),
        "target_nodeids": leaves,
        "target_weights": list(map(float, leaves)),
        **dict.fromkeys(["nodes_treeids", "nodes_featureids"], [0] * len(ids)),
        **dict.fromkeys(["target_treeids", "target_ids"], [0] * len(leaves)),
    }
    proto, feeds = node_model(
        "TreeEnsembleRegressor", [[[2001.0]]], n_targets=1, domain="ai.onnx.ml", **attributes
    )
    round_trip(tmp_path, proto, feeds, [[[2003]]])


@pytest.mark.parametrize(
    ("nodes", "inputs", "message"),
    [
        ([node("NonZero", "x", "y", name="find")], {"x": X}, "NonZero 'find'.*a size depends on the data"),
        (
            [node("Reshape", "x s", "y", name="r")],
            {"x": X, "s": np.array([6, 4])},
            "'r'.*depends on the data",
        ),
        ([node("Identity", "x", "y")], {"x": np.array(["a"], object)}, "input 'x'.*cannot hold strings"),
        ([node("RandomUniformLike", "x", "y", name="dice")], {"x": X}, "'dice'.*random"),
        ([node("BitwiseXor", "x z", "y", name="mix")], {"x": WHOLE, "z": WHOLE}, "'mix'.*no 'xor' for int32"),
        ([node("Neg", "x", "y")], {"x": random(0, 2)}, "output 'y' is empty"),
    ],
)
def test_what_cannot_be_expressed_is_refused_by_name(tmp_path, nodes, inputs, message):
    with pytest.raises(ModelError, match=message):
        export(model(nodes, inputs, ["y"]), tmp_path)
    assert not list(tmp_path.iterdir())


def test_an_endless_loop_is_refused_before_it_is_unrolled(tmp_path):
    proto = parse("""(float[3] x) => (y) <int64 n = {1000000000}, bool go = {1}> {
        y = Loop(n, go, x) <body = l (int64 i, bool on, float[3] v) => (bool more, w) {
            more = Identity(on)  w = Tanh(v)
        }>
    }""")
    with pytest.raises(ModelError, match="past the limit"):
        export(proto, tmp_path)
