"""From a list of nodes to a graph: order, functions, opsets, limits and refusals."""

import numpy as np
import pytest
from onnx import defs, helper

from graphkiln import ModelError
from graphkiln.frontends.onnx import read_model, support
from graphkiln.frontends.onnx.registry import IMPORTERS, load_importers
from graphkiln.frontends.onnx.syntax import MAX_NESTING
from tests.onnx_models import check, check_node, const, graph, model, node, node_model, parse, random, tensor

X = random(2, 3)
LOCAL = '<domain: "local", opset_import: ["": 21, "local": 1]>'


def refusal(proto):
    with pytest.raises(ModelError) as caught:
        read_model(proto).lower()
    return str(caught.value)


def test_nodes_out_of_order_with_odd_names_and_lying_declarations(target):
    nodes = [node("Abs", ["{0} %s"], ["y/0:1"]), node("Neg", ["x\n"], ["{0} %s"])]
    proto = model(nodes, {"x\n": tensor(np.float32, [-1, 3])}, {"y/0:1": tensor(np.int8, [7])})
    proto.graph.value_info.append(helper.make_value_info("{0} %s", tensor(bool, [])))
    assert check(target, proto, {"x\n": X}, np.abs(X)).outputs["y/0:1"].dtype == np.float32


def test_a_node_waits_for_what_its_subgraph_reads(target):
    branch = graph([], {}, ["t"])
    nodes = [node("If", "c", "y", then_branch=branch, else_branch=branch), node("Neg", "x", "t")]
    feeds = {"c": np.array(True), "x": X}
    check(target, model(nodes, feeds, ["y"]), feeds, -X)


def test_a_node_that_no_output_needs_is_ignored():
    check("ref", model([node("Mystery", "x", "t"), node("Neg", "x", "y")], {"x": X}, ["y"]), {"x": X}, -X)


def test_a_long_chain_in_reverse_order_needs_no_recursion():
    nodes = [node("Neg", f"v{i}", f"v{i + 1}") for i in reversed(range(3000))]
    check("ref", model(nodes, {"v0": X}, ["v3000"]), {"v0": X}, X)


def test_nodes_carry_their_origin():
    proto = model([node("Neg", "x", "t", name="flip"), node("Abs", "t", "y")], {"x": X}, ["y"])
    assert [n.origin for n in read_model(proto).lower().graph.nodes] == [("Neg 'flip'",), ("Abs 'y'",)]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("a = Add(x, b) b = Neg(a) y = Abs(b)", "cycle: Add 'a', Neg 'b'"),
        ("y = Add(x, lost)", "Add 'y' needs 'lost'"),
        ("t = Neg(x)", "outputs needs 'y'"),
        ("y = Neg(x) y = Abs(x)", "Abs 'y' writes 'y'"),
        ("y = Gather(x)", "input 1 (indices) is missing"),
        ("y = Concat<axis=0>(x, , x)", "input 1 is missing"),
        ("y = Identity(x, x)", "at most 1 inputs"),
        ("t, y = Identity(x)", "no value for its output 'y'"),
        ("y = Concat(x, x)", "attribute 'axis' is missing"),
        ("y = Concat<axis=1.5>(x, x)", "attribute 'axis' must be int, not 1.5"),
        ("y = Transpose<perm=1>(x)", "'perm' must be a list of int"),
        ("y = Transpose<perm=[0]>(x)", "not a permutation"),
        ("y = Transpose<order=[0]>(x)", "no attribute 'order'"),
        ('y = SpaceToDepth<blocksize=1, mode="x">(x)', "one of 'DCR', 'CRD', not 'x'"),
        ("y = Cast<to=99>(x)", "99 is not an ONNX element type (inputs 'x': float32[2, 3])"),
        ("s = SequenceConstruct(x) y = Neg(s)", "expected a tensor"),
    ],
)
def test_refusals_name_the_cause(body, words):
    assert words in refusal(parse(f"(float[2, 3] x) => (float y) {{ {body} }}"))


def test_all_unsupported_operators_are_listed_at_once():
    message = refusal(
        parse(f"""(bool x) => (bool y) {{
            a = local.Wrapper(x)
            b = acme.Relu(a)
            y = If(b) <then_branch = t() => (bool c) {{ c = Hidden(x) }}, else_branch = e() => (bool b) {{}}>
        }}
        {LOCAL} Wrapper(p) => (q) {{ q = Wrapped(p) }}""")
    )
    for part in (
        "Wrapped (opset 21, node 'q')",
        "acme.Relu (opset 1, node 'b')",
        "Hidden (opset 21, node 'c')",
    ):
        assert part in message


def test_functions_take_attributes_defaults_and_skipped_inputs(target):
    proto = parse(f"""(float[2, 3] x) => (float a, float b) {{
            a = local.Outer<slope = 0.5>(x)
            b = local.Outer(x)
        }}
        {LOCAL} Outer<slope>(x) => (y) {{ y = local.Inner<alpha: float = @slope>(x) }}
        {LOCAL} Inner<alpha: float = 0.25>(x, low) => (y) {{
            t = LeakyRelu<alpha: float = @alpha>(x)
            y = Clip(t, low)
        }}""")
    check(target, proto, {"x": X}, [np.maximum(X, X * slope) for slope in (0.5, 0.25)])


def test_a_function_that_calls_itself_is_refused():
    text = f"(float x) => (float y) {{ y = local.F(x) }} {LOCAL} F(x) => (y) {{ y = local.F(x) }}"
    assert "call themselves" in refusal(parse(text))


def test_functions_that_double_at_each_level_are_refused_without_expanding_them():
    levels = [f"{LOCAL} F{i}(x) => (y) {{ t = local.F{i + 1}(x) y = local.F{i + 1}(t) }}" for i in range(40)]
    last = f"{LOCAL} F40(x) => (y) {{ y = Neg(x) }}"
    assert "limit" in refusal(
        parse(f"(float x) => (float y) {{ y = local.F0(x) }} {' '.join(levels)} {last}")
    )


@pytest.mark.parametrize("shape", [[1] * 33, [2**40, 2**40]])
def test_a_tensor_past_the_limits_is_refused(shape):
    assert "limit" in refusal(node_model("ConstantOfShape", [const(shape)])[0])


@pytest.mark.parametrize("operator", ["HardSwish", "Gelu", "LayerNormalization"])
def test_a_schemas_function_body_stands_in_for_an_importer(operator, monkeypatch):
    load_importers()
    monkeypatch.delitem(IMPORTERS, ("", operator))
    inputs = [X, random(3)] if operator == "LayerNormalization" else [X]
    assert check_node("ref", operator, inputs, dynamic=True).fallbacks == [operator]


def test_a_newer_opset_is_accepted_for_operators_that_did_not_change(monkeypatch):
    check_node("ref", "Neg", [X], -X, opset=99)
    monkeypatch.setitem(support.KNOWN_OPSETS, "", 20)
    check_node("ref", "Neg", [X], -X, opset=21)
    assert "Transpose (opset 21" in refusal(node_model("Transpose", [X], opset=21)[0])


def test_every_standard_operator_has_an_importer_or_a_function_body():
    load_importers()
    missing = {
        (schema.name, schema.since_version)
        for schema in defs.get_all_schemas_with_history()
        if schema.domain == "" and schema.since_version <= support.KNOWN_OPSETS[""]
        if min(IMPORTERS.get(("", schema.name), ()), default=999) > schema.since_version
        if not (schema.has_function or schema.has_context_dependent_function)
    }
    assert not missing


def test_functions_nested_to_the_limit():
    levels = [f"{LOCAL} F{i}(x) => (y) {{ y = local.F{i + 1}(x) }}" for i in range(MAX_NESTING - 1)]
    last = f"{LOCAL} F{len(levels)}(x) => (y) {{ y = Neg(x) }}"
    text = f"(float[2, 3] x) => (float y) {{ y = local.F0(x) }} {' '.join(levels)} {last}"
    check("ref", parse(text), {"x": X}, -X)
