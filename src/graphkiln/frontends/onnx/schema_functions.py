"""The function bodies that ONNX gives for some operators, which stand in where there is no importer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import defs, helper, numpy_helper

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.support import KNOWN_OPSETS
from graphkiln.frontends.onnx.syntax import Body, Call, Parser
from graphkiln.frontends.onnx.tensors import TensorReader
from graphkiln.ir import Value


def function_body(
    schema: defs.OpSchema, call: Call, inputs: Sequence[Value | None], attributes: Mapping[str, Any]
) -> Body:
    if unknown := attributes.keys() - schema.attributes.keys():
        raise ModelError(f"it has no attribute {min(unknown)!r} in opset {call.opset}")
    if missing := [name for name, a in schema.attributes.items() if a.required and name not in attributes]:
        raise ModelError(f"attribute {missing[0]!r} is missing")
    function = onnx.FunctionProto.FromString(_serialised(schema, call, inputs, attributes))
    if not function.node:
        raise ModelError("the operator is not defined for these inputs and attributes")
    # A body may not compute the outputs that the node skips, so one that it does compute stands in for them.
    stand_in = function.output[call.wanted.index(True)]
    pairs = zip(function.output, call.wanted, strict=False)
    function.output[:] = [name if wanted else stand_in for name, wanted in pairs]
    parser = Parser(TensorReader(), KNOWN_OPSETS | {call.domain: call.opset})
    body = parser.function(function)
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    body.defaults = parser.attributes(default for default in defaults if default.type)
    return body


def _serialised(
    schema: Any, call: Call, inputs: Sequence[Value | None], attributes: Mapping[str, Any]
) -> bytes:
    if schema.has_function:
        return schema.get_function_with_opset_version(_version(schema.function_opset_versions, call))
    node = helper.make_node(call.operator, call.inputs, call.outputs, domain=call.domain)
    for name, value in attributes.items():
        stored = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        kind = int(schema.attributes[name].type)
        node.attribute.append(helper.make_attribute(name, stored, attr_type=kind))
    version = _version(schema.context_dependent_function_opset_versions, call)
    types = [_type_proto(value).SerializeToString() for value in inputs]
    try:
        return schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), types
        )
    except (RuntimeError, defs.SchemaError, onnx.shape_inference.InferenceError) as error:
        raise ModelError(str(error)) from None


def _version(versions: Sequence[int], call: Call) -> int:
    return max((version for version in versions if version <= call.opset), default=min(versions))


def _type_proto(value: Value | None) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    shape = [dim if isinstance(dim, int) else None for dim in value.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype.numpy), shape)
