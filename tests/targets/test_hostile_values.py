"""Values that are meant to hurt give an error or a defined result, even beside unreadable pages."""

import numpy as np
import pytest

import graphkiln
from tests.guard_pages import SIDES, guard_pages
from tests.onnx_models import assert_same, const, model, node, node_model, random, run_node

LOWEST, HIGHEST = np.iinfo(np.int64).min, np.iinfo(np.int64).max
WILD_INTEGERS = [LOWEST, -(2**32), -6, 5, 2**31, 2**32 + 1, HIGHEST]
WILD_FLOATS = [np.nan, np.inf, -np.inf, 3e38, -3e38, 1e18, 2.0**31, -1e9]


@pytest.fixture(autouse=True, params=SIDES)
def guarded(request):
    with guard_pages(request.param):
        yield


def outcome(program, feeds):
    try:
        return list(program.run(feeds).values())
    except graphkiln.GraphkilnError:
        return None


def replaced(feeds, name, position, value):
    array = feeds[name].copy()
    array.flat[position] = value
    return feeds | {name: array}


@pytest.mark.parametrize(
    ("operator", "index_shape", "update_shape"),
    [
        ("Gather", (11,), None),
        ("GatherElements", (3, 5), None),
        ("GatherND", (11, 2), None),
        ("ScatterElements", (3, 5), (3, 5)),
        ("ScatterND", (11, 2), (11,)),
    ],
)
def test_an_index_out_of_range_is_an_error(target, operator, index_shape, update_shape):
    updates = [random(*update_shape)] if update_shape else []
    proto, feeds = node_model(
        operator, [random(5, 5), np.zeros(index_shape, np.int64), *updates], dynamic=True
    )
    program = graphkiln.compile(proto, target)
    for index in WILD_INTEGERS:
        for position in (0, -1):
            with pytest.raises(graphkiln.GraphkilnError, match="out of range"):
                program.run(replaced(feeds, "x1", position, index))


IMAGE, BOXES = random(2, 3, 6, 7), np.array([[0, 0, 4, 4], [1, 2, 5, 3]], np.float32)
LENGTHS = np.array([4, 2], np.int32)
GRU = [random(4, 2, 3), const(random(2, 15, 3)), const(random(2, 15, 5)), None, LENGTHS]
LSTM = [random(4, 2, 3), const(random(1, 20, 3)), const(random(1, 20, 5)), None, LENGTHS]
RNN = [random(2, 4, 3), const(random(1, 5, 3)), const(random(1, 5, 5)), None, LENGTHS]
ATTENTION = [random(2, 2, 3, 4), *[random(2, 2, 5, 4)] * 2, None, None, None, np.array([5, 3])]
UNPOOLING = [random(1, 1, 2, 2), np.array([[[[0, 2], [8, 10]]]])]
ROI_ALIGN = [IMAGE, BOXES, np.array([0, 1])]
SUPPRESSION = [BOXES[None], abs(random(1, 1, 2)), np.array([2]), np.float32([0.5])]
SLICE = [random(5), *np.array([[1], [4]]), const([0]), np.array([1])]


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "victims"),
    [
        ("GRU", GRU, {"hidden_size": 5, "direction": "bidirectional"}, [4]),
        ("LSTM", LSTM, {"hidden_size": 5, "direction": "reverse", "outputs": 3}, [4]),
        ("RNN", RNN, {"hidden_size": 5, "layout": 1, "outputs": 2}, [4]),
        ("Attention", ATTENTION, {"opset": 24, "is_causal": 1}, [6]),
        ("TensorScatter", [random(2, 4, 3), random(2, 2, 3), np.array([0, 1])], {"opset": 24}, [2]),
        ("MaxUnpool", UNPOOLING, {"kernel_shape": [2, 2], "strides": [2, 2]}, [1]),
        ("Gather", [random(5, 5), LENGTHS], {"axis": 1}, [1]),
        ("DeformConv", [random(1, 1, 3, 3), random(1, 1, 2, 2), random(1, 8, 2, 2)], {}, [2]),
        ("Pow", [np.array([5, 0, -1]), np.array([1, 2, 3])], {}, [0, 1]),
        ("BitShift", [np.uint64([5, 9]), np.uint64([1, 2])], {"direction": "LEFT"}, [1]),
        ("RoiAlign", ROI_ALIGN, {"output_height": 2}, [1, 2]),
        ("RoiAlign", ROI_ALIGN, {"mode": "max", "sampling_ratio": 2}, [1, 2]),
        ("NonMaxSuppression", SUPPRESSION, {}, [0, 1, 2, 3]),
        ("GridSample", [IMAGE, random(2, 2, 2, 2)], {}, [1]),
        ("GridSample", [IMAGE, random(2, 2, 2, 2)], {"mode": "nearest", "padding_mode": "reflection"}, [1]),
        ("ReverseSequence", [random(4, 2), np.array([4, 2])], {}, [1]),
        ("TopK", [random(4), np.array([2])], {"outputs": 2}, [0, 1]),
        ("Slice", SLICE, {}, [1, 2, 4]),
        ("Reshape", [random(4, 3), np.array([2, -1])], {}, [1]),
        ("Split", [random(4), np.array([1, 3])], {"outputs": 2}, [1]),
        ("Trilu", [random(4, 3), np.array(1)], {}, [1]),
        ("OneHot", [np.array([1, 2]), const(3), const([0.0, 1.0])], {}, [0]),
    ],
)
def test_wild_values_have_the_same_outcome_on_cpu_as_on_ref(operator, inputs, attributes, victims):
    proto, feeds = node_model(operator, inputs, **attributes)
    reference, compiled = (graphkiln.compile(proto, target) for target in ("ref", "cpu"))
    for name in (f"x{victim}" for victim in victims):
        dtype = feeds[name].dtype
        for value in WILD_FLOATS if dtype.kind == "f" else np.array(WILD_INTEGERS).astype(dtype):
            for position in (0, -1):
                wild = replaced(feeds, name, position, value)
                actual, expected = outcome(compiled, wild), outcome(reference, wild)
                assert (actual is None) == (expected is None), (name, position, value)
                assert_same(actual, expected)


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint64])
def test_the_integer_divisions_that_trap_have_defined_results(target, dtype):
    lowest = np.iinfo(dtype).min
    a, b, quotients = np.tile([[7, lowest, lowest], [0, 0, -1], [0, 0, lowest]], 7).astype(dtype)
    for divisors in (b, const(b)):
        assert_same(run_node(target, "Div", [a, divisors]), [quotients])
    for fmod in (0, 1):
        assert_same(run_node(target, "Mod", [a, b], fmod=fmod), [np.zeros_like(a)])


@pytest.mark.parametrize("size", [2**46, 2**62, HIGHEST, -9, LOWEST])
@pytest.mark.parametrize(
    ("operator", "inputs"),
    [
        ("Expand", [random(1, 1), np.array([3, 4])]),
        ("Tile", [random(4, 4), np.array([3, 4])]),
        ("ConstantOfShape", [np.array([3, 4])]),
        ("Pad", [random(4, 4), np.array([0, 1, 0, 1])]),
        ("Resize", [random(4, 4), None, None, np.array([3, 4])]),
    ],
)
def test_an_impossible_size_is_an_error(target, operator, inputs, size):
    proto, feeds = node_model(operator, inputs)
    program = graphkiln.compile(proto, target)
    with pytest.raises(graphkiln.GraphkilnError):
        program.run(replaced(feeds, list(feeds)[-1], -1, size))
    assert outcome(program, feeds)


@pytest.mark.parametrize("sizes", [[2**32, 2**32], [2**31, 2**31], [2**62 + 3, 4], [-3, -4]])
@pytest.mark.parametrize(("operator", "x"), [("Expand", random(1)), ("Reshape", random(12))])
def test_sizes_whose_product_wraps_around_are_an_error(target, operator, x, sizes):
    """The result is only an intermediate, so no check of NumPy's stands in for ours."""
    nodes = [node(operator, "x sizes", "t"), node("CumSum", "t axis", "u"), node("ReduceMax", "u", "y")]
    feeds = {"x": x, "sizes": np.array([3, 4])}
    program = graphkiln.compile(model(nodes, feeds, ["y"], {"axis": 0}), target)
    assert outcome(program, feeds | {"sizes": sizes}) is None
    assert outcome(program, feeds)


COUNTLESS = np.empty((2**40, 0), np.float32)


@pytest.mark.parametrize(
    ("operator", "others", "attributes"),
    [
        ("Softmax", [], {}),
        ("CumSum", [const(1)], {}),
        ("LayerNormalization", [random(0)], {}),
        ("ScatterElements", [COUNTLESS.astype(np.int64), COUNTLESS], {"axis": 1}),
    ],
)
def test_countless_empty_rows_are_not_visited(operator, others, attributes):
    assert_same(run_node("cpu", operator, [COUNTLESS, *others], dynamic=True, **attributes), [COUNTLESS])
