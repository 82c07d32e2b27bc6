"""Modules built by hand. Each instruction is written down as ONNX nodes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from graphkiln.compat.migraphx._values import dtype_of, shape, shape_of
from graphkiln.errors import ModelError
from graphkiln.frontends.onnx import read_model

_OPSET = 21


class op:
    class rnn_direction(IntEnum):
        forward = 0
        reverse = 1
        bidirectional = 2

    class pooling_mode(IntEnum):
        average = 0
        max = 1
        lpnorm = 2

    def __init__(self, name: str, /, **attributes: Any) -> None:
        if name not in _OPERATORS:
            known = ", ".join(sorted(_OPERATORS))
            raise ModelError(f"cannot build the operator {name!r}; choose from {known}")
        self._name, self._attributes = name, attributes

    def name(self) -> str:
        return self._name


class instruction_ref(NamedTuple):
    owner: module
    value: str

    def shape(self) -> shape:
        return shape_of(next(iter(read_model(self.owner._model([self.value])).lower().outputs.values())))


class module:
    def __init__(self) -> None:
        self._parameters: dict[str, shape] = {}
        self._nodes: list[onnx.NodeProto] = []
        self._returned: list[str] = []
        self._last = ""

    def add_parameter(self, name: str, shape: shape) -> instruction_ref:
        if name in self._parameters:
            raise ModelError(f"the module already has a parameter {name!r}")
        self._parameters[name] = shape
        return self._refer(name)

    def add_literal(self, data: Any) -> instruction_ref:
        return self._refer(self._constant(np.atleast_1d(data)))

    def add_instruction(self, op: op, args: Sequence[instruction_ref], mod_args: Any = ()) -> instruction_ref:
        if not all(isinstance(argument, instruction_ref) for argument in args):
            raise ModelError(f"{op._name} takes instructions; add_literal makes one from an array")
        write, values = _OPERATORS[op._name], [argument.value for argument in args]
        try:
            inspect.signature(write).bind(self, *values, **op._attributes)
        except TypeError as error:
            raise ModelError(f"{op._name}: {error}") from None
        return self._refer(write(self, *values, **op._attributes))

    def add_return(self, args: Sequence[instruction_ref]) -> None:
        self._returned = [argument.value for argument in args]

    def _refer(self, value: str) -> instruction_ref:
        self._last = value
        return instruction_ref(self, value)

    def _node(self, operator: str, *inputs: str, results: int = 1, **attributes: Any) -> str:
        names = [f"@{len(self._nodes)}{'.' * index}" for index in range(results)]
        self._nodes.append(helper.make_node(operator, inputs, names, **attributes))
        return names[0]

    def _constant(self, array: Any) -> str:
        return self._node("Constant", value=numpy_helper.from_array(np.asarray(array)))

    def _model(self, results: Sequence[str] = ()) -> onnx.ModelProto:
        """With no `add_return`, the result is the last instruction."""
        results = results or self._returned or list(filter(None, [self._last]))
        ends = [helper.make_node("Identity", [value], [f"#output_{i}"]) for i, value in enumerate(results)]
        inputs = []
        for name, x in self._parameters.items():
            axes = [axis.min if axis.is_fixed() else None for axis in x.dyn_dims()] or x.lens()
            inputs.append(helper.make_tensor_value_info(name, _type_code(x.type()), axes))
        outputs = [helper.make_empty_tensor_value_info(end.output[0]) for end in ends]
        graph = helper.make_graph([*self._nodes, *ends], "main", inputs, outputs)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)])


def _type_code(type: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(dtype_of(type))


def _choice(value: Any, choices: type[IntEnum]) -> str:
    """An enumerator's name. A value that is none is passed on, for the importer to refuse."""
    return next((choice.name for choice in choices if choice == value), str(value))


def _gru(
    m: module,
    *inputs: str,
    hidden_size: int = 1,
    actv_func: Sequence[op] = (),
    direction: Any = "forward",
    clip: float = 0.0,
    linear_before_reset: int = 0,
) -> str:
    sloped = [x._attributes.get("alpha", _SLOPES[x._name]) for x in actv_func if x._name in _SLOPES]
    return m._node(
        "GRU",
        *inputs,
        results=2,
        hidden_size=hidden_size,
        activations=[x._name.replace("_", "") for x in actv_func] or None,
        activation_alpha=list(map(float, sloped)) or None,
        direction=_choice(direction, op.rnn_direction),
        clip=float(clip) or None,
        linear_before_reset=int(linear_before_reset),
    )


def _last_hidden_state(m: module, states: str) -> str:
    for node in m._nodes:
        if node.op_type == "GRU" and node.output[0] == states:
            return node.output[1]
    raise ModelError("rnn_last_hs_output takes the result of a gru")


def _roialign(
    m: module,
    x: str,
    rois: str,
    batch_indices: str,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: Any = "average",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> str:
    return m._node(
        "RoiAlign",
        *(x, rois, m._node("Cast", batch_indices, to=onnx.TensorProto.INT64)),
        coordinate_transformation_mode=coordinate_transformation_mode,
        mode=_choice(mode, op.pooling_mode).replace("average", "avg"),
        output_height=output_height,
        output_width=output_width,
        sampling_ratio=sampling_ratio,
        spatial_scale=float(spatial_scale),
    )


def _plain(operator: str) -> Callable[..., str]:
    return lambda m, *inputs: m._node(operator, *inputs)


def _truth(operator: str, *, of_bools: bool) -> Callable[..., str]:
    """MIGraphX gives a truth value the type of its operands."""

    def write(m: module, first: str, *others: str) -> str:
        operands = [_as_bool(m, x) if of_bools else x for x in (first, *others)]
        return m._node("CastLike", m._node(operator, *operands), first)

    return write


def _as_bool(m: module, x: str) -> str:
    return m._node("Cast", x, to=onnx.TensorProto.BOOL)


_SLOPES = {"leaky_relu": 0.01, "elu": 1.0}
_SAME_NAMES = (
    "abs acos acosh add asin asinh atan atanh ceil clip cos cosh div erf exp floor identity log "
    "max min mod mul neg pow relu sigmoid sign sin sinh sqrt sub tan tanh"
)
_OTHER_NAMES = {"dot": "MatMul", "nearbyint": "Round", "prelu": "PRelu", "recip": "Reciprocal"}
_OPERATORS: dict[str, Callable[..., str]] = {
    **{name: _plain(name.title()) for name in _SAME_NAMES.split()},
    **{name: _plain(operator) for name, operator in _OTHER_NAMES.items()},
    **{name: _truth(name.title(), of_bools=False) for name in ("equal", "greater", "less")},
    **{f"logical_{name}": _truth(name.title(), of_bools=True) for name in ("and", "or", "xor")},
    "not": _truth("Not", of_bools=True),
    "isnan": _truth("IsNaN", of_bools=False),
    "isinf": _truth("IsInf", of_bools=False),
    "fmod": lambda m, a, b: m._node("Mod", a, b, fmod=1),
    "rsqrt": lambda m, x: m._node("Reciprocal", m._node("Sqrt", x)),
    "sqdiff": lambda m, a, b: m._node("Mul", *[m._node("Sub", a, b)] * 2),
    "where": lambda m, condition, a, b: m._node("Where", _as_bool(m, condition), a, b),
    "elu": lambda m, x, *, alpha=_SLOPES["elu"]: m._node("Elu", x, alpha=float(alpha)),
    "leaky_relu": lambda m, x, *, alpha=_SLOPES["leaky_relu"]: m._node("LeakyRelu", x, alpha=float(alpha)),
    "convert": lambda m, x, *, target_type: m._node("Cast", x, to=_type_code(target_type)),
    "concat": lambda m, *inputs, axis=0: m._node("Concat", *inputs, axis=axis),
    "multibroadcast": lambda m, x, *, out_lens: m._node("Expand", x, m._constant(np.int64(out_lens))),
    "reshape": lambda m, x, *, dims: m._node("Reshape", x, m._constant(np.int64(dims))),
    "transpose": lambda m, x, *, permutation: m._node("Transpose", x, perm=permutation),
    "undefined": lambda m: "",
    "gru": _gru,
    "rnn_last_hs_output": _last_hidden_state,
    "roialign": _roialign,
}
