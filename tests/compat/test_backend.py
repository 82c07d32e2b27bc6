import hashlib
import unittest

import numpy as np
import onnx.backend.test
import pytest

from graphkiln import GraphkilnError
from graphkiln.compat import backend
from graphkiln.targets.cpu.toolchain import llvm
from scripts.operator_table import REASONS
from tests.onnx_models import node, parse


@pytest.fixture
def shared_machine_code(monkeypatch):
    """Many of ONNX's tests lead to the very same LLVM IR, and LLVM takes most of the time."""
    compile_text, objects = llvm.compile_text, {}

    def compile_once(text, machine, system):
        if (key := hashlib.sha256(f"{machine}{text}".encode()).digest()) not in objects:
            objects[key] = compile_text(text, machine, system)
        return objects[key]

    monkeypatch.setattr(llvm, "compile_text", compile_once)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("shared_machine_code")
def test_onnxs_own_runner_passes_every_node_test_but_the_known_misses():
    """As one test, since each process that loads them spends many seconds on their expected values."""
    runner = onnx.backend.test.BackendTest(backend, __name__)
    runner.exclude("bernoulli|^test_(adagrad|adam|gradient|momentum|nesterov)")  # random, or for training
    tests = unittest.defaultTestLoader.loadTestsFromTestCase(runner.test_cases["OnnxBackendNodeModelTest"])
    result = tests.run(unittest.TestResult())
    missed = {
        test.id().split(".")[-1].removesuffix("_cpu"): why for test, why in result.failures + result.errors
    }
    assert not (new := missed.keys() - REASONS.keys()), "\n".join(f"{name}: {missed[name]}" for name in new)
    assert result.testsRun - len(result.skipped) > 2000


def test_inputs_go_by_position_or_by_name():
    prepared = backend.prepare(
        parse("(float[n] a, float[n] b) => (float[n] y) { y = Sub(a, b) }"), target="ref"
    )
    assert prepared.run([[3], [1]])[0] == prepared.run({"b": [1], "a": [3]})["y"] == 2
    with pytest.raises(GraphkilnError, match="3 inputs"):
        prepared.run([[1], [2], [3]])


def test_a_node_runs_alone():
    assert backend.run_node(node("Add", "a a", "y"), [np.arange(3)] * 2)[0].tolist() == [0, 2, 4]


def test_only_the_cpu_is_compatible():
    proto = parse("(float[n] x) => (float[n] y) { y = Neg(x) }")
    assert [backend.is_compatible(proto, device) for device in ("CPU", "CUDA")] == [True, False]
