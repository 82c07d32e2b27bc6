"""`install()`, `graphkiln exec`, and how much of the original's interface there is."""

import inspect
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphkiln
import graphkiln.compat.onnxruntime as ours
from tests.onnx_models import model, node, random, tensor

LEFT_OUT = {
    "sparse tensors": "SparseTensor OrtSparseFormat as_sparse_tensor ort_value_from_sparse_tensor",
    "LoRA's weights can be given as inputs": "AdapterFormat LoraAdapter",
    "`graphkiln compile` does that job": """ModelCompiler OrtCompileApiFlags OrtExternalInitializerInfo
        ModelPackage ModelPackageComponentContext ModelPackageContext ModelPackageOptions
        ModelPackageWriteMode OrtEpContextData OrtEpContextDataBuffer set_ep_context_data_read_func
        clear_ep_context_data_read_func""",
    "there is one provider": """OrtEpAssignedNode OrtEpAssignedSubgraph OrtEpDevice get_ep_devices
        OrtExecutionProviderDevicePolicy register_execution_provider_library get_input_epdevices
        unregister_execution_provider_library get_provider_graph_assignment_info set_ep_dynamic_options
        add_provider_for_devices set_provider_selection_policy set_provider_selection_policy_delegate""",
    "there is one device": """OrtDeviceMemoryType OrtDeviceVendorId OrtHardwareDevice OrtHardwareDeviceType
        OrtMemoryInfoDeviceType OrtSyncStream create_v2 device_mem_type device_vendor_id cuda_version
        release_captured_graph get_tuning_results set_tuning_results""",
    "there is no arena to set up": """arena_extend_strategy initial_chunk_size_bytes max_mem
        initial_growth_chunk_size_bytes max_dead_bytes_per_chunk max_power_of_two_extend_bytes""",
    "a compilation cannot be cancelled": "set_load_cancellation_flag",
    "for its own Python layer": "SessionIOBinding run_with_ortvaluevector",
    "left over from its import": "import_capi_exception package_name version",
}


def names(owner):
    found = {name: getattr(owner, name) for name in dir(owner) if not name.startswith("_")}
    return {name for name, value in found.items() if not inspect.ismodule(value)}


def test_only_the_listed_names_are_missing(theirs):
    missing = names(theirs) - names(ours)
    for name in names(theirs) & names(ours):
        original, own = getattr(theirs, name), getattr(ours, name)
        if inspect.isclass(original):
            fields = {*getattr(own, "__annotations__", ()), *getattr(own, "__members__", ())}
            is_enumeration = hasattr(original, "__members__")
            missing |= (
                (set(original.__members__) if is_enumeration else names(original)) - names(own) - fields
            )
    assert missing <= set(" ".join(LEFT_OUT.values()).split())
    assert set(ours.__all__) - {"install"} <= names(theirs)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("PYTHONPATH", str(Path(graphkiln.__file__).parents[1]), prepend=os.pathsep)
    sides = {"x": tensor("f", ["n", 32])}, {"y": tensor("f", ["n", 8])}
    onnx.save(model([node("MatMul", "x w", "y")], *sides, {"w": random(32, 8)}), "m.onnx")


def python(*arguments, status=0):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


INSTALL = "import graphkiln.compat.onnxruntime as ours; ours.install()\n"
CLIENT = """
import importlib.metadata, importlib.util
assert importlib.util.find_spec("onnxruntime") and importlib.metadata.version("onnxruntime")
import numpy as np, graphkiln, onnxruntime
from onnxruntime.capi import _pybind_state
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
assert InvalidArgument is graphkiln.InputError and _pybind_state.OrtValue is onnxruntime.OrtValue
onnxruntime.disable_telemetry_events()
session = onnxruntime.InferenceSession("m.onnx")
print(type(session).__module__, session._model_path, session.run(None, {"x": np.ones((2, 32), "f")})[0].shape)
"""
SERVED = "graphkiln.compat.onnxruntime._session m.onnx (2, 8)\n"
TOOLS = """
from onnxruntime import quantization
from onnxruntime.quantization.matmul_bnb4_quantizer import quantize_matmul_bnb4
import onnxruntime.transformers.fusion_options
assert quantization.__name__ == "onnxruntime.quantization" and callable(quantize_matmul_bnb4)
quantization.quantize_dynamic("m.onnx", "q.onnx")
"""


@pytest.mark.parametrize("before", ["", "import onnxruntime\n"], ids=["first", "after the original"])
def test_install_serves_clients_and_keeps_the_originals_tools(theirs, before):
    assert python("-c", before + INSTALL + CLIENT + TOOLS).startswith(SERVED)
    assert "MatMulInteger" in {x.op_type for x in onnx.load("q.onnx").graph.node}


@pytest.mark.skipif(sys.platform == "win32", reason="makes links")
@pytest.mark.parametrize("way", ["install", "exec"])
def test_clients_are_served_where_the_original_is_absent(tmp_path, monkeypatch, way):
    (packages := tmp_path / "packages").mkdir()
    for entry in Path(np.__file__).parents[1].iterdir():
        if not entry.name.startswith("onnxruntime"):
            (packages / entry.name).symlink_to(entry)
    monkeypatch.setenv("PYTHONPATH", str(packages), prepend=os.pathsep)
    script = f"""{CLIENT}
assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__
assert not importlib.util.find_spec("onnxruntime.quantization")
from onnxruntime.transformers.io_binding_helper import TypeHelper
assert TypeHelper.ort_type_to_numpy_type("tensor(float)") is np.float32
"""
    if way == "install":
        assert python("-S", "-c", INSTALL + script) == SERVED
    else:
        assert python("-m", "graphkiln", "exec", "--", sys.executable, "-S", "-c", script) == SERVED


def test_exec_runs_a_program_and_its_children_unchanged():
    Path("child.py").write_text(CLIENT)
    parent = (
        "import subprocess, sys; subprocess.run([sys.executable, 'child.py']); print(sys.argv[1:]); exit(7)"
    )
    printed = python("-m", "graphkiln", "exec", sys.executable, "-c", parent, "--cpu", "$a b", status=7)
    assert printed == f"{SERVED}['--cpu', '$a b']\n"


def test_exec_names_a_missing_command():
    assert "cannot run no-such-command" in python(
        "-m", "graphkiln", "exec", "--", "no-such-command", status=1
    )


def test_the_adapter_is_not_taken_for_a_second_opinion():
    script = INSTALL + "from graphkiln.cli import main; main('verify m.onnx --against onnxruntime'.split())"
    assert "needs the real one" in python("-c", script, status=1)
