import numpy as np
import pytest

import graphkiln
from graphkiln.errors import InputError, ModelError
from tests.onnx_models import check_node, const, node_model, random, run_node

X = random(1, 2, 10, 6)
SCALES = const([1.0, 1.0, 0.7, 2.5])
TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_coordinate_transforms(target, transform):
    inputs = [X, None, const([1.0, 1.0, 0.15, 1.75])]
    check_node(
        target, "Resize", inputs, mode="linear", coordinate_transformation_mode=transform, dynamic=True
    )


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
def test_nearest_breaks_ties_as_asked(target, rounding):
    check_node(target, "Resize", [X, None, None, const([5, 12])], axes=[2, 3], nearest_mode=rounding)


def test_a_scale_that_float32_cannot_hold_still_lands_on_whole_pixels(target):
    x = np.arange(5, dtype=np.float32)
    check_node(target, "Resize", [x, None, const([0.6])], np.float32([0, 2, 3]), nearest_mode="floor")


@pytest.mark.parametrize("scale", [3.0, 2.09])
def test_a_size_that_is_a_multiple_need_not_mean_plain_repeats(target, scale):
    attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    check_node(target, "Resize", [X, None, const([scale])], axes=[2], **attributes)


@pytest.mark.parametrize(
    "attributes",
    [
        {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
        {"mode": "cubic", "antialias": 1},
        {"mode": "linear", "antialias": 1, "exclude_outside": 1},
    ],
)
def test_filters(target, attributes):
    check_node(target, "Resize", [X, None, SCALES], dynamic=True, **attributes)


@pytest.mark.parametrize("policy", ["stretch", "not_larger", "not_smaller"])
def test_sizes_from_the_run(target, policy):
    inputs = [X, None, None, np.int64([9, 5])]
    check_node(target, "Resize", inputs, axes=[3, 2], mode="linear", keep_aspect_ratio_policy=policy)


def test_a_crop_may_leave_the_image(target):
    inputs = [X, np.float32([0.2, -0.3, 1.4, 0.8]), None, const([4, 5])]
    attributes = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
    check_node(target, "Resize", inputs, axes=[2, 3], mode="linear", **attributes)


@pytest.mark.parametrize(("operator", "opset", "scale"), [("Resize", 10, 0.6), ("Upsample", 9, 1.5)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_early_opsets(target, operator, opset, scale, mode):
    check_node(target, operator, [X, const([1.0, 1.0, scale, 2.0])], opset=opset, mode=mode)


def test_scales_were_once_attributes(target):
    check_node(target, "Upsample", [X], X.repeat(2, 2), opset=1, height_scale=2.0, width_scale=1.0)


def test_integers_are_rounded_and_saturated(target):
    x = np.uint8([0, 0, 255, 255])
    (exact,) = run_node("ref", "Resize", [x.astype(np.float32), None, const([3.0])], mode="cubic")
    check_node(
        target, "Resize", [x, None, const([3.0])], exact.round().clip(0, 255).astype(np.uint8), mode="cubic"
    )


def test_a_plain_scale_keeps_the_size_a_formula():
    proto, _ = node_model("Resize", [X, None, const([1.0, 1.0, 2.0, 1.0])], dynamic=True)
    program = graphkiln.compile(proto, target="ref")
    batch, channels, height, width = program.inputs["x0"].shape
    assert program.outputs["y0"].shape == (batch, channels, f"2*{height}", width)


@pytest.mark.parametrize("scale", [0, -1, np.nan])
def test_scales_must_be_positive(target, scale):
    with pytest.raises(InputError, match="positive"):
        run_node(target, "Resize", [random(4), None, np.float32([scale])])


def test_scales_and_sizes_exclude_each_other():
    with pytest.raises(ModelError, match="exactly one"):
        run_node("ref", "Resize", [X, None, SCALES, const(X.shape)])


@pytest.mark.parametrize("scale", [0.4, 0.75, 2.0])
def test_antialiasing_keeps_a_nan_within_the_filter(target, scale):
    x = random(1, 1, 20, 20)
    x[0, 0, 9, 10] = x[0, 0, 0, 3] = np.nan
    check_node(target, "Resize", [x, None, const([1, 1, scale, scale])], mode="linear", antialias=1)
