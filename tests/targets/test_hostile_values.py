"""Values that are meant to hurt give an error or a defined result, even beside unreadable pages."""

import numpy as np
import pytest

import graphkiln
from tests.guard_pages import SIDES, guard_pages
from tests.onnx_models import assert_same, const, node_model, random, run_node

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
GRU = [random(4, 2, 3), const(random(2, 15, 3)), const(random(2, 15, 5)), None, np.array([4, 2], np.int32)]
ROI_ALIGN = [IMAGE, BOXES, np.array([0, 1])]
SUPPRESSION = [BOXES[None], abs(random(1, 1, 2)), np.array([2]), np.float32([0.5])]
SLICE = [random(5), *np.array([[1], [4]]), const([0]), np.array([1])]


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "victims"),
    [
        ("GRU", GRU, {"hidden_size": 5, "direction": "bidirectional"}, [4]),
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


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_the_integer_divisions_that_trap_have_defined_results(target, dtype):
    lowest = np.iinfo(dtype).min
    operands = [np.array([7, lowest, lowest], dtype), np.array([0, 0, -1], dtype)]
    assert_same(run_node(target, "Div", operands), [np.array([0, 0, lowest], dtype)])
    assert_same(run_node(target, "Mod", operands), [np.zeros(3, dtype)])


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
