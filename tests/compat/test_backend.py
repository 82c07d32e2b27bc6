import unittest

import numpy as np
import onnx.backend.test
import pytest

from graphkiln import GraphkilnError
from graphkiln.compat import backend
from tests.onnx_models import node, parse


@pytest.mark.filterwarnings("ignore")
def test_onnxs_own_runner_passes():
    runner = onnx.backend.test.BackendTest(backend, __name__)
    runner.include(
        r"^test_(gru_defaults|eyelike_with_dtype|roialign_aligned_true|concat_2d_axis_1|sequence_insert_at_back)_cpu$"
    )
    result = runner.test_suite.run(unittest.TestResult())
    assert result.failures + result.errors == []
    assert result.testsRun - len(result.skipped) == 5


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
