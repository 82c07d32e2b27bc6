"""Linear models and support vector machines."""

from functools import partial

import numpy as np
import pytest

from graphkiln.errors import ModelError
from tests.onnx_models import check_node, random, run_node

check_ml = partial(check_node, domain="ai.onnx.ml")
X = random(9, 4)


def floats(count, seed=0):
    return random(count, seed=seed).tolist()


@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"])
def test_linear_models(target, transform):
    model = {
        "coefficients": floats(8) + [0.0] * 4,
        "intercepts": [0.5, -1.0, 0.0],
        "post_transform": transform,
    }
    check_ml(target, "LinearRegressor", [X], targets=3, **model)
    check_ml(target, "LinearClassifier", [X], outputs=2, classlabels_ints=[7, 3, 5], **model)


def test_probit(target):
    chances = np.array([[0.001], [0.2], [0.5], [0.9]], np.float32)
    check_ml(target, "LinearRegressor", [chances], coefficients=[1.0], post_transform="PROBIT", atol=1e-4)


@pytest.mark.parametrize("x", [X[0], X.astype(np.float64), random(3, 4, dtype=np.int64)])
def test_a_classifier_takes_vectors_and_any_numbers(target, x):
    model = {"coefficients": floats(8), "intercepts": floats(2), "classlabels_strings": ["no", "yes"]}
    check_ml(target, "LinearClassifier", [x], outputs=2, dynamic=True, **model)


def test_one_row_of_coefficients_scores_the_second_class(target):
    margin = X @ random(4, 1) + 0.25
    expected = [np.where(margin[:, 0] > 0, 9, 4), 1 / (1 + np.exp(np.hstack([margin, -margin])))]
    model = {
        "coefficients": random(4, 1).ravel().tolist(),
        "intercepts": [0.25],
        "post_transform": "LOGISTIC",
    }
    check_ml(target, "LinearClassifier", [X], expected, outputs=2, classlabels_ints=[4, 9], **model)


def machine(kernel, vectors):
    return {"kernel_type": kernel, "kernel_params": [0.3, 0.5, 3.0], "support_vectors": floats(4 * vectors)}


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
def test_kernels(target, kernel):
    check_ml(
        target, "SVMRegressor", [X], n_supports=5, coefficients=floats(5), rho=[0.2], **machine(kernel, 5)
    )


def test_a_one_class_machine_without_support_vectors(target):
    check_ml(
        target, "SVMRegressor", [X], coefficients=floats(4), rho=[0.2], one_class=1, **machine("LINEAR", 1)
    )


def test_distances_between_large_features_keep_their_digits(target):
    model = machine("RBF", 5) | {"support_vectors": (random(20) + 3000).tolist()}
    check_ml(target, "SVMRegressor", [X + 3000], n_supports=5, coefficients=floats(5), rho=[0.2], **model)


@pytest.mark.parametrize("with_probabilities", [False, True])
@pytest.mark.parametrize("counts", [[2, 3], [2, 1, 3, 2]])
def test_support_vector_classifiers(target, counts, with_probabilities):
    classes, pairs = len(counts), len(counts) * (len(counts) - 1) // 2
    model = machine("RBF", sum(counts)) | {
        "vectors_per_class": counts,
        "coefficients": floats((classes - 1) * sum(counts), seed=1),
        "rho": (random(pairs) / 9).tolist(),
        "classlabels_ints": list(range(10, 10 + classes)),
    }
    if with_probabilities:
        model |= {"prob_a": (random(pairs, seed=2) - 3).tolist(), "prob_b": floats(pairs, seed=3)}
    check_ml(target, "SVMClassifier", [X], outputs=2, **model)


def test_a_classifier_without_support_vectors(target):
    model = {
        "coefficients": floats(12),
        "rho": [0.3],
        "classlabels_ints": [0, 1, 2],
        "kernel_params": [0.0] * 3,
    }
    check_ml(target, "SVMClassifier", [X], outputs=2, **model)


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"coefficients": floats(7), "targets": 2}, "the 7 coefficients do not make 2 rows"),
        ({"coefficients": floats(5)}, "inner sizes differ"),
        ({"coefficients": floats(4), "intercepts": floats(2)}, "expected 1 intercepts, not 2"),
        ({"coefficients": floats(4), "post_transform": "TANH"}, "post_transform"),
    ],
)
def test_malformed_models_are_refused(attributes, cause):
    with pytest.raises(ModelError, match=cause):
        run_node("ref", "LinearRegressor", [X], domain="ai.onnx.ml", **attributes)
