"""What one node gives, according to ONNX Runtime. For types that it lacks, it works on wider copies."""

import numpy as np
import onnx
from onnx import helper

from graphkiln.ir import DType
from tests.onnx_models import model, onnxruntime_session, tensor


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
    """Runs a node on inputs of these types, with these constants. `dtypes` are those of its true results."""

    def __init__(self, node, opset, inputs, constants):
        self._node, self._opset, self._inputs, self._constants = node, opset, inputs, constants
        for widen in (_wide_floats, _plainest):
            self._widen = widen
            try:
                self._open()
                self.dtypes = self._result_types()
            except Exception:  # ONNX Runtime's errors have no common base
                continue
            return
        raise Rejected

    def run(self, feeds):
        """The results, perhaps in wider types."""
        widened = {name: np.asarray(x, self._fed_types[name]) for name, x in feeds.items()}
        try:
            return self._session.run(None, widened)
        except Exception:
            raise Rejected from None

    def _open(self):
        self._fed_types = {name: self._widen(x.dtype) for name, x in self._inputs.items()}
        inputs = {
            name: tensor(self._fed_types[name], x.shape and [None] * x.rank)
            for name, x in self._inputs.items()
        }
        constants = {name: x.astype(self._widen(x.dtype)) for name, x in self._constants.items()}
        proto = model([self._node], inputs, list(self._node.output), constants, self._opset)
        if self._node.op_type == "Cast":
            (to,) = proto.graph.node[0].attribute
            to.i = helper.np_dtype_to_tensor_dtype(self._widen(helper.tensor_dtype_to_np_dtype(to.i)))
        self._session = onnxruntime_session(proto)

    def _result_types(self):
        """Where the types were changed, ONNX must say that the true ones are valid, and what they give."""
        node, feeds = self._node, {name: x.arrays[0] for name, x in self._inputs.items()}
        results, operands = self.run(feeds), feeds | self._constants
        if node.op_type != "Cast" and all(self._widen(x.dtype) == x.dtype for x in operands.values()):
            return [y.dtype for y in results]
        if node.domain:
            return [operands[node.input[0]].dtype]
        types = {name: tensor(x.dtype, [None] * x.ndim) for name, x in operands.items()}
        schema = onnx.defs.get_schema(node.op_type, self._opset)
        inferred = onnx.shape_inference.infer_node_outputs(schema, node, types)
        return [helper.tensor_dtype_to_np_dtype(inferred[name].tensor_type.elem_type) for name in node.output]
