import numpy as np
import pytest

import graphkiln
from tests.onnx_models import array, check, node_model, run
from tests.tree_models import forest, samples


def regressor(x, model, targets=1):
    return node_model("TreeEnsembleRegressor", [x], n_targets=targets, dynamic=True, **model)


def assert_agrees_with_reference(proto, feeds):
    assert not check("cpu", proto, feeds, run("ref", proto, feeds)).fallbacks


def test_the_same_bits_for_any_threads_and_batch():
    x = samples(700)
    proto, _ = regressor(x, forest("target", 64))
    alone, together = (graphkiln.compile(proto, threads=threads) for threads in (1, 3))
    expected = alone.run({"x0": x})["y0"]
    np.testing.assert_array_equal(together.run({"x0": x})["y0"], expected)
    np.testing.assert_array_equal(alone.run({"x0": x[37:38]})["y0"], expected[37:38])


@pytest.mark.parametrize("voted", [lambda _: range(21), lambda tree: range(tree % 4, tree % 4 + 18)])
def test_leaves_wider_than_a_vector(voted):
    assert_agrees_with_reference(*regressor(samples(40), forest("target", 12, voted), 21))


def test_trees_that_are_only_leaves():
    assert_agrees_with_reference(*regressor(samples(5), forest("target", 3, depth=0)))


def staircase(splits, mode, dtype, **attributes):
    """One lopsided tree, whose result is the number of tests that a row fails."""
    count = len(splits)
    return {
        "domain": "ai.onnx.ml",
        "opset": {"ai.onnx.ml": 5},
        "tree_roots": [0],
        "nodes_modes": array([mode] * count, np.uint8),
        "nodes_featureids": [0] * count,
        "nodes_splits": array(splits, dtype),
        "nodes_truenodeids": list(range(count)),
        "nodes_trueleafs": [1] * count,
        "nodes_falsenodeids": list(range(1, count + 1)),
        "nodes_falseleafs": [0] * (count - 1) + [1],
        "leaf_targetids": [0] * (count + 1),
        "leaf_weights": np.arange(count + 1, dtype=dtype),
        **attributes,
    }


def test_a_deep_tree_with_splits_between_floats():
    splits = np.linspace(-3.3, 3.3, 101)
    x = np.concatenate([splits, [-9, 9]]).astype(np.float32)[:, None]
    expected = (x >= splits).sum(1, keepdims=True).astype(np.float32)
    check("cpu", *node_model("TreeEnsemble", [x], **staircase(splits, 1, np.float64)), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sets_that_span_several_words(dtype):
    members = np.concatenate([[*range(0, 400, step), np.nan] for step in (7, 5, 2)]).astype(dtype)
    model = staircase(
        [0, 0, 0], 6, dtype, membership_values=members, nodes_missing_value_tracks_true=[0, 1, 0]
    )
    x = array([*range(-2, 403), 0.5, -0.0, np.nan, np.inf], dtype)[:, None]
    assert_agrees_with_reference(*node_model("TreeEnsemble", [x], **model))
