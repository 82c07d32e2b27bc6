import numpy as np
import pytest

import graphkiln
from graphkiln.errors import InputError
from tests.onnx_models import assert_same, check_node, const, node_model, random


def as_parts(z):
    return np.stack([z.real, z.imag], -1).astype(np.float32)


def as_complex(x):
    return x.astype(float) @ [1, 1j]


@pytest.mark.parametrize("length", [1, 12, 67, 400, 2 * 67])
def test_known_lengths_small_prime_and_composite(target, length):
    x = random(2, length, 2)
    check_node(target, "DFT", [x], as_parts(np.fft.fft(as_complex(x))), atol=1e-4)


def test_one_program_serves_every_length_in_n_log_n_steps(target):
    proto, _ = node_model("DFT", [random(1, 4, 2)], dynamic=True, inverse=1)
    program = graphkiln.compile(proto, target=target)
    for length in 1, 2, 7, 64, 50_021:
        x = random(1, length, 2)
        assert_same(program.run({"x0": x})["y0"], as_parts(np.fft.ifft(as_complex(x))), atol=1e-6)
    with pytest.raises(InputError, match="positive"):
        program.run({"x0": random(1, 0, 2)})


@pytest.mark.parametrize("length", [5, 10])
def test_one_sided_transforms_crop_or_pad(target, length):
    x, z = random(7, 3, 1), random(4, 3, 2)
    forward, back = np.fft.rfft(x[..., 0], length, 0), np.fft.irfft(as_complex(z), length, 0)
    check_node(target, "DFT", [x, const(length)], as_parts(forward), onesided=1, axis=0, opset=17)
    check_node(
        target, "DFT", [z, const(length), const(0)], np.float32(back[..., None]), onesided=1, inverse=1
    )


@pytest.mark.parametrize(("window", "length"), [(const(random(16)), None), (None, np.int64(10))])
def test_short_time_transform(target, window, length):
    check_node(target, "STFT", [random(2, 50, 1), const(7), window, length], dynamic=True, atol=1e-4)


@pytest.mark.parametrize(("dtype", "error"), [(np.float32, 2e-5), (np.float64, 1e-13)])
def test_open_lengths_that_are_powers_of_two(target, dtype, error):
    program = graphkiln.compile(
        node_model("DFT", [random(1, 4, 2, dtype=dtype)], dynamic=True)[0], target=target
    )
    for length in 2 ** np.arange(10):
        x = random(3, length, 2, dtype=dtype)
        np.testing.assert_allclose(
            as_complex(program.run({"x0": x})["y0"]), np.fft.fft(as_complex(x)), 0, error
        )
