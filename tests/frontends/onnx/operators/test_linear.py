import numpy as np
import pytest

from graphkiln.errors import ModelError
from tests.onnx_models import check_node, const, random, run_node


@pytest.mark.parametrize(("a", "b"), [((2, 1, 3, 4), (5, 4, 2)), ((4,), (2, 4, 3)), ((4,), (4,))])
def test_matmul_follows_numpy(target, a, b):
    check_node(target, "MatMul", [random(*a), random(*b)])


def test_gemm_transposes_scales_and_broadcasts(target):
    inputs = [random(4, 3), const(random(5, 4)), random(3, 1)]
    check_node(target, "Gemm", inputs, transA=1, transB=1, alpha=0.5, beta=-2.0, dynamic=True)


def test_gemm_ignores_an_addend_of_no_weight(target):
    a, b = random(2, 3), random(3, 2)
    check_node(target, "Gemm", [a, b, np.float32([np.nan])], a @ b, beta=0.0)


def test_an_addend_may_not_enlarge_the_product():
    with pytest.raises(ModelError, match="broadcast"):
        run_node("ref", "Gemm", [random(1, 3), random(3, 2), random(4, 2)])


def test_determinants_of_any_size_share_one_program(target):
    x = random(3, 5, 5, dtype=np.float64)
    x[1, :, 0] = x[2, 0, 0] = 0  # one is singular, and one needs a swap of rows
    program = check_node(target, "Det", [x], np.linalg.det(x), dynamic=True)
    assert program.run({"x0": [[[0.0, 2], [3, 0]]]})["y0"].tolist() == [-6]


def test_scaled_integers_are_rounded_once(target):
    one = np.ones((1, 1), np.int32)
    check_node(target, "Gemm", [one, one, one], one, alpha=0.5, beta=0.5)
