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
            return self._refer(write(self, *values, **op._attributes))
        except (TypeError, ValueError) as error:  # an attribute is unknown, or of the wrong kind
            raise ModelError(f"{op._name}: {error}") from None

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

    def _needed_for(self, results: Sequence[str]) -> list[onnx.NodeProto]:
        """So that asking for one shape does not copy and read every weight."""
        needed, nodes = set(results), []
        for node in reversed(self._nodes):
            if not needed.isdisjoint(node.output):
                needed.update(node.input)
                nodes.append(node)
        return nodes[::-1]

    def _model(self, results: Sequence[str] = ()) -> onnx.ModelProto:
        """With no `add_return`, the result is the last instruction."""
        nodes = self._needed_for(results) if results else self._nodes
        results = results or self._returned or list(filter(None, [self._last]))
        ends = [helper.make_node("Identity", [value], [f"#output_{i}"]) for i, value in enumerate(results)]
        inputs = []
        for name, x in self._parameters.items():
            axes = [axis.min if axis.is_fixed() else None for axis in x.dyn_dims()] or x.lens()
            inputs.append(helper.make_tensor_value_info(name, _type_code(x.type()), axes))
        outputs = [helper.make_empty_tensor_value_info(end.output[0]) for end in ends]
        graph = helper.make_graph([*nodes, *ends], "main", inputs, outputs)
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


def _window(padding: Sequence[int], padding_mode: int, **others: Sequence[int]) -> dict[str, Any]:
    """The attributes that convolution and pooling share. Padding that is given once holds at both ends."""
    if padding_mode not in range(len(_PADDING_MODES)):
        raise ModelError(f"padding_mode is 0, 1 (same_lower) or 2 (same_upper), not {padding_mode!r}")
    lists = {name: list(values) for name, values in others.items()}
    if padding_mode:
        return {"auto_pad": _PADDING_MODES[padding_mode], **lists}
    return {"pads": list(padding) * (2 if len(padding) == len(lists["strides"]) else 1), **lists}


def _convolution(
    m: module,
    x: str,
    weights: str,
    *,
    padding: Sequence[int] = (0, 0),
    stride: Sequence[int] = (1, 1),
    dilation: Sequence[int] = (1, 1),
    group: int = 1,
    padding_mode: int = 0,
) -> str:
    window = _window(padding, padding_mode, strides=stride, dilations=dilation)
    return m._node("Conv", x, weights, group=group, **window)


def _pooling(
    m: module,
    x: str,
    *,
    mode: Any = "average",
    padding: Sequence[int] = (0, 0),
    stride: Sequence[int] = (1, 1),
    lengths: Sequence[int] = (1, 1),
    dilations: Sequence[int] | None = None,
    ceil_mode: bool = False,
    lp_order: int = 2,
    padding_mode: int = 0,
    dyn_global: bool = False,
    count_include_pad: bool = False,
) -> str:
    if (kind := _choice(mode, op.pooling_mode)) not in _POOLS:
        raise ModelError(f"pooling has no mode {mode!r}; choose from {', '.join(_POOLS)}")
    own: dict[str, Any] = {"p": lp_order} if kind == "lpnorm" else {}
    if dyn_global:
        return m._node(f"Global{_POOLS[kind]}", x, **own)
    if kind == "average":
        own["count_include_pad"] = int(count_include_pad)
    steps = dilations or [1] * len(lengths)
    window = _window(padding, padding_mode, strides=stride, kernel_shape=lengths, dilations=steps)
    return m._node(_POOLS[kind], x, ceil_mode=int(ceil_mode), **window, **own)


def _reduction(operator: str, *, of_bools: bool = False) -> Callable[..., str]:
    """The axes are an attribute or a second input. They stay in the result, with a size of 1."""

    def write(m: module, x: str, axes_input: str = "", *, axes: Sequence[int] = ()) -> str:
        if bool(axes_input) == bool(len(axes)):
            raise ModelError("a reduction takes its `axes` either as an attribute or as a second input")
        operands = _as_bool(m, x) if of_bools else x, axes_input or m._constant(np.array(axes, np.int64))
        return m._node("CastLike", m._node(operator, *operands, noop_with_empty_axes=1), x)

    return write


def _position(operator: str) -> Callable[..., str]:
    return lambda m, x, *, axis=0, select_last_index=False: m._node(
        operator, x, axis=axis, select_last_index=int(select_last_index)
    )


def _broadcast(m: module, x: str, *, out_lens: Sequence[int], axis: int = 0) -> str:
    """The operand's axes become those of the result from `axis` on."""
    sizes = instruction_ref(m, x).shape().lens()
    if list(out_lens[axis : axis + len(sizes)]) != sizes:
        raise ModelError(f"broadcast: {sizes} is not in {list(out_lens)} at axis {axis}")
    aligned = m._constant(np.array(sizes + [1] * (len(out_lens) - axis - len(sizes)), np.int64))
    return m._node("Expand", m._node("Reshape", x, aligned), m._constant(np.array(out_lens, np.int64)))


def _with_lists(m: module, operator: str, x: str, *lists: Sequence[int]) -> str:
    """What MIGraphX has as attributes, ONNX has as inputs."""
    return m._node(operator, x, *(m._constant(np.array(list(each), np.int64)) for each in lists if len(each)))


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


_PADDING_MODES = ("NOTSET", "SAME_LOWER", "SAME_UPPER")
_POOLS = {"average": "AveragePool", "max": "MaxPool", "lpnorm": "LpPool"}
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
    "squeeze": lambda m, x, *, axes=(): _with_lists(m, "Squeeze", x, axes),
    "unsqueeze": lambda m, x, *, axes: _with_lists(m, "Unsqueeze", x, axes),
    "slice": lambda m, x, *, axes, starts, ends: _with_lists(m, "Slice", x, starts, ends, axes),
    "gather": lambda m, x, indices, *, axis=0: m._node("Gather", x, indices, axis=axis),
    "contiguous": _plain("Identity"),
    "broadcast": _broadcast,
    "flatten": lambda m, x, *, axis=1: m._node("Flatten", x, axis=axis),
    "softmax": lambda m, x, *, axis=1: m._node("Softmax", x, axis=axis),
    "logsoftmax": lambda m, x, *, axis=1: m._node("LogSoftmax", x, axis=axis),
    **{f"reduce_{x}": _reduction(f"Reduce{x.title()}") for x in ("sum", "mean", "max", "min", "prod")},
    "reduce_all": _reduction("ReduceMin", of_bools=True),
    "reduce_any": _reduction("ReduceMax", of_bools=True),
    "argmax": _position("ArgMax"),
    "argmin": _position("ArgMin"),
    "convolution": _convolution,
    "pooling": _pooling,
    "undefined": lambda m: "",
    "gru": _gru,
    "rnn_last_hs_output": _last_hidden_state,
    "roialign": _roialign,
}
