import math

import numpy as np
import pytest

import graphkiln
from graphkiln import ModelError, ops, vespa
from graphkiln.vespa._loading import expression_output
from tests.vespa_models import evaluate

U, M = np.array([1.5, -2.0, 0.25, 3.0]), np.arange(12.0).reshape(4, 3) - 4
BYTES = np.array([127, -128, 5, -7], np.int8)
FEATURES = {
    "a": 3.0,
    "nan": math.nan,
    "u": ("tensor(x[4])", U),
    "fu": ("tensor<float>(x[4])", U),
    "iu": ("tensor<int8>(x[4])", BYTES),
    "m": ("tensor(x[4],y[3])", M),
}
TYPES = {name: x[0] if isinstance(x, tuple) else "double" for name, x in FEATURES.items()}

VALUES = {
    "2 * 7 % 4 + (1 < 2 == 1)": 3,
    "-a ^ 2 + 2 ^ 3 ^ 2 + --2": 523,
    "a in [1, 3] # a comment": 1,
    "if('red' == \"red\", 25E-2, 3.) + !a": 0.25,
    "switch(a) { case 1: u, case 3: -u, case 3: u, default: u }": -U,
    "1 / u + 2 ^ u": 1 / U + 2**U,
    "round(u) + sign(u - u)": [3, -1, 1, 4],
    "max(1, nan) + isNan(max(nan, 1))": 2,
    "floor(log10(a * 1000 / 3)) + ldexp(a - 3, 2000)": 3,
    "(a ~= 3.0000001) + 2 * (a ~= 3.001) + 4 * (a / 10 ~= 0.3)": 5,
    "hamming(iu, -1) + bit(iu, 7)": [1, 8, 6, 3],
    "fu / 15 > 0.1": [1, 0, 0, 1],
    "map(fu, f(x)((x + 16777216) - 16777216))": U,
    "join(u, m, f(p,q)(if(p > q, p, q * 2)))": np.where(U[:, None] > M, U[:, None], M * 2),
    "max(m, x) + reduce(m, median, x) + count(m, x)": M.max(0) + np.median(M, 0) + 4,
    "rename(m, (x, y), (d2, d10))": M.T,
    "concat(u, m, y)": np.c_[U, M],
    "concat(iu, 2.5, x)": [*BYTES, 2],
    "sum(m * rename(m, x, z) * u * 2, y)": 2 * (M @ M.T) * U[:, None],
    "sum(m * u * rename(u, x, z), x, z)": U @ M * U.sum(),
    "cosine_similarity(m, u, x)": U @ M / np.linalg.norm(M, axis=0) / np.linalg.norm(U),
    "softmax(m, y) + argmax(m, y)": np.exp(M) / np.exp(M).sum(1, keepdims=True) + [0, 0, 1],
    "tensor(y[2],x[3]):[[1, 2, a], [4, 5, 6]]": [[1, 4], [2, 5], [3, 6]],
    "tensor<bfloat16>(x[3]):{{x:1}:3.14159}": [0, 3.140625, 0],
    "tensor(i[6])(u{x:(i - 1)})": [0, *U, 0],
    "tensor(i[3])(m{x:(i), y:(i)})": np.diag(M),
    "tensor(a[2])(sum(tensor(j[4])(if(j <= a, u{x:(j)}, 0))))": [1.5, -0.5],
    "tensor(i[2],j[6])(m{x:((i * 6 + j) / 3), y:((i * 6 + j) % 3)})": M.reshape(2, 6),
    "m{x:(a)} + m{x:(a + 1)} + u[(-0.5)] + u[(nan)]": M[3] + 1.5,
    "range(x[2],y[2]) + diag(x[2],y[2])": [[1, 1], [1, 3]],
    "unpack_bits(iu, int8, little)": np.unpackbits(BYTES.view(np.uint8), bitorder="little"),
    "cell_order(tensor(x[4]):[1, nan, a, 1], max)": [1, 3, 0, 2],
    "map_subspaces(u, f(s)(s / sum(s)))": U / U.sum(),
}


@pytest.mark.parametrize("expression", VALUES)
def test_value(target, expression):
    np.testing.assert_allclose(
        evaluate(expression, target, **FEATURES).astype(float), VALUES[expression], 1e-6
    )


@pytest.mark.parametrize("expression", VALUES)
def test_printed_text_means_the_same_and_prints_the_same(expression):
    printed = vespa.format(expression)
    assert vespa.format(printed) == printed
    np.testing.assert_array_equal(evaluate(printed, **FEATURES), evaluate(expression, **FEATURES))


def test_printing_brackets_what_the_two_parsers_group_differently():
    assert vespa.format("2*7%4 + ((b))+ $c") == "((2 * 7) % 4) + b + query(c)"


@pytest.mark.parametrize("batch", [["a"], ["u", "fu", "iu"], ["a", "m"]])
@pytest.mark.parametrize("expression", VALUES)
def test_a_batch_scores_each_document_as_if_alone(expression, batch):
    def scaled(x, factor):
        return (x[0], x[1] * factor) if isinstance(x, tuple) else x * factor

    documents = [FEATURES | {name: scaled(FEATURES[name], factor) for name in batch} for factor in (1, -1, 0)]
    stacked = {
        name: (TYPES[name], [np.asarray(d[name][-1] if name != "a" else d[name]) for d in documents])
        for name in batch
    }
    together = evaluate(expression, batch=batch, **FEATURES | stacked)
    alone = [evaluate(expression, **document) for document in documents]
    np.testing.assert_allclose(together.astype(float), np.array(alone).astype(float), 1e-6)


@pytest.mark.parametrize(
    ("expression", "type"),
    [
        ("fu * sum(u)", "tensor<float>(x[4])"),
        ("fu * u", "tensor(x[4])"),
        ("-iu", "tensor<float>(x[4])"),
        ("concat(iu, iu, y){y:0}", "tensor<int8>(x[4])"),
        ("concat(a, a, x)", "tensor(x[2])"),
        ("sum(fu)", "double"),
        ("expand(a, x)", "tensor<float>(x[1])"),
        ("tensor(a[1],_c[1],B[1],d2[1],d10[1])(0)", "tensor(B[1],_c[1],a[1],d10[1],d2[1])"),
    ],
)
def test_type(expression, type):
    assert vespa.type_of(expression, TYPES) == type


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("a +", "line 1, column 4: the expression ends too soon"),
        ("a +\n  .5", "line 2, column 3: unexpected"),
        ("1 + # one\n b", "line 2, column 2: unknown feature b"),
        ("u * tensor(x[1])(1)", "column 3: dimension 'x' has size 4"),
        ("max(u)", "max takes 2 argument"),
        ("if(a, u, fu)", "different types"),
        ("if(a, 1, 2, a)", "probability"),
        ("map(u, f(x)(x + a))", "column 17: a lambda sees only its own parameters"),
        ("join(u, u, f(x)(x))", r"f\(x,y\)"),
        ("reduce(m, sum, x, x)", "named twice"),
        ("rename(m, x, y)", "a dimension twice"),
        ("u{x:4}", "outside dimension 'x'"),
        ("u[a]", "round brackets"),
        ("a in [a]", "only numbers and strings"),
        ("tensor(x[3]):[1, 2]", "3 cells, but the list has 2"),
        ("tensorFromLabels(tags, t)", r"expected tensorFromLabels\(attribute"),
        ("tensor(x[9999999],y[9999999])(1)", "past the limit"),
        ("tensor(x[999999999]):{{x:0}:1}", "past the limit"),
    ],
)
def test_an_error_gives_the_place_and_the_cause(expression, message):
    with pytest.raises(ModelError, match=message):
        vespa.compile(expression, TYPES)


def test_features_are_found_whatever_their_spacing():
    types = {"closeness(field, emb)": "double", "query(k)": "double", "term(0).significance": "double"}
    program = graphkiln.vespa.compile(
        "closeness( field,emb ) * $k + term(0).significance", types, target="ref"
    )
    assert program.run(dict(zip(types, [2, 3, 4], strict=True)))["value"] == 10


def test_a_string_input_is_its_hash():
    assert evaluate("kind in ['shoe', 'hat']", kind=vespa.string_value("hat")) == 1


def test_random_cells_differ_between_runs():
    program = vespa.compile("random(x[50])", target="ref")
    first, second = (program.run({})["value"] for _ in range(2))
    assert 0 <= first.min() < first.max() < 1
    assert not np.array_equal(first, second)


@pytest.mark.parametrize(
    "text", ["sum(d * q, x)", "reduce(join(q, d, f(a,b)(a * b)), sum, x)", "sum(q * 2 * d, x)"]
)
def test_a_join_and_a_sum_are_one_float_matmul_with_no_outer_product(text):
    types = {"q": "tensor<float>(i[30],x[50])", "d": "tensor<float>(j[40],x[50])"}
    nodes = expression_output(text, types, ["d"]).lower().module.graph.nodes
    (product,) = (node.output for node in nodes if isinstance(node.op, ops.MatMul))
    assert str(product.dtype) == "float32"
    assert not any({30, 40, 50} <= set(node.output.shape) for node in nodes)


def test_depth_is_not_bound_by_the_stack():
    assert evaluate("(" * 3000 + "a" + " + 1)" * 3000, a=1.0) == 3001
    assert vespa.format("1" + " + 1" * 3000).count("(") == 0
    with pytest.raises(ModelError, match="nested more than 50000 deep"):
        vespa.type_of("(" * 10**5 + "1" + ")" * 10**5)


def test_a_sum_of_trees_is_one_operator_with_the_same_values(target):
    rng = np.random.default_rng(0)
    tests = "{0} < 1|{0} <= 0.5|{0} > 1|{0} >= 1|{0} == 1|{0} != 1|{0} in [0, 2]".split("|")  # noqa: SIM905
    forms = ["{1}", "!({1})", "isNan({0}) || ({1})"]

    def tree(depth):
        subject = rng.choice(["a", "b", "u[1]"])
        condition = rng.choice(forms).format(subject, rng.choice(tests).format(subject))
        return f"if({condition}, {tree(depth - 1)}, {tree(depth - 1)})" if depth else f"{rng.normal():.3f}"

    trees = [tree(3) for _ in range(20)]
    features = {name: rng.choice([0, 0.5, 1, 2, np.nan], 200) for name in "ab"} | {"u": FEATURES["u"]}
    expected = sum(evaluate(each, batch=["a", "b"], **features) for each in trees)
    forest = " + ".join(["u[0]", *trees])
    np.testing.assert_allclose(evaluate(forest, target, ["a", "b"], **features), expected + U[0])
    nodes = expression_output(forest, TYPES | {"b": "double"}).lower().module.graph.nodes
    assert [len(node.op.forest.roots) for node in nodes if isinstance(node.op, ops.TreeEnsemble)] == [20]
