import numpy as np
import pytest

from tests.onnx_models import check_node, const


@pytest.mark.parametrize("operator", ["HannWindow", "HammingWindow", "BlackmanWindow"])
@pytest.mark.parametrize("periodic", [0, 1])
def test_windows(target, operator, periodic):
    check_node(target, operator, [np.int64(9)], periodic=periodic)


def test_the_hamming_window_has_new_coefficients_in_opset_29(target):
    check_node(target, "HammingWindow", [const(8)], np.hamming(8), periodic=0, output_datatype=11, opset=29)


@pytest.mark.parametrize(("bands", "length"), [(8, 16), (40, 512)])
def test_mel_filters(target, bands, length):
    check_node(target, "MelWeightMatrix", [*np.int64([bands, length, 16000]), *np.float32([20, 7600])])
