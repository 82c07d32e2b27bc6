"""An export must survive what Vespa does to it when it is deployed."""

import numpy as np
import onnx
import pytest

from graphkiln import GraphkilnError, ModelError
from graphkiln.vespa.exporter import terms
from tests.onnx_models import model, node, parse, random
from tests.vespa_models import export, round_trip

PADDED_POOL = parse("(float[1,1,4] x) => (y) { y = MaxPool<kernel_shape=[3], pads=[1,1]>(x) }")


@pytest.mark.parametrize(
    ("number", "text"), [(np.inf, "exp(1000)"), (-np.inf, "log(0)"), (np.nan, "sqrt(-1)")]
)
def test_a_number_that_has_no_digits_is_written_as_a_call(tmp_path, number, text):
    feeds = {"x": random(3)}
    proto = model([node("Add", "x c", "y")], feeds, ["y"], {"c": np.float32(number)})
    assert text in round_trip(tmp_path, proto, feeds)
    export(proto, tmp_path, overwrite=True)


def test_the_check_refuses_an_infinity_that_vespa_would_fold(tmp_path, monkeypatch):
    assert "log(0)" in export(PADDED_POOL, tmp_path / "good").profile.read_text()
    monkeypatch.setattr(terms, "number_text", lambda number: "(-1.0 / 0.0)")
    monkeypatch.setattr("graphkiln.vespa.exporter.algebra.number_text", terms.number_text)
    with pytest.raises(ModelError, match="into the word Infinity"):
        export(PADDED_POOL, tmp_path / "bad")


@pytest.mark.parametrize("bound", ["1e999", "1 / 0", "tanh(2 * exp(1000))"])
def test_a_binding_that_vespa_would_fold_into_infinity(tmp_path, bound):
    with pytest.raises(ModelError, match="into the word Infinity"):
        export(parse("(float[1] x) => (y) { y = Neg(x) }"), tmp_path, bind={"x": [bound]})


def test_reserved_words_are_renamed(tmp_path):
    outputs = ["inline", "value", "globalphase"]
    nodes = [node("Sub", ["unpack_bits", "top"], [name]) for name in outputs]
    onnx.save(
        model(nodes, dict.fromkeys(["unpack_bits", "top"], random(2)), outputs), tmp_path / "expression.onnx"
    )
    result = export(tmp_path / "expression.onnx", tmp_path)
    assert result.profile.name == "expression_2.profile"
    assert list(result.inputs.values()) == ["query(unpack_bits_2)", "query(top)"]
    assert list(result.outputs.values()) == ["inline_2", "value_2", "globalphase_2"]


@pytest.mark.parametrize("options", [{"name": "expression"}, {"bind": {"x": "query(unpack_bits)"}}])
def test_a_reserved_word_that_the_caller_chose_is_refused(tmp_path, options):
    with pytest.raises(GraphkilnError, match="Vespa"):
        export(PADDED_POOL, tmp_path, **options)


@pytest.mark.parametrize(
    "body",
    [
        "y = Bernoulli<seed=1.0>(x)",
        "r = RandomNormalLike<seed=1.0>(x) s = Abs(r) y = Add(x, s)",
        "t = Constant<value=bool {1}>() p = Constant<value=float {0.5}>() y = Dropout<seed=1>(x, p, t)",
    ],
)
def test_seeded_noise_is_refused(tmp_path, body):
    proto = parse(f"(float[4] x) => (y) {{ {body} }}")
    before = proto.SerializeToString()
    with pytest.raises(ModelError, match="random numbers"):
        export(proto, tmp_path)
    assert proto.SerializeToString() == before
