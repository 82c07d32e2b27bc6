"""Small models that stand for vast ones."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import graphkiln
from graphkiln import ModelError
from graphkiln.frontends.onnx import read_model, tensors
from graphkiln.ir import builder
from graphkiln.targets import ref
from tests.onnx_models import check, model, node, parse, random, tensor

LOCAL = '<domain: "local", opset_import: ["": 21, "local": 1]>'
EITHER = "If<then_branch: graph = @g, else_branch: graph = @g>(c)"


@pytest.fixture
def little_room(monkeypatch):
    monkeypatch.setattr(builder, "FOLDING_ROOM_BYTES", 1 << 20)


def chain(operator, operands, first, length, **attributes):
    nodes = [node(operator, [f"v{i}"] * operands, f"v{i + 1}", **attributes) for i in range(length)]
    return model(nodes, {}, [f"v{length}"], {"v0": first})


@pytest.mark.parametrize(
    "proto",
    [
        chain("Concat", 2, [1.0], 25, axis=0),
        chain("StringConcat", 2, ["ab"], 25),
        chain("Neg", 1, random(10_000), 100),
    ],
    ids=["doubled", "doubled text", "copied"],
)
def test_folded_constants_are_limited_together(little_room, proto):
    with pytest.raises(ModelError, match=r"'v\d+': the constants that are computed from others are over"):
        read_model(proto).lower()


def test_larger_weights_give_folding_more_room(little_room):
    weights = random(1 << 19)
    check("ref", chain("Neg", 1, weights, 15), {}, -weights)


def test_a_constant_that_is_broadcast_to_a_vast_weight_is_not_packed():
    nodes = [node("Expand", "one shape", "w"), node("MatMul", "x w", "y")]
    proto = model(nodes, {"x": tensor("f", ["n", 10**6])}, ["y"], {"one": 1.0, "shape": [10**6, 10**6]})
    assert graphkiln.compile(proto)._usual.artifact.weights.size < 10**6


@pytest.mark.parametrize("input", ["float[1099511627776, 1099511627776]", f"optional(float[{2**47}, 4])"])
def test_an_input_has_a_limit_on_its_elements(input):
    with pytest.raises(ModelError, match=r"input 'x' is .* over the limit"):
        read_model(parse(f"({input} x) => (x) {{}}")).lower()


@pytest.mark.parametrize("call", ["Slice(x, k, k)", "Pad(x, k)", "ReduceSum(x, k)"])
def test_a_vast_input_cannot_be_a_list_of_sizes(call):
    with pytest.raises(ModelError, match=r"'y': .*over the limit"):
        read_model(parse(f"(float[2] x, int64[{2**40}] k) => (y) {{ y = {call} }}")).lower()


@pytest.mark.parametrize("attribute", ["strides", "dilations"])
def test_a_transposed_convolution_has_a_limit_on_its_spread(attribute):
    body = f"y = ConvTranspose<{attribute} = [{2**31}]>(x, w)"
    with pytest.raises(ModelError, match=r"ConvTranspose 'y': .* the limit of 1048576 places"):
        read_model(parse(f"(float[1, 1, 2] x, float[1, 1, 2] w) => (y) {{ {body} }}")).lower()


def test_sparse_tensors_are_limited_together(monkeypatch):
    monkeypatch.setattr(tensors, "MAX_SPARSE_BYTES", 1000)
    proto = parse("() => (y) { y = Add(a, b) }")
    for name in "ab":
        parts = numpy_helper.from_array(np.ones(1), name), numpy_helper.from_array(np.array([0]))
        proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [100]))
    with pytest.raises(ModelError, match=r"sparse tensor 'b'.*over the limit"):
        read_model(proto)


def handing_on_graphs(levels):
    """Each function gives the next a graph that runs its own graph twice."""
    functions = [
        f"{LOCAL} F{i}<g>(c) => (y) {{ y = local.F{i + 1}<g = b() => (p) {{ p = {EITHER} }}>(c) }}"
        for i in range(levels)
    ]
    main = "(bool c) => (y) { y = local.F0<g = b() => (p) { p = Not(c) }>(c) }"
    return parse(f"{main} {' '.join(functions)} {LOCAL} F{levels}<g>(c) => (y) {{ y = {EITHER} }}")


def test_graphs_that_are_given_to_functions_count_towards_their_expansion():
    check("ref", handing_on_graphs(3), {"c": np.array(True)}, np.array(False))
    with pytest.raises(ModelError, match="with functions expanded"):
        read_model(handing_on_graphs(22))


def test_a_default_graph_cannot_run_itself():
    function = f"{LOCAL} F<g: graph = b() => (p) {{ c = Constant<value = bool {{1}}>() p = {EITHER} }}>"
    with pytest.raises(ModelError, match="'then_branch' is missing"):
        read_model(
            parse(f"(bool c) => (y) {{ y = local.F(c) }} {function}(c) => (y) {{ y = {EITHER} }}")
        ).lower()


@pytest.mark.parametrize("error", [MemoryError(), OSError(12, "Cannot allocate memory")])
def test_running_out_of_memory_while_compiling_is_a_refusal(monkeypatch, error):
    def build(*_):
        raise error

    monkeypatch.setattr(ref, "build", build)
    with pytest.raises(ModelError, match="not enough memory to compile"):
        graphkiln.compile(chain("Neg", 1, [1.0], 1), "ref")
