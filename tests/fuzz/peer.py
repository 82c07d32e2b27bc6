"""What one node gives, according to ONNX Runtime. For types that it lacks, it works on wider copies."""

import numpy as np
import onnx
from onnx import helper

from graphkiln.ir import DType
from tests.onnx_models import model, onnxruntime_session, tensor

OPSET = 23


class Rejected(Exception):
    """A step that was tried does not suit its operands."""


def need(condition):
    if not condition:
        raise Rejected


def is_float(dtype):
    return DType.of(dtype).is_float


def _wide_floats(dtype):
    """Narrow floats always go as float32, so that rounding them is one step that can be seen."""
    return DType.of(dtype).wide.numpy


def _plainest(dtype):
    return dtype if dtype.kind == "b" else np.dtype("float32" if is_float(dtype) else "int64")


class Peer:
    """`runs` holds the node's inputs for each run. `results` holds its outputs, perhaps in wider types."""

    def __init__(self, node, runs, constants):
        for widen in (_wide_floats, _plainest):
            self._widen = widen
            try:
                self._open(node, runs[0], constants)
                self.results = list(map(self.run, runs))
                self.dtypes = self._result_types(node, runs[0] | constants)
            except Exception:  # ONNX Runtime's errors have no common base
                continue
            return
        raise Rejected

    def run(self, feeds):
        return self._session.run(None, self._widened(feeds))

    def _widened(self, arrays):
        return {name: x.astype(self._widen(x.dtype)) for name, x in arrays.items()}

    def _open(self, node, feeds, constants):
        inputs = {name: tensor(self._widen(x.dtype), [None] * x.ndim) for name, x in feeds.items()}
        proto = model([node], inputs, list(node.output), self._widened(constants), OPSET)
        if node.op_type == "Cast":
            (to,) = proto.graph.node[0].attribute
            to.i = helper.np_dtype_to_tensor_dtype(self._widen(helper.tensor_dtype_to_np_dtype(to.i)))
        self._session = onnxruntime_session(proto)

    def _result_types(self, node, operands):
        """Where the types were changed, ONNX must say that the true ones are valid, and what they give."""
        if node.op_type != "Cast" and all(self._widen(x.dtype) == x.dtype for x in operands.values()):
            return [y.dtype for y in self.results[0]]
        if node.domain:
            return [operands[node.input[0]].dtype]
        types = {name: tensor(x.dtype, [None] * x.ndim) for name, x in operands.items()}
        schema = onnx.defs.get_schema(node.op_type, OPSET)
        inferred = onnx.shape_inference.infer_node_outputs(schema, node, types)
        return [helper.tensor_dtype_to_np_dtype(inferred[name].tensor_type.elem_type) for name in node.output]
