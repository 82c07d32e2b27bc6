"""`OrtValue` and `IOBinding`."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import graphkiln.compat.onnxruntime as ours
from graphkiln import InputError
from tests.onnx_models import assert_same, parse, random
from tests.runtime.test_stream import grouped, grouped_model, rows, token

CELL = parse("""(float[n, 3] x, float[n, 3] state) => (float[n, 3] y, float[n, 3] next) {
    y = Neg(state) next = Add(x, state) }""").SerializeToString()
X = random(2, 3)


def test_a_value_shares_its_arrays_memory(ort):
    value = ort.OrtValue.ortvalue_from_numpy(array := X.copy())
    facts = value.shape(), value.data_type(), value.element_type(), value.tensor_size_in_bytes()
    assert facts == ([2, 3], "tensor(float)", onnx.TensorProto.FLOAT, 24)
    assert (value.device_name(), value.is_tensor(), value.has_value()) == ("cpu", True, True)
    assert value.data_ptr() == array.ctypes.data == np.from_dlpack(value).ctypes.data
    assert ort.OrtValue.from_dlpack(array).data_ptr() == array.ctypes.data
    value.update_inplace(-X)
    assert_same(array, -X)
    other = ort.OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32)
    other.update_inplace(value)
    assert_same(other.numpy(), -X)


def test_bits_may_be_read_as_another_type():
    bits = X.astype(ml_dtypes.bfloat16).view(np.uint16)
    value = ours.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
    assert (value.data_type(), value.data_ptr()) == ("tensor(bfloat16)", bits.ctypes.data)


def test_a_run_on_values(ort):
    session, value = ort.InferenceSession(CELL), ort.OrtValue.ortvalue_from_numpy(X)
    results = session.run_with_ort_values(["next", "y"], {"x": value, "state": value})
    assert_same([result.numpy() for result in results], [2 * X, -X])
    assert_same(session.run(["y"], {"x": X, "state": results[0]}), [-2 * X])


def test_a_binding_reads_and_writes_in_the_callers_memory(ort):
    session, x, y = ort.InferenceSession(CELL), X.copy(), np.zeros_like(X)
    binding = session.io_binding()
    binding.bind_input("state", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_cpu_input("x", X)
    binding.bind_output("next")
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    for _ in range(2):
        x += 1
        session.run_with_iobinding(binding)
        assert_same([y, *binding.copy_outputs_to_cpu()], [-x, X + x, -x])
    assert binding.get_outputs()[1].data_ptr() == y.ctypes.data
    binding.clear_binding_outputs()
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert len(binding.get_outputs()) == 1


def test_state_may_be_bound_as_both_input_and_output():
    session, state = ours.InferenceSession(CELL), ours.OrtValue.ortvalue_from_numpy(np.zeros_like(X))
    binding = ours.IOBinding(session)
    binding.bind_cpu_input("x", X)
    binding.bind_ortvalue_input("state", state)
    binding.bind_ortvalue_output("next", state)
    binding.bind_output("y")
    for _ in range(3):
        session.run_with_iobinding(binding)
    assert_same([state.numpy(), binding.get_outputs()[1].numpy()], [3 * X, -2 * X])


def test_a_shared_cache_gains_its_rows_in_place():
    session, cache = ours.InferenceSession(grouped_model().SerializeToString()), {}
    binding = session.io_binding()
    for seed, name in enumerate(["keys", "values"]):
        array = cache[name] = rows(9, seed)
        binding.bind_input(name, "cpu", 0, np.float32, array.shape, array.ctypes.data)
        binding.bind_output(f"new_{name}", "cpu", 0, np.float32, array.shape, array.ctypes.data)
    binding.bind_output("y")
    for length in (3, 4):
        expected = grouped("ref").run(token([length] * 2, length) | cache)
        for name, array in token([length] * 2, length).items():
            binding.bind_cpu_input(name, array)
        session.run_with_iobinding(binding)
        assert_same(binding.get_outputs()[2].numpy(), expected["y"])
        assert_same(cache["keys"][:, :, :length], expected["new_keys"][:, :, :length])
    assert np.array_equal(cache["keys"][:, :, 4:], rows(9)[:, :, 4:])  # a copy would have cleared them


def run_with_output(array, state=X):
    binding = (session := ours.InferenceSession(CELL)).io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_cpu_input("state", state)
    binding.bind_ortvalue_output("y", ours.OrtValue.ortvalue_from_numpy(array))
    session.run_with_iobinding(binding)


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda b: b.bind_cpu_input("z", X), "unknown input 'z'"),
        (lambda b: b.bind_output("z"), "unknown output 'z'"),
        (lambda b: b.bind_output("y", "cuda"), "no device 'cuda'"),
        (lambda b: b.bind_input("x", "cpu", 0, np.float32, [2, 3], 0), "cannot bind 'x': 0 is not"),
        (lambda b: b.bind_input("x", "cpu", 0, np.float32, [-2, 3], X.ctypes.data), "negative"),
        (lambda b: b.bind_input("x", "cpu", 0, object, [2], X.ctypes.data), "strings"),
        (lambda b: b.bind_output("y", buffer_ptr=X.ctypes.data), "neither a NumPy type"),
        (lambda b: b.bind_ortvalue_input("x", X), "takes an OrtValue"),
        (lambda b: ours.InferenceSession(CELL).run_with_iobinding(b), "another session"),
        (lambda b: run_with_output(np.zeros((1, 3), "f")), r"shape \[1, 3\] for 'y'"),
        (lambda b: run_with_output(np.zeros((2, 3))), "float32.* for 'y'"),
        (lambda b: run_with_output((x := X.copy())[:1], x), r"bound float32\[1, 3\]"),
        (lambda b: ours.OrtValue.from_dlpack([1]), "__dlpack__"),
        (lambda b: ours.OrtValue.ortvalue_from_numpy(X).update_inplace(X[0]), "does not fill"),
    ],
)
def test_slips_are_explained(slip, message):
    with pytest.raises(InputError, match=message):
        slip(ours.InferenceSession(CELL).io_binding())


@pytest.mark.parametrize(("shape", "message"), [(3, "list of sizes"), ([2**40, 2**20], "out of memory")])
def test_a_value_of_an_impossible_shape_is_refused(shape, message):
    with pytest.raises(InputError, match=message):
        ours.OrtValue.ortvalue_from_shape_and_type(shape, np.float32)


def test_a_value_of_numpys_strings_has_onnxs_type():
    assert ours.OrtValue.ortvalue_from_numpy(np.array(["a"])).data_type() == "tensor(string)"
