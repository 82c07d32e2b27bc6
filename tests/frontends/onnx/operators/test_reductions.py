import numpy as np
import pytest

from tests.onnx_models import check_node, const, random

KINDS = ["Sum", "Prod", "Max", "Min", "Mean", "SumSquare", "L1", "L2", "LogSum", "LogSumExp"]


@pytest.mark.parametrize("kind", KINDS)
def test_reductions_over_separate_axes(target, kind):
    check_node(target, f"Reduce{kind}", [abs(random(2, 3, 4)), const([0, -1])], keepdims=0, dynamic=True)


def test_axes_come_from_an_attribute_or_from_a_run(target):
    x = random(2, 3, 4)
    check_node(target, "ReduceMean", [x], x.mean(1, keepdims=True), opset=11, axes=[1])
    check_node(target, "ReduceSum", [x, np.int64([2])], x.sum(2, keepdims=True))


def test_no_axes_means_all_or_none(target):
    x = random(2, 3)
    check_node(target, "ReduceSumSquare", [x], (x * x).sum(keepdims=True))
    check_node(target, "ReduceSumSquare", [x], x * x, noop_with_empty_axes=1)


def test_log_sum_exp_survives_large_and_infinite_terms(target):
    x = np.float32([[1000, 1000], [-np.inf, -np.inf], [np.inf, 0]])
    check_node(target, "ReduceLogSumExp", [x, const([1])], np.logaddexp.reduce(x, 1, keepdims=True))


def test_the_norm_of_integers_does_not_overflow(target):
    check_node(target, "ReduceL2", [np.int32([300_000, 400_000])], np.int32([500_000]))


@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (1, 0), (1, 1)])
def test_running_sums(target, exclusive, reverse):
    check_node(
        target, "CumSum", [random(3, 4), const(-2)], exclusive=exclusive, reverse=reverse, dynamic=True
    )


def test_an_exclusive_product_starts_at_one(target):
    check_node(target, "CumProd", [np.int64([2, 0, 5]), const(0)], np.int64([1, 2, 0]), exclusive=1, opset=26)


def test_early_prefixes_do_not_underflow_beside_a_large_term(target):
    x = np.float32([[-np.inf, -500, -501, 500], [0, np.inf, 1, np.nan]])
    with np.errstate(invalid="ignore"):
        expected = np.logaddexp.accumulate(x, 1)
    check_node(target, "LogCumSumExp", [x], expected, axis=1, opset=29, dynamic=True)


def test_a_mean_of_integers_does_not_overflow(target):
    check_node(target, "ReduceMean", [np.int32([2**31 - 1, 2**31 - 3])], np.int32([2**31 - 2]))
