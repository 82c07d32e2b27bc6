import numpy as np
import pytest

from graphkiln.errors import ModelError
from tests.onnx_models import check_node, const, random, run_node


@pytest.mark.parametrize("operator", ["Sub", "Greater", "GreaterOrEqual", "Less", "Max", "Mean", "Sum"])
def test_operands_broadcast_and_keep_their_order(target, operator):
    check_node(target, operator, [random(2, 1, 4), random(3, 1)])


def test_old_opsets_align_the_second_operand_at_an_axis(target):
    a, b = random(2, 3, 4, 5), random(3, 4)
    check_node(target, "Mul", [a, b], a * b[..., None], opset=6, broadcast=1, axis=1)


@pytest.mark.parametrize(
    ("base", "exponent", "expected"),
    [
        (np.int32([2, 9]), np.float32([3, 0.5]), np.int32([8, 3])),
        (np.float16([2, -2]), np.int64([-1, 3]), np.float16([0.5, -8])),
        (np.int64([3]), np.int32([39]), np.int64([3**39])),
    ],
)
def test_a_power_has_the_type_of_its_base(target, base, exponent, expected):
    check_node(target, "Pow", [base, exponent], expected)


def test_the_mean_of_float16_does_not_overflow(target):
    x = np.float16([60000])
    check_node(target, "Mean", [x, x, x], x)


@pytest.mark.parametrize(("negative", "positive"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_infinities_are_told_apart(target, negative, positive):
    x, expected = np.float32([-np.inf, np.inf, np.nan, 1]), np.array([negative, positive, 0, 0], bool)
    check_node(target, "IsInf", [x], expected, detect_negative=negative, detect_positive=positive)


def test_clip_takes_either_bound_alone_and_lets_the_upper_one_win(target):
    x = np.float32([-2, 0, np.nan, 2])
    check_node(target, "Clip", [x, None, const(1.0)], np.float32([-2, 0, np.nan, 1]))
    check_node(target, "Clip", [x, const(1.0), const(-1.0)], np.float32([-1, -1, np.nan, -1]))
    check_node(target, "Clip", [x], np.float32([0, 0, np.nan, 2]), opset=6, min=0.0)


def test_an_unknown_shift_direction_is_refused():
    with pytest.raises(ModelError, match="direction"):
        run_node("ref", "BitShift", [np.uint8([1]), np.uint8([1])], direction="UP")


@pytest.mark.filterwarnings("error")
def test_a_result_that_overflows_a_narrow_type_gives_no_warning(target):
    x = np.full((1, 2), 6e4, np.float16)
    check_node(target, "MatMul", [x, np.ones((2, 1), np.float16)], np.full((1, 1), np.inf, np.float16))
