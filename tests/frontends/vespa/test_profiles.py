import json
import os

import lz4.frame
import numpy as np
import pytest

from graphkiln import GraphkilnError, ModelError, vespa
from tests import onnx_models
from tests.vespa_models import application

SCHEMA = """\
# A shop. It's got { a brace in a comment.
schema shop inherits base {
    document shop {
        field title type string {
            indexing: "en # }" | set_language
            match { exact }
        }
        field tags type tensor<float>(tag{}) { indexing: attribute }
        field price type int { indexing: attribute | summary }
    }
    constant scale {
        file: constants/scale.json
        type: tensor(x[2])
    }
    rank-profile default
    {
        inputs {
            query(q) tensor<float>(x[2])
            query(boost) double: 2
            offset tensor(x[2]): [10,
                                  20]
        }
        constants { half: 0.5 }
        rank-properties {
            bm25(title).k1: 0.9
            query(floor): "-1"
        }
        function inline dot(a, b) { expression: sum(a * b, x) }  # two braces on a line
        function cheap(field) {
            expression: 1 / attribute(field)
        }
        function price() {
            expression: attribute(price)
        }
        function tagged() {
            expression: sum(attribute(tags) * tensor(tag{}):{ sale: 1 })
        }
        function similarity() {
            expression {
                dot(query(q) * constant(scale),  # a comment }
                    attribute(embedding))
            }
        }
        first-phase {
            keep-rank-count: 50
            expression: similarity * query(boost) * half + bm25(title)
        }
        match-features: similarity cheap(price)
    }
    rank-profile full inherits default {
        function similarity() {
            expression: dot(dot(query(q), attribute(embedding)) * query(offset), constant(scale))
        }
        second-phase {
            expression: file:second
        }
        global-phase {
            rerank-count: 10
            expression: normalize_linear(secondPhase) + reciprocal_rank(price, 1)
        }
    }
}
"""
FILES = {
    "schemas/shop.sd": SCHEMA,
    "schemas/base.sd": "schema base { document base {\n field embedding type tensor<float>(x[2]) {} } }",
    "schemas/second.expression": "firstPhase\n  + cheap(price) * query(floor)\n",
    "schemas/shop/extra.profile": "rank-profile extra inherits full {first-phase{expression:similarity}}",
    "constants/scale.json": '{"values": [1, 3]}',
}
HIT = {"query(q)": [1, 2], "attribute(embedding)": [3, 4], "bm25(title)": 0.25}


def profile(folder, body, **files):
    return application(folder, {"p.profile": f"rank-profile p {{\n{body}\n}}", **files})


@pytest.mark.parametrize("saved", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_a_schema_as_people_write_and_save_it(tmp_path, saved):
    path = application(tmp_path, {name: saved(text) for name, text in FILES.items()})
    program = vespa.load(path, target="ref")
    assert program.inputs.keys() == HIT.keys()
    assert program.run(HIT) == {"first-phase": 27.25}
    assert program.run(HIT | {"query(boost)": 4, "query(offset)": [0, 0]}) == {"first-phase": 54.25}


def test_three_phases_over_a_batch(tmp_path, target):
    batch = {"attribute(embedding)": [[3, 4], [0, 1], [1, 0]], "attribute(price)": [1, 4, 2]}
    program = vespa.load(application(tmp_path, FILES), profile="full", batch=list(batch), target=target)
    scores = program.run(HIT | batch)
    first = 70 * np.array([11, 2, 1]) + 0.25
    second = first - [1, 0.25, 0.5]
    np.testing.assert_allclose(scores["first-phase"], first)
    np.testing.assert_allclose(scores["second-phase"], second)
    np.testing.assert_allclose(
        scores["global-phase"], (second - second[2]) / np.ptp(second) + [1 / 4, 1 / 2, 1 / 3]
    )


def test_a_profile_file_finds_its_schema_and_parents(tmp_path):
    application(tmp_path, FILES)
    program = vespa.load(
        tmp_path / "schemas/shop/extra.profile", ["first-phase", "cheap(price)"], target="ref"
    )
    features = {"query(q)": [1, 2], "attribute(embedding)": [3, 4], "attribute(price)": 4}
    assert program.run(features) == {"first-phase": 770, "cheap(price)": 0.25}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": ["similar"]}, "no phase or function 'similar'; it has first-phase, dot"),
        ({"profile": "ful"}, "no rank profile 'ful'; choose from default, full, extra"),
        ({"profile": "full"}, "compares documents"),
        ({"batch": ["attribute(embeding)"]}, r"batch has attribute\(embeding\)"),
    ],
)
def test_a_request_that_the_schema_cannot_meet(tmp_path, options, message):
    with pytest.raises(ModelError, match=message):
        vespa.load(application(tmp_path, FILES), **options)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("first-phase {\n expression: 1\n + 2\n}", "line 4, column 2: unexpected text"),
        ("first-phase { expression: range(x[2]) }", "first-phase must be a scalar"),
        ("first-phase { expression: 1", "line 1, column 16: this brace is never closed"),
        ("function a() { expression: b }\nfunction b() { expression: a }", "function a calls itself"),
        ("function f(x) { expression: f(x) }\nfunction a() { expression: f(1) }", "function f calls itself"),
        ("function f(x) { expression: x }\nfunction a() { expression: f(1, 2) }", "f takes 1 argument"),
        ("inputs { a: 1 b: 2 }\nfirst-phase { expression: $a }", "expected a number, not '1 b: 2'"),
        ("first-phase { expression: constant(c) }", r"unknown feature constant\(c\)"),
        ("first-phase { expression: file: ../outside }", "leads outside"),
        ("constants { c double: file: /etc/passwd }\nfirst-phase { expression: c }", "leads outside"),
        ("constants { c tensor(x[3]): [1, 2] }\nfirst-phase { expression: sum(c) }", "the list has 2"),
    ],
)
def test_a_bad_profile(tmp_path, body, message):
    with pytest.raises(ModelError, match=message):
        vespa.load(profile(tmp_path, body))


@pytest.mark.parametrize(
    ("profiles", "message"),
    [
        ("rank-profile p inherits q {}\nrank-profile q inherits p {}", "in a circle"),
        ("rank-profile p inherits q {}", "no other profile 'q'"),
        (
            "rank-profile p inherits q, r {}\n"
            + "\n".join(f"rank-profile {name} {{ first-phase {{ expression: 1 }} }}" for name in "qr"),
            "two inherited profiles define first-phase",
        ),
    ],
)
def test_bad_inheritance(tmp_path, profiles, message):
    with pytest.raises(ModelError, match=message):
        vespa.load(application(tmp_path, {"s.sd": f"schema s {{\n{profiles}\n}}"}), profile="p")


def test_a_link_cannot_lead_out_of_the_application(tmp_path):
    secret = application(tmp_path, {"secret.json": "[1]"})
    path = profile(
        tmp_path / "app", "constants { c tensor(x[1]): file: c.json }\nfunction a() { expression: c }"
    )
    (tmp_path / "app/c.json").symlink_to(secret)
    with pytest.raises(ModelError, match="leads outside"):
        vespa.load(path)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="there are no named pipes")
def test_a_pipe_is_refused_before_it_is_opened(tmp_path):
    os.mkfifo(tmp_path / "c.json")
    with pytest.raises(ModelError, match=r"c\.json.*a pipe"):
        vespa.load(profile(tmp_path, "constants { c tensor(x[1]): file: c.json }"), ["constant(c)"])


def test_a_schemas_name_cannot_lead_out_of_the_application(tmp_path):
    application(tmp_path, {"other.profile": "rank-profile other { first-phase { expression: 1 } }"})
    with pytest.raises(ModelError, match="has no rank profile"):
        vespa.load(application(tmp_path / "app", {"s.sd": "schema .. {}"}))


def test_a_variant_reads_the_same_constants_or_none(tmp_path, monkeypatch):
    body = "inputs { a: 1 }\nconstants { c double: file: c.json }\nfirst-phase { expression: $a * c }"
    profile(tmp_path / "app", body, **{"c.json": "2"})
    monkeypatch.chdir(tmp_path / "app")
    first, second = (vespa.load("p.profile", target="ref") for _ in range(2))
    monkeypatch.chdir(tmp_path)
    assert first.run({"query(a)": 3}) == {"first-phase": 6}
    (tmp_path / "app/c.json").write_text("20")
    with pytest.raises(ModelError, match=r"c\.json .* has changed"):
        second.run({"query(a)": 3})


@pytest.mark.parametrize(
    "call",
    [
        lambda: vespa.compile("a", ["a"]),
        lambda: vespa.compile("1", batch=[["a"]]),
        lambda: vespa.compile(["a"]),
        lambda: vespa.format(None),
        lambda: vespa.load(None),
    ],
)
def test_an_argument_of_the_wrong_kind(call):
    with pytest.raises(GraphkilnError, match=" not "):
        call()


def test_functions_that_double_at_each_level_are_refused_before_they_expand(tmp_path):
    levels = [f"function f{i + 1}(x) {{ expression: f{i}(x) + f{i}(x + 1) }}" for i in range(60)]
    path = profile(tmp_path, "\n".join(["function f0(x) { expression: x }", *levels]))
    with pytest.raises(ModelError, match="expand to more than"):
        vespa.load(path, ["f60(1)"])


def test_a_long_chain_of_functions(tmp_path):
    chain = [f"function f{i + 1}() {{ expression: (f{i} + f{i}) / 2 + 1 }}" for i in range(1500)]
    path = profile(tmp_path, "\n".join(["function f0() { expression: query(a) }", *chain]))
    assert vespa.load(path, ["f1500"], target="ref").run({"query(a)": 1}) == {"f1500": 1501}


CELLS = [{"address": {"y": str(y), "x": x}, "value": 2 * x + y} for x, y in [(1, 1), (0, 1), (1, 0)]]


def constant_from(folder, name, content, cell="float"):
    body = f"constants {{ constant(c) tensor<{cell}>(y[2],x[2]): file:{name} }}"
    path = profile(folder, body, **{name: content})
    return vespa.load(path, ["constant(c)"], target="ref").run({})["constant(c)"]


@pytest.mark.parametrize(
    ("cell", "document"),
    [
        ("float", {"type": "tensor<float>(x[2],y[2])", "values": [[0, 1], [2e0, 3.0]]}),
        ("float", {"values": [0, 1, 2, 3]}),
        ("float", [[0, 1], [2, 3]]),
        ("float", {"cells": CELLS}),
        ("double", CELLS),
        (
            "double",
            [{"address": {"x": x, "y": y}, "value": str(2 * x + y)} for x in (0.0, 1.0) for y in (0, 1)],
        ),
        ("int8", {"values": "00010203"}),
        ("bfloat16", {"values": "00003F8040004040"}),
        ("float", {"values": "000000003f8000004000000040400000"}),
    ],
)
def test_each_form_of_a_constant_file(tmp_path, cell, document):
    text = json.dumps(document).encode()
    for name, content in ("c.json", text), ("c.json.lz4", lz4.frame.compress(text)):
        assert constant_from(tmp_path, name, content, cell).astype(float).tolist() == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"values": [[0, 1], [2]]}', "rows differ"),
        ('{"values": [0, 1, 2]}', r"shape \[3\]"),
        ('{"values": "00"}', "2 hexadecimal digits, not 8 or 16 or 32 or 64"),
        ('{"type": "tensor<float>(x[4])", "values": [0, 1, 2, 3]}', "its type is"),
        ('{"cells": [{"address": {"x": 0, "y": -1}, "value": 1}]}', "a cell at"),
        ('{"cells": [{"address": {"x": 0, "y": 0}}]}', "no 'value'"),
        ('{"values": [0, 1', "as JSON"),
        ("[" * 100_000, "as JSON"),
    ],
    ids=range(8),
)
def test_a_bad_constant_file_is_named(tmp_path, text, message):
    with pytest.raises(ModelError, match=rf"constant\(c\).*c\.json.*{message}"):
        constant_from(tmp_path, "c.json", text)


MODEL_PROFILE = """
inputs { query(w) tensor<float>(d0[3],d1[2]) }
onnx-model net {
    file: models/net.onnx
    input "x": attribute(x)
    output "y": scores
}
function w() { expression: query(w) }
"""


@pytest.mark.parametrize(
    "body",
    [
        "t = MatMul(x, w) s = Softmax(t) c = Concat<axis=1>(s, t) y = ReduceMax(c)",
        "i = ArgMax<axis=1>(x) r = Gather(w, i) y = ReduceSum<keepdims=0>(r)",
        "i = ArgMax<axis=1>(x) y = GatherElements<axis=1>(x, i)",
        "m = ReduceMean(x) y = Sub(x, m)",
    ],
)
def test_an_onnx_model_is_compiled_in_and_run_for_each_document(tmp_path, target, body):
    model = onnx_models.parse(f"(float[n,3] x, float[3,2] w) => (y) {{ {body} }}")
    path = profile(tmp_path, MODEL_PROFILE, **{"models/net.onnx": model.SerializeToString()})
    x, w = onnx_models.random(4, 1, 3), onnx_models.random(3, 2)
    expected = np.stack([onnx_models.onnxruntime_outputs(model, {"x": row, "w": w})[0] for row in x])
    options = {"inputs": {"attribute(x)": "tensor<float>(d0[1],d1[3])"}, "target": target}
    for batch, rows in ([], 0), (["attribute(x)"], slice(None)):
        program = vespa.load(path, ["onnx(net).scores"], batch=batch, **options)
        (result,) = program.run({"attribute(x)": x[rows], "query(w)": w}).values()
        np.testing.assert_allclose(result, expected[rows], 1e-5, 1e-6)


def test_the_inputs_of_a_cross_encoder():
    types = {"q": "tensor<float>(d0[3])", "d": "tensor<float>(d0[4])"}
    features = {"q": [7, 8, 0], "d": [[9, 0, 0, 0], [1, 2, 3, 4]]}
    ids, kinds, mask = (
        vespa.compile(f"{name}(8, q, d){{d0:0}}", types, batch=["d"], target="ref")
        .run(features)["value"]
        .tolist()
        for name in ("tokenInputIds", "tokenTypeIds", "tokenAttentionMask")
    )
    assert ids == [[101, 7, 8, 102, 9, 102, 0, 0], [101, 7, 8, 102, 1, 2, 3, 4]]
    assert kinds == [[0, 0, 0, 0, 1, 1, 0, 0], [0, 0, 0, 0, 1, 1, 1, 1]]
    assert mask == [[1] * 6 + [0] * 2, [1] * 8]
