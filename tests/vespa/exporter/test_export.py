import re

import numpy as np
import pytest

import graphkiln
from graphkiln import GraphkilnError, ModelError, vespa
from graphkiln.frontends.onnx import read_model
from graphkiln.ir import format_graph
from graphkiln.passes import optimise
from graphkiln.vespa._loading import profile_outputs
from graphkiln.vespa.exporter import formulas
from tests.onnx_models import model, node, parse, random, tensor
from tests.vespa_models import application, export

RANKER = model(
    [
        node("Concat", "user item", "both", axis=1),
        node("Gemm", "both w1 b1", "hidden", transB=1),
        node("Relu", "hidden", "active"),
        node("Gemm", "active w2 b2", "logit", transB=1),
        node("Sigmoid", "logit", "score"),
    ],
    {"user": tensor(np.float32, ["n", 4]), "item": tensor(np.float32, ["n", 3])},
    ["score"],
    {"w1": random(5, 7), "b1": random(5), "w2": random(1, 5), "b2": random(1)},
)
USER, ITEMS = random(1, 4), random(6, 3)


def scores():
    feeds = {"user": USER.repeat(len(ITEMS), 0), "item": ITEMS}
    return graphkiln.compile(RANKER, target="ref").run(feeds)["score"][:, 0]


def first_phase(result, documents, target="ref"):
    program = vespa.load(result.profile, batch=list(documents), target=target)
    return program.run({"query(user)": USER, **documents})["first-phase"]


def test_an_input_bound_to_an_attribute_gets_a_schema_with_its_field(tmp_path, target):
    result = vespa.export(RANKER, tmp_path, bind={"item": "attribute(embedding)"}, name="ranker")
    assert result.profile == tmp_path / "schemas/doc/ranker.profile"
    assert result.inputs == {"user": "query(user)", "item": "attribute(embedding)"}
    assert sorted(result.files) == sorted(path for path in tmp_path.rglob("*") if path.is_file())
    np.testing.assert_allclose(
        first_phase(result, {"attribute(embedding)": ITEMS[:, None]}, target), scores(), 1e-5
    )


def test_an_existing_schema_gives_the_fields_their_types_and_is_left_alone(tmp_path):
    text = "schema shop { document shop {\n field embedding type tensor<bfloat16>(x[3]) {}\n} }"
    schema = application(tmp_path, {"schemas/shop.sd": text})
    result = vespa.export(RANKER, tmp_path, bind={"item": "attribute(embedding)"}, overwrite=True)
    assert (result.profile.parent.name, schema.read_text()) == ("shop", text)
    np.testing.assert_allclose(
        first_phase(result, {"attribute(embedding)": ITEMS.tolist()}), scores(), atol=0.03
    )


def test_an_input_bound_to_scalar_features(tmp_path):
    result = vespa.export(RANKER, tmp_path, bind={"item": ["bm25(title)", "score", "attribute(age) / 2"]})
    documents = dict(zip(["bm25(title)", "score", "attribute(age)"], (ITEMS * [1, 1, 2]).T, strict=True))
    assert result.outputs == {"score": "score_2"}
    np.testing.assert_allclose(first_phase(result, documents), scores(), 1e-5)


def test_an_input_bound_to_an_expression(tmp_path):
    types = dict.fromkeys(["attribute(e)", "query(item)"], "tensor<float>(x[3])")
    result = vespa.export(RANKER, tmp_path, bind={"item": "attribute(e) - query(item)"}, inputs=types)
    documents = {"attribute(e)": 2 * ITEMS, "query(item)": ITEMS}
    np.testing.assert_allclose(first_phase(result, documents), scores(), 1e-5)


def test_a_batch_of_the_export_is_the_same_work_as_the_model(tmp_path):
    def work(module):
        lines = format_graph(optimise(module.graph)).splitlines()[1:-1]
        steps = (re.search(r": (\w+).* = (\w+)", line).groups() for line in lines)
        return [step for step in steps if step[1] not in ("Constant", "Reshape")]

    wanted = profile_outputs(
        export(RANKER, tmp_path).profile, ["score"], None, None, ["query(user)", "query(item)"]
    )
    assert work(wanted.lower().module) == work(read_model(RANKER).lower())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bind": {"items": "attribute(e)"}}, "`bind` names 'items'"),
        ({"bind": {"item": ["a", "b"]}}, "input 'item'.*3 cells, but the list has 2"),
        (
            {"bind": {"item": "bm25(title)"}},
            r"input 'item': it has shape \[1, 3\], but bm25\(title\) is double",
        ),
        ({"bind": {"item": 3}}, "an expression or to a list"),
        ({"name": "../up"}, "cannot name a profile"),
        ({"outputs": ["logit"]}, "the model's are 'score'"),
    ],
)
def test_a_bad_request(tmp_path, options, message):
    with pytest.raises(GraphkilnError, match=message):
        vespa.export(RANKER, tmp_path, **options)


def test_only_a_batch_axis_is_pinned_by_default(tmp_path):
    proto = parse("(float[n,t] x, float[1,n] h) => (y) { y = Add(x, h) }")
    with pytest.raises(ModelError, match=r"input 'x' is float32\[n, t\].*pin them"):
        export(proto, tmp_path)
    assert (
        "query(h) tensor<float>(d0[1],d1[1])" in export(proto, tmp_path, {"x": (None, 5)}).profile.read_text()
    )


def test_nothing_is_overwritten_unless_asked(tmp_path):
    constant = export(RANKER, tmp_path).files[1]
    (tmp_path / "schemas/doc/model.profile").unlink()
    constant.write_text("mine")
    with pytest.raises(GraphkilnError, match=f"{constant.name} exists"):
        export(RANKER, tmp_path)
    assert (constant.read_text(), list(tmp_path.rglob("*.profile"))) == ("mine", [])
    export(RANKER, tmp_path, overwrite=True)
    assert constant.read_text() != "mine"


def test_a_wrong_export_is_caught_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setitem(formulas._FOR_FLOATS, "sigmoid", "tanh(a)")
    with pytest.raises(ModelError, match="disagree on output 'score'"):
        export(RANKER, tmp_path)
    assert not list(tmp_path.iterdir())


def test_names_become_valid_and_distinct(tmp_path):
    inputs, outputs = ["a:0", "a/0", "größe"], ["sum", "7", "d0", "}\n#", "Y", "y"]
    nodes = [node("Sub", [inputs[i % 3], inputs[i // 3]], [name]) for i, name in enumerate(outputs)]
    result = export(model(nodes, dict.fromkeys(inputs, random(2)), outputs), tmp_path)
    assert list(result.inputs.values()) == ["query(a_0)", "query(a_0_2)", "query(groe)"]
    assert list(result.outputs.values()) == ["sum_2", "value_7", "d0_2", "value_2", "Y", "y_2"]


def test_a_score_that_ignores_the_document_is_warned_of(tmp_path):
    with pytest.warns(UserWarning, match="nothing depends on the document"):
        vespa.export(RANKER, tmp_path)


@pytest.mark.parametrize(
    ("graph", "place"),
    [
        ("(int64[2] x) => (y) { y = Neg(x) }", "input 'x'"),
        ("(int16[2] x) => (y) { w = Cast<to=6>(x) [square] y = Mul(w, w) }", "Mul 'square'"),
        ("(int16[2] x) => (y) { w = Cast<to=6>(x) y = Add(w, w) }", None),
        ("(int64[2] x) => (y) <float[2] t = {1, 5}> { y = Gather(t, x) }", None),
        ("(int64[2] x) => (y) { y = Cast<to=1>(x) }", None),
    ],
)
def test_an_integer_that_may_pass_what_a_float_holds(tmp_path, graph, place):
    found = export(parse(graph), tmp_path, bind={"x": "attribute(x)"}).warnings
    assert [warning.rpartition("exact, in ")[2] for warning in found] == ([place] if place else [])
