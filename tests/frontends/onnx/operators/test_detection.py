import numpy as np
import pytest

from graphkiln.errors import InputError, ModelError
from tests.onnx_models import check_node, const, random, run_node

X = random(2, 3, 9, 11)
ROIS = np.float32([[1.3, 2.1, 17, 12.4], [-9, -5, 30, 8], [4, 4, 4.3, 4.2], [40, 40, 50, 50], [0, 0, 20, 16]])
IMAGES = np.int64([0, 1, 1, 0, 1])
BINS = {"output_height": 2, "output_width": 3}


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize(("opset", "sampling_ratio"), [(10, 2), (16, 0)])
def test_roi_align(target, mode, opset, sampling_ratio):
    attributes = {"mode": mode, "sampling_ratio": sampling_ratio, "spatial_scale": 0.5, **BINS}
    program = check_node(target, "RoiAlign", [X, ROIS, IMAGES], opset=opset, dynamic=True, **attributes)
    assert program.run({"x0": X, "x1": ROIS[:0], "x2": IMAGES[:0]})["y0"].shape == (0, 3, 2, 3)


def test_roi_align_of_float16(target):
    x, rois = X.astype(np.float16), ROIS.astype(np.float16)
    (expected,) = run_node("ref", "RoiAlign", [x.astype(np.float32), rois.astype(np.float32), IMAGES], **BINS)
    check_node(target, "RoiAlign", [x, rois, IMAGES], expected.astype(np.float16), rtol=1e-3, **BINS)


@pytest.mark.parametrize("image", [-1, 2])
def test_a_batch_index_out_of_range_stops_the_run(target, image):
    with pytest.raises(InputError, match=f"batch index {image}"):
        run_node(target, "RoiAlign", [X, ROIS[:1], np.int64([image])])


@pytest.mark.parametrize("corner", [np.nan, np.inf, 1e30])
def test_a_wild_box_is_empty_or_refused(target, corner):
    inputs = [X, np.float32([[0, 0, corner, 5]]), IMAGES[:1]]
    check_node(target, "RoiAlign", inputs, np.zeros((1, 3, 1, 1), np.float32), sampling_ratio=2)
    with pytest.raises(InputError, match="box 0"):
        run_node(target, "RoiAlign", inputs)


@pytest.mark.parametrize(
    "attributes", [{"mode": "median"}, {"coordinate_transformation_mode": "corner"}, {"output_height": 0}]
)
def test_bad_attributes_are_named(attributes):
    with pytest.raises(ModelError, match=min(attributes)):
        run_node("ref", "RoiAlign", [X, ROIS, IMAGES], **attributes)


def test_max_roi_pool(target):
    rois = np.column_stack([IMAGES, ROIS]).astype(np.float32)
    check_node(target, "MaxRoiPool", [X, rois], pooled_shape=[2, 3], spatial_scale=0.5, dynamic=True)


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize(
    "settings", [[], [const([100]), const([0.2])], [np.int64([4]), np.float32([0.1]), np.float32([1])]]
)
def test_non_max_suppression(target, centred, settings):
    inputs = [abs(random(2, 60, 4)), random(2, 3, 60).round(1), *settings]
    check_node(target, "NonMaxSuppression", inputs, center_point_box=centred, dynamic=True)


def test_scores_and_boxes_that_are_not_finite(target):
    boxes = np.float32(
        [[[0, 0, 1, 1], [0, 0, np.nan, 1], [0, 0, 1, 1], [5, 5, 6, 6], [0, 0, np.inf, np.inf]]]
    )
    inputs = [boxes, np.float32([[[np.nan, 3, 2, -np.inf, 1]]]), const([2**62]), const([0.5])]
    check_node(target, "NonMaxSuppression", inputs, np.int64([[0, 0, box] for box in (1, 2, 4, 3)]))
