import numpy as np
import pytest

from graphkiln.errors import InputError
from tests.onnx_models import check_node, random, run_node


@pytest.mark.parametrize("operator", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("last", [0, 1])
def test_ties_go_to_the_first_or_the_last(target, operator, last):
    x = random(3, 40, 2, dtype=np.int32)
    check_node(target, operator, [x], axis=1, keepdims=0, select_last_index=last, dynamic=True)


def test_nan_is_an_extreme(target):
    check_node(target, "ArgMax", [np.float32([1, np.nan, 3, np.nan])], np.int64([1]))


def test_an_empty_axis_has_no_extreme(target):
    with pytest.raises(InputError, match="empty"):
        run_node(target, "ArgMax", [random(0, 2)], dynamic=True)


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_is_stable_and_takes_k_from_the_run(target, largest):
    x = random(20, 3, dtype=np.int64)
    program = check_node(target, "TopK", [x, np.int64([6])], outputs=2, axis=0, largest=largest)
    assert program.run({"x0": x, "x1": [0]})["y0"].shape == (0, 3)
    for k in -1, 21:
        with pytest.raises(InputError, match=f"k .* {k}"):
            program.run({"x0": x, "x1": [k]})


def test_k_was_once_an_attribute(target):
    check_node(target, "TopK", [random(2, 5)], outputs=2, k=2, opset=9)
