"""Traces a module, and names its inputs, outputs and open axes."""

from __future__ import annotations

import inspect
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import sympy
import torch
from torch._higher_order_ops import while_loop
from torch.export import Dim, ExportedProgram, ShapesCollection, _patches
from torch.fx.experimental import _config as shape_config
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from graphkiln.errors import InputError, ModelError
from graphkiln.frontends.pytorch.ones import Sizes, Symbols, traced_for_any_size

Axes = dict[int, str]  # the open ones, by position
Shapes = Mapping[str, Sequence[int | str | None]]

_BATCH = "batch"


class Traced(NamedTuple):
    program: ExportedProgram
    inputs: dict[str, Axes]  # in order, without the arguments that the trace holds as constants
    outputs: list[str]


def trace_module(module: torch.nn.Module, example_inputs: Any, shapes: Shapes | None) -> Traced:
    name = type(module).__name__
    if isinstance(module, torch.jit.ScriptModule):
        raise ModelError("torch's exporter does not take TorchScript; give the module that it was made from")
    if example_inputs is None:
        raise ModelError(f"{name} is a torch module, so it needs example_inputs=(x, ...) to be traced with")
    args, kwargs = pytree.tree_map_only((torch.Tensor, np.ndarray), _own_copy, _arguments(example_inputs))
    examples = _by_name(module, args, kwargs)
    asked = _asked_axes(examples, shapes)
    axes = _batch_axes(examples, shapes or {}) | asked
    labels = {(input, axis): x for input, open_axes in axes.items() for axis, x in open_axes.items()}
    for input, shape in (shapes or {}).items():
        labels |= {(input, i): x for i, x in enumerate(shape) if i and isinstance(x, str)}

    def trace(sizes: Sizes) -> tuple[ExportedProgram, Symbols]:
        resized, dynamic = {}, ShapesCollection()
        for input, example in examples.items():
            resized[id(example)] = tensor = _resized(
                example, {i: n for (x, i), n in sizes.items() if x == input}
            )
            if input in axes:
                dynamic[tensor] = dict.fromkeys(axes[input], Dim.AUTO)
        given = pytree.tree_map_only(torch.Tensor, lambda x: resized[id(x)], (args, kwargs))
        with _evaluating(module), exporting(f"torch cannot trace {name}"):
            program = torch.export.export(module, *given, dynamic_shapes=dynamic)
        values = dict(zip(examples, input_values(program), strict=True))
        return program, {(x, axis): sympy.sympify(values[x].shape[axis]) for x, axis in labels}

    program = traced_for_any_size(trace, labels, {(x, axis): examples[x].shape[axis] for x, axis in labels})
    for input, value in zip(examples, input_values(program), strict=True):
        for axis in asked.get(input, ()):
            if not is_open(value.shape[axis]):
                raise ModelError(
                    f"`shapes` varies axis {axis} of {input!r}, but {name}'s code, or an axis that is not "
                    f"open in another input, fixes it at {value.shape[axis]}"
                )
    return Traced(program, {input: axes.get(input, {}) for input in examples}, _output_names(program))


def already_traced(program: ExportedProgram, example_inputs: Any) -> Traced:
    if example_inputs is not None:
        raise ModelError("an ExportedProgram has its own inputs, so it takes no example_inputs")
    names = [node.name for node in input_nodes(program)]
    return Traced(program, {name: {} for name in names}, _output_names(program))


@contextmanager
def exporting(failure: str) -> Iterator[None]:
    """Sets torch up to export, and quiets its advice. A failure is reported by its root cause."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    # A recurrence is traced as a loop, and torch can fail on what it has kept from the last one.
    for code in filter(inspect.iscode, while_loop.__code__.co_consts):
        torch._dynamo.reset_code(code)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            _disable_current_modes(),
            torch.inference_mode(False),
            torch.no_grad(),
            shape_config.patch(backed_size_oblivious=True),  # an example's size of 1 is not special
            _patches.register_lstm_while_loop_decomposition(),  # or the length would be fixed
            _patches.register_gru_while_loop_decomposition(),
        ):
            yield
    except Exception as error:  # the module's own code runs here
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        summary = str(cause).strip().partition("\n")[0]
        raise ModelError(f"{failure}: {type(cause).__name__}: {summary}") from error
    finally:
        logger.setLevel(level)


def input_nodes(program: ExportedProgram) -> list[torch.fx.Node]:
    given = set(program.graph_signature.user_inputs)
    return [
        node
        for node in program.graph.find_nodes(op="placeholder")
        if node.name in given and isinstance(node.meta["val"], torch.Tensor | torch.SymInt)
    ]


def input_values(program: ExportedProgram) -> list[Any]:
    return [node.meta["val"] for node in input_nodes(program)]


def is_open(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def _arguments(example_inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    return tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,), {}


def _own_copy(example: Any) -> torch.Tensor:
    """torch would take a tensor that is given twice for one input."""
    with torch.inference_mode(False):
        tensor = example.detach() if isinstance(example, torch.Tensor) else torch.from_numpy(example.copy())
        return tensor.clone(memory_format=torch.contiguous_format)


def _resized(example: torch.Tensor, sizes: Mapping[int, int]) -> torch.Tensor:
    """A trace reads no element."""
    return example.new_empty([sizes.get(i, x) for i, x in enumerate(example.shape)]) if sizes else example


def _by_name(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The tensors, in torch's order, under the names of the parameters of `forward`."""
    signature = inspect.signature(module.forward)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(f"example_inputs do not suit {type(module).__name__}.forward: {error}") from None
    leaves, spec = pytree.tree_flatten(signature.bind_partial(*args).arguments | kwargs)
    names = _unique(_leaf_names(spec, ""))
    return {name: x for name, x in zip(names, leaves, strict=True) if isinstance(x, torch.Tensor)}


def _output_names(program: ExportedProgram) -> list[str]:
    spec = program.call_spec.out_spec
    names = _unique(_leaf_names(spec, "" if _keys(spec) else "output"))
    results = [x.arg for x in program.graph_signature.output_specs if x.kind.name == "USER_OUTPUT"]
    constant = torch.export.graph_signature.ConstantArgument
    return [name for name, result in zip(names, results, strict=True) if not isinstance(result, constant)]


def _leaf_names(spec: pytree.TreeSpec, prefix: str) -> list[str]:
    if spec.is_leaf():
        return [prefix]
    children = zip(_keys(spec) or range(spec.num_children), spec.children(), strict=True)
    return [
        x for key, child in children for x in _leaf_names(child, f"{prefix}_{key}" if prefix else f"{key}")
    ]


def _keys(spec: pytree.TreeSpec) -> Sequence[Any]:
    """Those of a dict or a named tuple."""
    keys = getattr(spec.context, "_fields", spec.context)
    is_keyed = isinstance(keys, list | tuple) and all(isinstance(key, str | int) for key in keys)
    return keys if is_keyed and len(keys) == spec.num_children else ()


def _unique(names: list[str]) -> list[str]:
    result: dict[str, None] = {}
    for name in names:
        while name in result:
            name += "_"
        result[name] = None
    return list(result)


def _asked_axes(examples: dict[str, Any], shapes: Shapes | None) -> dict[str, Axes]:
    """An axis that is pinned at another size than the example's is traced open, and pinned later."""
    if not isinstance(shapes, Mapping | None):
        raise InputError(f"`shapes` must be a dict of input names, not a {type(shapes).__name__}")
    asked = {}
    for name, shape in (shapes or {}).items():
        if name not in examples:
            known = ", ".join(map(repr, examples))
            raise InputError(f"`shapes` names {name!r}, but the model's input tensors are {known}")
        sizes = list(examples[name].shape)
        if isinstance(shape, str) or not isinstance(shape, Sequence) or len(shape) != len(sizes):
            raise InputError(f"`shapes` gives {shape!r} for input {name!r}, whose example is {sizes}")
        is_batched = _is_batched(name, examples)
        asked[name] = {
            axis: _BATCH if is_batched and axis == 0 else f"{name}[{axis}]"
            for axis, size in enumerate(shape)
            if size != sizes[axis]
        }
    return asked


def _batch_axes(examples: dict[str, Any], shapes: Shapes) -> dict[str, Axes]:
    batched = [name for name in examples if _is_batched(name, examples)]
    is_pinned = any(shapes[name][0] == len(examples[name]) for name in batched if name in shapes)
    return {} if is_pinned else {name: {0: _BATCH} for name in batched}


def _is_batched(name: str, examples: dict[str, Any]) -> bool:
    """Whether its first axis is as long as that of the first input."""
    return examples[name].ndim > 0 and len(examples[name]) == next(
        len(x) for x in examples.values() if x.ndim
    )


@contextmanager
def _evaluating(module: torch.nn.Module) -> Iterator[None]:
    modes = [(part, part.training) for part in module.modules()]
    for part, _ in modes:
        part.training = False
    try:
        yield
    finally:
        for part, mode in modes:
            part.training = mode
