import numpy as np
import pytest

from graphkiln.errors import InputError, ModelError
from graphkiln.frontends.onnx import read_model
from graphkiln.ops import TreeEnsemble
from tests.onnx_models import array, check_node, node_model, run_node
from tests.tree_models import forest, samples

X = samples(70)
REGRESSOR, CLASSIFIER = "TreeEnsembleRegressor", "TreeEnsembleClassifier"


@pytest.mark.parametrize("modes", [["LEQ"], ["LT", "GTE", "GT"], ["EQ", "NEQ", "LEQ"]])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_comparisons_with_ties_infinities_and_missing_values(target, modes, dtype):
    model = forest("target", 19, modes=modes)
    check_node(target, REGRESSOR, [samples(70, dtype)], n_targets=1, dynamic=True, **model)


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_aggregates_over_some_of_the_targets(target, aggregate):
    model = forest("target", 6, lambda tree: [[0], [1, 3]][tree % 2]) | {"base_values": [1.0, 2.0, 0.0, 4.0]}
    check_node(target, REGRESSOR, [X], n_targets=4, aggregate_function=aggregate, **model)


@pytest.mark.parametrize(
    ("voted", "transform"), [(lambda tree: [tree % 3], "SOFTMAX"), (lambda _: range(3), "NONE")]
)
def test_many_classes(target, voted, transform):
    model = forest("class", 9, voted) | {"classlabels_strings": ["x", "y", "z"], "post_transform": transform}
    check_node(target, CLASSIFIER, [X], outputs=2, **model)


@pytest.mark.parametrize(
    ("lowest", "attributes"),
    [
        (0.0, {}),
        (-1.0, {}),
        (-1.0, {"post_transform": "LOGISTIC"}),
        (-1.0, {"post_transform": "LOGISTIC", "base_values": [0.1]}),
    ],
)
def test_two_classes_from_one_score(target, lowest, attributes):
    model = forest("class", 5, lowest=lowest) | attributes
    check_node(target, CLASSIFIER, [X], outputs=2, classlabels_int64s=[3, 8], **model)


def categories(members):
    """`x == a or x == b ...`, with a leaf of 1 for each member, as exporters write it."""
    count = 2 * len(members) + 1
    is_test = [index % 2 == 0 and index < count - 1 for index in range(count)]
    leaves = [index for index in range(count) if not is_test[index]]
    return {
        "domain": "ai.onnx.ml",
        "nodes_treeids": [0] * count,
        "nodes_nodeids": list(range(count)),
        "nodes_modes": ["BRANCH_EQ" if test else "LEAF" for test in is_test],
        "nodes_featureids": [0] * count,
        "nodes_values": [float(members[index // 2]) if is_test[index] else 0.0 for index in range(count)],
        "nodes_truenodeids": [index + 1 for index in range(count)],
        "nodes_falsenodeids": [index + 2 for index in range(count)],
        "target_treeids": [0] * len(leaves),
        "target_nodeids": leaves,
        "target_ids": [0] * len(leaves),
        "target_weights": [1.0] * len(members) + [0.0],
    }


def test_a_long_chain_of_equalities_becomes_one_set(target):
    members, x = range(0, 6000, 3), np.arange(-1, 6003, dtype=np.float32)[:, None]
    check_node(target, REGRESSOR, [x], np.isin(x, members).astype(np.float32), **categories(members))
    graph = read_model(node_model(REGRESSOR, [x], **categories(members))[0]).lower(None).graph
    (trees,) = (node.op.forest for node in graph.nodes if isinstance(node.op, TreeEnsemble))
    assert (len(trees.features), trees.sets[0].tolist()) == (1, list(members))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_sets_and_a_subtree_that_two_trees_share(target, dtype):
    model = {
        "tree_roots": [0, 1],
        "nodes_modes": array([6, 1], np.uint8),
        "nodes_featureids": [0, 1],
        "nodes_splits": array([0, 2], dtype),
        "membership_values": array([4, 1.5, np.nan], dtype),
        "nodes_missing_value_tracks_true": [1, 0],
        "nodes_truenodeids": [0, 1],
        "nodes_trueleafs": [1, 1],
        "nodes_falsenodeids": [1, 2],
        "nodes_falseleafs": [0, 1],
        "leaf_targetids": [0, 1, 1],
        "leaf_weights": array([1, 10, 100], dtype),
    }
    x = array([[1.5, 0], [np.nan, 2], [3, 1], [5, np.nan]], dtype)
    expected = array([[1, 10], [1, 100], [0, 20], [0, 200]], dtype)
    check_node(target, "TreeEnsemble", [x], expected, domain="ai.onnx.ml", opset={"ai.onnx.ml": 5}, **model)


def test_a_target_with_no_vote_keeps_its_base_value(target):
    """As the standard says. ONNX Runtime gives 0."""
    model = categories([1]) | {"n_targets": 2, "base_values": [0.5, 3.0]}
    check_node(target, REGRESSOR, [array([[1.0], [2]])], array([[1.5, 3], [0.5, 3]]), **model)


def test_no_rows(target):
    check_node(target, REGRESSOR, [X[:0]], np.zeros((0, 1), np.float32), dynamic=True, **forest("target", 3))


def test_too_few_features_stop_the_run(target):
    with pytest.raises(InputError, match="the trees read 5 features, but the input has 4"):
        run_node(target, REGRESSOR, [X[:, :4]], dynamic=True, **forest("target", 9))


@pytest.mark.parametrize(
    ("name", "index", "value", "cause"),
    [
        ("nodes_falsenodeids", 2, 2, "cycle"),
        ("nodes_falsenodeids", 2, 0, "cycle"),
        ("nodes_truenodeids", 0, 99, "tree 0 has no node 99"),
        ("nodes_nodeids", 1, 0, "same id"),
        ("nodes_featureids", 0, -1, "feature is -1"),
        ("nodes_modes", 0, "BRANCH_ODD", "unknown node mode 'BRANCH_ODD'"),
        ("target_ids", 0, 1, "target is 1, but must be from 0 to 0"),
        ("nodes_values", slice(1), [], "differ in length"),
    ],
)
def test_malformed_trees_are_refused(name, index, value, cause):
    model = categories([1, 2])
    model[name][index] = value
    with pytest.raises(ModelError, match=cause):
        run_node("ref", REGRESSOR, [X], n_targets=1, **model)
