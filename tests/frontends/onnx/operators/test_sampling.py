import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from graphkiln.errors import ModelError
from tests.onnx_models import check, check_node, const, node_model, random, run_node

X = random(2, 3, 5, 4)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    ("padding", "align"), [("zeros", 0), ("border", 1), ("reflection", 0), ("reflection", 1)]
)
def test_grid_sample(target, mode, padding, align):
    grid = random(2, 6, 7, 2) * 1.5
    if (mode, padding) == ("cubic", "border"):
        grid = grid.clip(-1, 1)  # further out, engines differ
    check_node(
        target, "GridSample", [X, grid], mode=mode, padding_mode=padding, align_corners=align, dynamic=True
    )


def test_grid_sample_of_a_volume(target):
    check_node(target, "GridSample", [random(1, 2, 3, 4, 5), random(1, 2, 3, 2, 3)])


def test_a_sample_over_too_many_axes_is_refused():
    with pytest.raises(ModelError, match="over the limit"):
        run_node("ref", "GridSample", [random(*[1] * 14), random(*[1] * 13, 12)], mode="cubic")


def test_positions_that_are_not_finite_read_nothing(target):
    grid = np.float32([np.inf, 0, -1e30, 0]).reshape(1, 1, 2, 2)
    check_node(target, "GridSample", [X[:1], grid], np.zeros((1, 3, 1, 2), np.float32))


@pytest.mark.parametrize(("size", "align"), [([2, 1, 3, 4], 0), ([2, 1, 3, 2, 4], 1)])
def test_affine_grid(target, size, align):
    check_node(
        target, "AffineGrid", [random(2, len(size) - 2, len(size) - 1), np.int64(size)], align_corners=align
    )


def test_deformable_convolution(target):
    x, weights = random(2, 4, 5, 4), const(random(6, 2, 2, 3))
    inputs = [x, weights, random(2, 24, 3, 3), const(random(6)), random(2, 12, 3, 3)]
    attributes = {"group": 2, "offset_group": 2, "strides": [2, 1], "pads": [1, 1, 1, 0]}
    proto, feeds = node_model("DeformConv", inputs, dynamic=True, **attributes)
    check(target, proto, feeds, ReferenceEvaluator(proto).run(None, feeds))
