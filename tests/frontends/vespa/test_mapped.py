import pickle

import numpy as np
import pytest

from graphkiln import InputError, ModelError, vespa
from tests.vespa_models import application

FEATURES = {
    "a": ("tensor(k{})", {"red": 1, "blue": -2, "7": 4}),
    "b": ("tensor(k{})", {"blue": 10, "7": 0, "07": 5}),
    "none": ("tensor(k{})", {}),
    "c": ("tensor<float>(j{})", {"p": 2, "q": 3}),
    "g": ("tensor(j{},k{})", {"p": {"red": 1, "blue": 2}, "q": {"red": 3}}),
    "h": ("tensor(i{},k{})", {"u": {"red": 10}, "v": {"red": 20, "pink": 30}}),
    "m": ("tensor<float>(k{},x[2])", {"red": [1, 2], "blue": [3, -4]}),
    "s": ("double", 2),
}
TYPES = {name: type for name, (type, _) in FEATURES.items()}


def cells(value):
    """By address, whose labels are joined in the order of their dimensions."""
    if not isinstance(value, vespa.Tensor):
        return value.tolist()
    return {" ".join(cell["address"].values()): cell["value"] for cell in value.to_json()["cells"]}


def run(expression, target="ref"):
    program = vespa.compile(expression, TYPES, target=target)
    return cells(program.run({name: FEATURES[name][1] for name in program.inputs})["value"])


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("tensor(k{}):{a: 1, 'b c': s, -1: 3, a: 4}", {"a": 4, "b c": 2, "-1": 3}),
        ("tensor(k{},j{}):{red: {p: 1}}", {"p red": 1}),
        ("tensor(k{},x[2]):{{k:red,x:1}: 5}", {"red 0": 0, "red 1": 5}),
        ("tensor(k{}):{} + 1", {}),
        ("a + b", {"blue": 8, "7": 4}),
        ("c * b{k:blue} * rename(c, j, i)", {"p p": 40, "p q": 60, "q p": 60, "q q": 90}),
        ("g * h", {"u p red": 10, "v p red": 20, "u q red": 30, "v q red": 60}),
        ("(a * c) * g", {"p red": 2, "p blue": -8, "q red": 9}),
        ("join(m, a, f(x,y)(if(x < 0, y, x * y)))", {"red 0": 1, "red 1": 2, "blue 0": -6, "blue 1": -2}),
        ("merge(a, b, f(x,y)(x - y))", {"red": 1, "blue": -12, "7": 4, "07": 5}),
        ("if(s > 1, a, b)", {"red": 1, "blue": -2, "7": 4}),
        ("avg(g, j)", {"red": 2, "blue": 2}),
        ("count(b) + 10 * count(m)", 43),
        ("median(m)", 1.5),
        ("median(g, k)", {"p": 1.5, "q": 3}),
        ("reduce(m, min, k)", [1, -4]),
        ("prod(none) + reduce(none, max) + avg(none) + median(none)", 0),
        ("reduce(c * none, max, k)", {}),
        ("concat(a, b, x)", {"blue 0": -2, "blue 1": 10, "7 0": 4, "7 1": 0}),
        ("a{blue} + a{k:black} + a{k:(s + 5.9)} + b{k:07} + a{k:('red')}", 7),
        ("g{k:red}", {"p": 1, "q": 3}),
        ("m{x:(s - 1)}", {"red": 2, "blue": -4}),
        ("m{x:(s)}", {}),
        ("tensor(x[2])(sum(top(x + 1, a)))", [4, 5]),
        ("map_subspaces(m, f(t)(sum(t * t)))", {"red": 5, "blue": 25}),
        ("filter_subspaces(m, f(t)(t < 0))", {"blue 0": 3, "blue 1": -4}),
        ("cell_order(m, max)", {"red 0": 2, "red 1": 1, "blue 0": 0, "blue 1": 3}),
        ("top(1.5, a)", {"7": 4, "red": 1}),
    ],
)
def test_values(expression, expected):
    assert run(expression) == expected
    assert run(vespa.format(expression)) == expected


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("tensor(k{}):[1]", "cannot be a list"),
        ("tensor(k{})(1)", "cannot be generated"),
        ("tensor(k{},x[2]):{a: [1]}", "has 2 cells, but the list has 1"),
        ("tensor(j{},k{}):{a: 1}", "a level of braces"),
        ("tensor(x[2]):{a: 1}", "a level of braces"),
        ("a * tensor(k[2])(1)", "is mapped in one operand"),
        ("concat(a, b, k)", "mapped dimension"),
        ("a[0]", "goes in braces"),
        ("top(1, m)", "all mapped"),
        ("cosine_similarity(a, b, k)", "must be indexed"),
        ("unpack_bits(cell_cast(a, int8))", "needs an indexed dimension"),
        ("map_subspaces(m, f(t)(tensor(j{}):{p: 1}))", "must give a dense tensor"),
    ],
)
def test_a_refusal(expression, message):
    with pytest.raises(ModelError, match=message):
        vespa.type_of(expression, TYPES)


def random_value(random, name):
    if name == "s":
        return float(random.integers(0, 3))

    def nested(depth):
        labels = random.permutation(["red", "blue", "pink", "p", "q", "0", "1"])[: random.integers(0, 6)]
        leaf = lambda: random.standard_normal(2 if name == "m" else ()).tolist()  # noqa: E731
        return {str(label): nested(depth - 1) if depth > 1 else leaf() for label in labels}

    return nested(TYPES[name].count("{}"))


def assert_same(got, expected):
    assert got == (pytest.approx(expected, rel=1e-5, abs=1e-5) if expected != {} else {})


BATCHED = [
    "a * b + s", "sum(a * c * g)", "g * h", "merge(a, b, f(x,y)(x - y))", "if(s, a, b)", "if(s, a, a * 2)",
    "avg(m * c, k)", "median(m, k)", "median(g, j)", "count(reduce(a * c, max, k))", "top(s, g)", "g{k:(s)}",
    "m{k:red, x:(s)}", "m{x:(s)}", "cell_order(m, min)", "filter_subspaces(m * s, f(t)(t > 0))",
    "tensor(x[2])(b{k:(x)} + sum(top(x, a)))", "concat(m, s, x)", "join(a, c, f(x,y)(x * x - y))",
    "softmax(g, k)",
]  # fmt: skip


@pytest.mark.parametrize(
    ("target", "batch", "outputs"),
    [
        ("ref", list(TYPES), BATCHED),
        ("ref", ["a", "g", "m"], BATCHED),
        ("ref", ["b", "c", "h", "s"], BATCHED),
        ("cpu", ["a", "g", "m", "s"], [BATCHED[i] for i in (1, 2, 6, 8, 10)]),
    ],
)
def test_a_batch_gives_what_its_documents_give_alone(tmp_path, target, batch, outputs):
    path = application(tmp_path, {"p.profile": "rank-profile p {}"})
    together = vespa.load(path, outputs, inputs=TYPES, batch=batch, target=target)
    alone = vespa.load(path, outputs, inputs=TYPES, target="ref")
    random = np.random.default_rng(len(batch))
    for count in (5, 0, 1):
        shared = {name: random_value(random, name) for name in together.inputs if name not in batch}
        own = {name: [random_value(random, name) for _ in range(count)] for name in batch}
        results = together.run(shared | own)
        assert all(len(result) == count for result in results.values())
        for document in range(count):
            features = shared | {name: values[document] for name, values in own.items()}
            for name, expected in alone.run({name: features[name] for name in alone.inputs}).items():
                assert_same(cells(results[name][document]), cells(expected))
    assert target == "ref" or not together.fallbacks


@pytest.mark.parametrize(
    ("cell", "size", "unpacked"),
    [("int8", 16, "unpack_bits(d)"), ("int8", 3, "unpack_bits(d, float, little)"), ("bfloat16", 19, "d")],
)
def test_max_sim_is_one_product_that_stores_nothing(cell, size, unpacked):
    random, depth = np.random.default_rng(0), size * (8 if cell == "int8" else 1)
    types = {"q": f"tensor<float>(qt{{}},x[{depth}])", "d": f"tensor<{cell}>(dt{{}},x[{size}])"}
    program = vespa.compile(f"sum(reduce(sum(q * {unpacked}, x), max, dt), qt)", types, batch=["d"])
    stored = [random.integers(-128, 128, (count, size), np.int8) for count in (30, 0, 1, 12, 13)]
    order = "little" if "little" in unpacked else "big"
    tokens = [np.unpackbits(x.view(np.uint8), 1, bitorder=order) if cell == "int8" else x for x in stored]
    for length in (5, 0, 37):
        query = random.standard_normal((length, depth), np.float32)
        inputs = {"q": vespa.Tensor(types["q"], query), "d": [vespa.Tensor(types["d"], x) for x in stored]}
        expected = [(x @ query.T).max(0).sum() if len(x) else 0 for x in tokens]
        np.testing.assert_allclose(program.run(inputs)["value"], expected, 1e-5, 1e-3)
    kinds = [kernel.kind for kernel in program.profile(inputs, 1).kernels]
    assert "BestProduct" in kinds and "Product" not in kinds


def test_max_sim_over_the_contexts_of_long_documents(target):
    types = {"q": "tensor<float>(qt{},x[8])", "d": "tensor<int8>(c{},dt{},x[1])"}
    program = vespa.compile(
        "sum(reduce(sum(q * unpack_bits(d), x), max, dt), qt)", types, batch=["d"], target=target
    )
    query = {"0": [1, 2, 0, 0, 0, 0, 0, 0], "1": [0, 0, 0, 0, 0, 0, 0, 4]}
    mixed_up = vespa.Tensor(types["d"], np.uint8([[128], [1], [64]]), {"c": ["a", "b", "a"], "dt": [0, 0, 1]})
    results = program.run({"q": query, "d": [mixed_up, {}]})["value"]
    assert list(map(cells, results)) == [{"a": 2, "b": 4}, {}]


def test_a_cross_product_past_the_limit_is_refused():
    wide = {name: vespa.Tensor(TYPES[name], np.ones(20_000)) for name in "ac"}
    with pytest.raises(InputError, match=r"400000000 addresses, past the limit of 2\^28"):
        vespa.compile("sum(a + c)", TYPES).run(wide)
    tall = {name: vespa.Tensor(TYPES[name], np.ones(10_000)) for name in "ac"}
    with pytest.raises(InputError, match=r"must be listed, past the limit of 2\^26"):
        vespa.compile("a + c", TYPES, target="ref").run(tall)


MIXED = "tensor<float>(k{},x[2])"
LONG_FORM = [
    {"address": {"k": "cells", "x": "1"}, "value": 2},
    {"address": {"x": 0, "k": "cells"}, "value": 1},
]


@pytest.mark.parametrize(
    "value",
    [
        {"cells": [1, 2]},
        {"type": MIXED, "blocks": {"cells": [1, 2]}},
        {"blocks": [{"address": {"k": "cells"}, "values": "3F804000"}]},
        {"type": MIXED, "cells": LONG_FORM},
        LONG_FORM,
        {"cells": "0102"},
        {"cells": "3F80000040000000"},
        {"cells": "3FF00000000000004000000000000000"},
        "{cells: 0102}",
        f"{MIXED}:{{cells: [1, 2]}}",
        vespa.Tensor(MIXED, [[9, 9], [1, 2]], ["cells", "cells"]),
    ],
)
def test_each_form_of_a_value(value):
    result = vespa.compile("m", TYPES, target="ref").run({"m": value})["value"]
    assert (result.type, result.labels, result.cells.tolist()) == (MIXED, {"k": ["cells"]}, [[1, 2]])


def test_numbers_that_json_lacks():
    given = {"type": None, "b": "-inf"}
    assert cells(vespa.compile("a", TYPES, target="ref").run({"a": given})["value"]) == {
        "type": None,
        "b": "-Infinity",
    }


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "missing input 'm'"),
        ({"m": {"a": [1, 2]}}, "a list with a value for each document"),
        ({"m": np.array(1)}, "a list with a value for each document"),
        ({"m": [{}], "a labels": [[1]]}, "unknown input 'a labels'"),
        ({"m": [{}, {"a": [1, 2, 3]}]}, r"'m', document 1: .* blocks have shape \[3\]"),
        ({"m": [{"a": "010"}]}, "3 hexadecimal digits"),
        ({"m": [np.ones((1, 2))]}, "neither an object"),
        ({"m": [[{"address": {"j": "a"}, "values": [1, 2]}]]}, "a cell at"),
        ({"m": [vespa.Tensor("tensor(k{})", [1])]}, r"its type is tensor\(k\{\}\)"),
    ],
)
def test_a_bad_value(inputs, message):
    with pytest.raises(InputError, match=message):
        vespa.compile("m", TYPES, batch=["m"], target="ref").run(inputs)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("tensor(x[2])", [1, 2]), "no mapped dimension"),
        ((MIXED, [1, 2]), r"not \[rows, 2\]"),
        ((MIXED, [[1, 2]], ["a", "b"]), "a label for each of its 1 rows"),
        ((MIXED, [[1, 2]], [0.5]), "neither a string nor an integer"),
        ((MIXED, [[1, 2j]]), "its cells are complex"),
        (("tensor(j{},k{})", [1]), "a dict with the keys"),
    ],
)
def test_a_bad_tensor(arguments, message):
    with pytest.raises(InputError, match=message):
        vespa.Tensor(*arguments)


def test_cells_that_are_integers_too_large_for_int64():
    assert vespa.Tensor("tensor(k{})", [10**30]).cells.tolist() == [1e30]


def test_the_results_of_a_batch_go_into_another_run():
    program = vespa.compile("a * 2", TYPES, batch=["a"], target="ref")
    doubled = program.run({"a": [{"red": 1}, {"blue": 2}]})["value"]
    results = program.run({"a": [*doubled, {"pink": 3}]})["value"]
    assert list(map(cells, results)) == [{"red": 4}, {"blue": 8}, {"pink": 6}]


@pytest.mark.parametrize(("source", "labels"), [("query(t)", ["a", "b"]), ("attribute(t)", ["[a b]"])])
def test_only_a_query_spells_a_list_as_text(source, labels):
    program = vespa.compile(f"tensorFromLabels({source})", target="ref")
    assert program.run({source: "[a b]"})["value"].labels == {"t": labels}


SHOP = {
    "schemas/shop.sd": """schema shop {
        document shop {
            field tags type array<string> { indexing: attribute }
            field brand type string { indexing: attribute }
            field chunks type tensor<int8>(chunk{},x[2]) { indexing: attribute }
            field seller type reference<seller> { indexing: attribute }
        }
        import field seller.ratings as ratings {}
        rank-profile p {
            inputs {
                query(boosts) tensor(tags{}): {sale: 5}
                query(is_new) int
            }
            constants {
                names tensor(tags{}): file: names.json
            }
            function liked() {
                expression: tensorFromLabels(attribute(tags)) * tensorFromWeightedSet(query(likes), tags)
            }
            function boosted() {
                expression: merge(query(boosts), constant(names), f(x,y)(x)) * (attribute(brand) == "acme")
            }
            function brands() {
                expression: tensorFromLabels(attribute(brand), b)
            }
        }
    }""",
    "schemas/seller.sd": "schema seller { document seller { field ratings type tensor<float>(r{}) {} } }",
    "names.json": '{"cells": {"old": 1}}',
}


def test_a_profile_with_collections_defaults_and_constants(tmp_path):
    batch = ["attribute(tags)", "attribute(brand)"]
    program = vespa.load(application(tmp_path, SHOP), batch=batch, target="ref")
    assert set(program.inputs) == {*batch, "query(likes)"}
    assert program.outputs["liked"].shape == ("documents", "tags")
    inputs = {"attribute(tags)": [["a", "b", 3], None], "attribute(brand)": np.array(["acme", "other"])}
    for each in program, pickle.loads(pickle.dumps(program)):
        results = each.run(inputs | {"query(likes)": "{a:2,3:7}"})
        assert {name: list(map(cells, result)) for name, result in results.items()} == {
            "liked": [{"a": 2, "3": 7}, {}],
            "boosted": [{"sale": 5, "old": 1}, {"sale": 0, "old": 0}],
            "brands": [{"acme": 1}, {"other": 1}],
        }
    results = program.run(inputs | {"query(likes)": {"b": 1}, "query(boosts)": {"new": 2}})
    assert (cells(results["liked"][0]), cells(results["boosted"][0])) == ({"b": 1}, {"new": 2, "old": 1})


@pytest.mark.parametrize(
    ("feature", "type"),
    [
        ("closest(chunks)", "tensor<int8>(chunk{})"),
        ("elementwise(bm25(text), chunk, float)", "tensor<float>(chunk{})"),
        ("queryTermDocumentFrequency(text)", "tensor<float>(term{})"),
        ("attribute(ratings)", "tensor<float>(r{})"),
    ],
)
def test_a_feature_whose_type_vespa_knows(tmp_path, feature, type):
    program = vespa.load(application(tmp_path, SHOP), [feature], target="ref")
    assert program.run({feature.replace(" ", ""): {"0": 1}})[feature].type == type
