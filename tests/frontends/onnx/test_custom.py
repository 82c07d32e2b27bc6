import numpy as np
import pytest

import graphkiln
from graphkiln import ModelError
from graphkiln.frontends.onnx import read_model
from graphkiln.frontends.onnx.registry import CUSTOM
from tests.onnx_models import check_node, node_model, random, run_node

X = random(2, 3)


@pytest.fixture(autouse=True)
def forget_operators():
    yield
    CUSTOM.clear()


def test_an_operator_composed_with_the_builder_is_compiled(target):
    @graphkiln.register_operator("acme", "Gate")
    def gate(g, x, *, beta=1.0):
        return x * g.apply("sigmoid", x * beta)

    program = check_node(target, "Gate", [X], X / (1 + np.exp(-2 * X)), domain="acme", beta=2.0)
    assert target == "ref" or not program.fallbacks
    with pytest.raises(ModelError, match="no attribute 'gamma'"):
        run_node(target, "Gate", [X], domain="acme", gamma=2.0)


def test_a_numpy_operator_is_interpreted(target):
    def types(x, skipped, other, *, limit):
        return [(x.dtype, [None]), (np.float64, x.shape[:1])]

    @graphkiln.register_operator("acme", "Above", type_rule=types)
    def above(x, skipped, other, *, limit):
        assert skipped is None
        return x[x > limit], other.sum(axis=1, dtype=np.float64)

    expected = above(X, None, X, limit=0.0)
    options = {"domain": "acme", "outputs": 2, "dynamic": True, "limit": 0.0}
    assert check_node(target, "Above", [X, None, X], expected, **options).fallbacks == ["Above"]


def test_a_numpy_operator_must_keep_to_its_rule_and_leave_its_inputs_alone(target):
    register = graphkiln.register_operator("acme", "Op", type_rule=lambda x: (x.dtype, x.shape))
    register(lambda x: x[0])
    with pytest.raises(ModelError, match=r"\[3\], not \[2, 3\]"):
        run_node(target, "Op", [X], domain="acme")
    register(lambda x: np.negative(x, out=x))
    with pytest.raises(ValueError, match="read-only"):
        run_node(target, "Op", [X], domain="acme")


def test_a_model_that_uses_one_is_not_cached(target):
    graphkiln.register_operator("ai.onnx", "Neg")(lambda g, x: x + 1)
    check_node(target, "Neg", [X], X + 1)
    assert not read_model(node_model("Neg", [X])[0]).cacheable
    assert read_model(node_model("Abs", [X])[0]).cacheable
