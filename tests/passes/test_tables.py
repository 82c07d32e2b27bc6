"""A quantised activation becomes one table, with exactly the results of its nodes."""

import numpy as np
import pytest

from graphkiln.frontends.onnx.operators.quantisation import dequantize, quantize
from graphkiln.ops import Gather
from graphkiln.runtime.processor import runnable_cpus
from graphkiln.targets.cpu import prepare
from tests.graphs import agrees, module_of


def every_byte(dtype):
    return np.resize(np.arange(256, dtype=np.uint8), (3, 99)).view(dtype)


def restored(g, x, scale=0.05):
    return dequantize(g, x, g.constant(np.float32(scale)), g.constant(9, x.dtype))


def rounded(g, x, dtype, scale=0.05):
    return quantize(g, x, g.constant(np.float32(scale)), g.constant(9, dtype))


def swish(g, codes):
    gate = rounded(g, g.apply("sigmoid", restored(g, codes)), codes.dtype, 0.01)
    return rounded(g, restored(g, codes) * restored(g, gate, 0.01), codes.dtype, 0.03)


def tables(build, *inputs):
    return sum(isinstance(node.op, Gather) for node in prepare(module_of(build, *inputs).graph).nodes)


@pytest.mark.parametrize("cpu", runnable_cpus())
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_two_roundings_become_one_table(cpu, dtype):
    assert tables(swish, every_byte(dtype)) == 1
    agrees(swish, every_byte(dtype), cpu=cpu)


@pytest.mark.parametrize(
    "between",
    [
        lambda g, a, b: a,
        lambda g, a, b: g.apply("tanh", a + b),
        lambda g, a, b: g.apply("tanh", a * np.arange(99, dtype=np.float32)),
    ],
    ids=["a change of scale", "two tensors", "a factor for each channel"],
)
def test_what_is_quick_or_has_other_inputs_is_computed(between):
    def build(g, a, b):
        return rounded(g, between(g, restored(g, a), restored(g, b)), a.dtype, 0.07)

    assert not tables(build, every_byte(np.uint8), every_byte(np.uint8))
