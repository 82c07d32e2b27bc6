"""Made-up inputs for models that refuse the usual sizes."""

import re

import pytest

import graphkiln
from graphkiln import InputError
from graphkiln.diagnostics.samples import Wishes, suitable_inputs
from tests.onnx_models import parse

STATE = """(float[a, 4] x, float[2, b, 4] state) => (float y) {
    u = Unsqueeze(x, {0}) y = Concat<axis=0>(u, state) }"""
PATCHES = """(float[n, 3, height, width] x) => (float y) {
    p = MaxPool<kernel_shape=[16, 16], strides=[16, 16]>(x) f = Reshape(p, {0, 3, -1})
    table = ConstantOfShape({576}) y = Add(f, table) }"""
SOUND = "(float[batch, samples] x) => (float y) { z = ConstantOfShape({1, 480000}) y = Concat<axis=0>(x, z) }"
CHAINED = """(float[1, a] x, float[1, b] w) => (float y) {
    both = Concat<axis=0>(x, w) z = ConstantOfShape({1, 80}) y = Concat<axis=0>(both, z) }"""
# As exporters write `squeeze`: the rank is right only for a frame of one step.
FRAME = """(float[batch, 1, samples] x, int64 sr) => (float y) {
    p = Slice(x, {199}, {9999}, {2}, {200}) n = Shape<start=2>(p) is_one = Equal(n, {1})
    s = If(is_one) <then_branch = a () => (float t) { t = Squeeze(p, {2}) },
                    else_branch = b () => (float e) { e = Identity(p) }>
    y = Gemm<transB=1>(s, s) }"""


def inputs_for(text, *, batch=1, axes=None):
    """A list of integers in braces stands for a constant."""
    constants = {}
    text = re.sub(r"\{([-\d, ]+)\}", lambda x: constants.setdefault(x[1], f"c{len(constants)}"), text)
    nodes = " ".join(f"{name} = Constant<value_ints=[{ints}]>()" for ints, name in constants.items())
    proto = parse(text.replace("y) {", f"y) {{ {nodes} ", 1))
    proto.graph.output[0].ClearField("type")
    return suitable_inputs(graphkiln.compile(proto, "ref"), {}, Wishes(axes or {}, batch, {}, 0))


@pytest.mark.parametrize(
    ("text", "wishes", "shapes"),
    [
        (STATE, {}, [(1, 4), (2, 1, 4)]),
        (STATE, {"batch": 3}, [(3, 4), (2, 3, 4)]),
        (STATE, {"axes": {"b": 5}}, [(5, 4), (2, 5, 4)]),
        (PATCHES, {}, [(1, 3, 384, 384)]),
        (PATCHES, {"axes": {"height": 192}}, [(1, 3, 192, 768)]),
        (SOUND, {}, [(1, 480000)]),
        (CHAINED, {}, [(1, 80), (1, 80)]),
        (FRAME, {"batch": 2}, [(2, 1, 256), ()]),
    ],
)
def test_sizes_are_those_that_the_model_demands(text, wishes, shapes):
    assert [x.shape for x in inputs_for(text, **wishes).values()] == shapes


def test_a_sample_rate_is_a_usual_one():
    assert inputs_for(FRAME)["sr"] == 16000


@pytest.mark.parametrize(("text", "axes"), [(FRAME, {"samples": 1000}), (CHAINED, {"a": 7})])
def test_a_refusal_names_the_option_and_the_axes(text, axes):
    with pytest.raises(InputError, match=r"--dim AXIS=SIZE sets '(batch|b)'"):
        inputs_for(text, axes=axes)
