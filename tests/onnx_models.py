"""Builds small ONNX models, and compares a target's results with expected arrays or with ONNX Runtime.

check_node(target, "Relu", [x], expected=np.maximum(x, 0))
check_node(target, "Squeeze", [x, const([0])], dynamic=True)  # no `expected`: ask ONNX Runtime
check(target, model([node("Neg", "x", "t"), node("Abs", "t", "y")], {"x": x}, ["y"]), {"x": x})
check(target, parse("(float[n] x) => (float[n] y) { y = Neg(x) }"), {"x": x}, [-x])
"""

import os
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

import graphkiln

OPSET = 21
IR_VERSION = 10
OTHER_OPSETS = {"ai.onnx.ml": 3, "com.microsoft": 1}


@dataclass
class const:
    """Marks an input of `node_model` as an initializer. Python floats become float32."""

    value: object
    dtype: object = None


def array(value, dtype=None):
    """As `np.asarray`, but Python floats become float32, and strings become objects."""
    result = np.asarray(value, dtype)
    if dtype is None and not hasattr(value, "dtype") and result.dtype == np.float64:
        return result.astype(np.float32)
    return result.astype(object) if result.dtype.kind == "U" else result


def random(*shape, dtype=np.float32, seed=0):
    """Normal floats or small integers, the same on every call."""
    rng = np.random.default_rng([seed, *shape])
    if np.dtype(dtype).kind in "iub":
        return np.asarray(rng.integers(-9 if np.dtype(dtype).kind == "i" else 0, 10, shape)).astype(dtype)
    return np.asarray(rng.standard_normal(shape)).astype(dtype)


def tensor(dtype, shape):
    """A declared type. An axis is a size, a name or None; a shape of None leaves the rank open."""
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def node(operator, inputs, outputs, **attributes):
    """Names come in a list, or in a string with spaces between. Arrays become tensor attributes."""
    inputs, outputs = (names.split() if isinstance(names, str) else names for names in (inputs, outputs))
    stored = {
        k: numpy_helper.from_array(v) if isinstance(v, np.ndarray) else v for k, v in attributes.items()
    }
    return helper.make_node(operator, inputs, outputs, **stored)


def graph(nodes, inputs, outputs, constants=None):
    """`inputs` maps names to declared types or to example arrays. `outputs` may be a list of names."""

    def declare(values):
        types = values if isinstance(values, dict) else dict.fromkeys(values, onnx.TypeProto())
        return [
            helper.make_value_info(name, t if isinstance(t, onnx.TypeProto) else tensor(t.dtype, t.shape))
            for name, t in types.items()
        ]

    initializers = [numpy_helper.from_array(array(v), name) for name, v in (constants or {}).items()]
    return helper.make_graph(nodes, "test", declare(inputs), declare(outputs), initializers)


def model(nodes, inputs, outputs, constants=None, opset=OPSET, functions=()):
    """`opset` is the default domain's version, or a dict of versions by domain."""
    versions = {"": OPSET} | {n.domain: OTHER_OPSETS.get(n.domain, 1) for n in nodes if n.domain}
    versions |= opset if isinstance(opset, dict) else {"": opset}
    return helper.make_model(
        graph(nodes, inputs, outputs, constants),
        opset_imports=[helper.make_opsetid(*entry) for entry in versions.items()],
        ir_version=IR_VERSION,
        functions=functions,
    )


def parse(text, opset=OPSET):
    """A model from a graph in ONNX's text syntax, starting at its inputs. Functions may follow it."""
    header = f'<ir_version: {IR_VERSION}, opset_import: ["": {opset}, "local": 1]>'
    return onnx.parser.parse_model(f"{header} test {text}")


def node_model(operator, inputs, *, outputs=1, opset=OPSET, dynamic=False, **attributes):
    """A model of one node, and the feeds for it. An input is an array, a `const`, or None if skipped.

    `outputs` is a count, or a list of names in which "" skips one. `dynamic` leaves every input size open.
    """
    names = ["" if value is None else f"x{i}" for i, value in enumerate(inputs)]
    given = {name: value for name, value in zip(names, inputs, strict=True) if name}
    constants = {name: array(v.value, v.dtype) for name, v in given.items() if isinstance(v, const)}
    feeds = {name: array(value) for name, value in given.items() if name not in constants}
    declared = {name: tensor(x.dtype, [None] * x.ndim if dynamic else x.shape) for name, x in feeds.items()}
    results = [f"y{i}" for i in range(outputs)] if isinstance(outputs, int) else outputs
    nodes = [node(operator, names, results, **attributes)]
    return model(nodes, declared, [name for name in results if name], constants, opset), feeds


def run(target, proto, feeds):
    """The outputs, as a list."""
    return list(graphkiln.compile(proto, target=target).run(feeds).values())


def run_node(target, operator, inputs, **options):
    return run(target, *node_model(operator, inputs, **options))


def onnxruntime_session(proto, *, optimised=False):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)  # under Wine, one of its warnings crashes it
    options = onnxruntime.SessionOptions()
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(proto.SerializeToString(), options)


def onnxruntime_outputs(proto, feeds):
    return onnxruntime_session(proto).run(None, feeds)


def assert_same(actual, expected, rtol=1e-4, atol=1e-5):
    """Shapes and types must match. Floats may differ within the tolerance; nothing else may."""
    if isinstance(expected, list):
        assert isinstance(actual, list)
        assert len(actual) == len(expected)
        for have, want in zip(actual, expected, strict=True):
            assert_same(have, want, rtol, atol)
    elif expected is None or isinstance(expected, dict):
        assert actual == expected
    else:
        expected = array(expected)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if "float" in expected.dtype.name:
            np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), rtol, atol)
        else:
            np.testing.assert_array_equal(actual, expected)


def check(target, proto, feeds, expected=None, *, rtol=1e-4, atol=1e-5):
    """`expected` is an array, a list with one for each output, or None for ONNX Runtime's results.

    Gives the program, for further runs or a look at its `fallbacks`.
    """
    expected = onnxruntime_outputs(proto, feeds) if expected is None else expected
    program = graphkiln.compile(proto, target=target)
    outputs = list(program.run(feeds).values())
    assert_same(outputs, list(expected) if isinstance(expected, list | tuple) else [expected], rtol, atol)
    return program


def check_node(target, operator, inputs, expected=None, *, rtol=1e-4, atol=1e-5, **options):
    """`check` for the model that `node_model` makes."""
    return check(target, *node_model(operator, inputs, **options), expected, rtol=rtol, atol=atol)
