"""A model that has been read and checked, from which modules are built."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from graphkiln.errors import ModelError, NeedsExample
from graphkiln.frontends.onnx.declarations import Declared, Shapes, pin_shapes
from graphkiln.frontends.onnx.interpreting import interpret_whole
from graphkiln.frontends.onnx.loading import BINARY, form_of, load_bytes
from graphkiln.frontends.onnx.lowering import Frame, labels_in, require_within_limits
from graphkiln.frontends.onnx.messages import ModelProto
from graphkiln.frontends.onnx.support import Survey
from graphkiln.frontends.onnx.syntax import Parser, function_key, opsets_of
from graphkiln.frontends.onnx.tensors import TensorReader
from graphkiln.frontends.onnx.wire import without_large_data
from graphkiln.ir import Array, Dim, DType, Module, Symbol, Type, Value
from graphkiln.ops import Builder, Entropy
from graphkiln.ops.pruning import without_unused_results
from graphkiln.signature import Spec
from graphkiln.support.files import map_file

_UNDECLARED = Spec("void", None)


def read_model(
    model: str | os.PathLike[str] | bytes | ModelProto, shapes: Shapes | None = None
) -> OnnxSource:
    if isinstance(model, str | os.PathLike):
        return parse_model(map_file(model), str(model), model, shapes, form=form_of(model))
    if isinstance(model, bytes | bytearray | memoryview):
        return parse_model(memoryview(model), "the model", None, shapes)
    if isinstance(model, ModelProto):
        return OnnxSource(model, None, shapes)
    raise ModelError(f"a model is a path, a file, bytes or an onnx.ModelProto, not a {type(model).__name__}")


def parse_model(
    contents: memoryview,
    name: str,
    path: str | os.PathLike[str] | None,
    shapes: Shapes | None,
    *,
    form: str = BINARY,
    data: dict[str, memoryview] | None = None,
) -> OnnxSource:
    """Errors call it `name`. Its external data is in `data`, or else beside `path`."""
    rest, cut = without_large_data(contents) if form == BINARY else (contents, {})
    return OnnxSource(load_bytes(memoryview(rest) if cut else contents, name, form), path, shapes, data, cut)


class OnnxSource:
    """It keeps no reference to the protobuf, so each weight is held once."""

    inputs: dict[str, Spec]
    outputs: dict[str, Spec]  # as declared, which may be wrong: a module's own are right
    external_data: dict[str, memoryview]  # by the locations that the model gives
    files: dict[str, str]  # the paths that it was read from, by location
    cacheable: bool  # whether the files and options decide the code, which a user's operator would not

    def __init__(
        self,
        model: ModelProto,
        path: str | os.PathLike[str] | None,
        shapes: Shapes | None,
        data: dict[str, memoryview] | None = None,
        cut: dict[bytes, memoryview] | None = None,
    ) -> None:
        tensors = TensorReader(path, data, cut)
        implied = {"": 1} if 0 < model.ir_version < 3 else {}  # opsets came with version 3 of the format
        parser = Parser(tensors, implied | opsets_of(model.opset_import))
        self._main = parser.graph(model.graph).require_closed()
        if not self._main.outputs:
            raise ModelError(f"{path or 'the model'} has no outputs")
        self._functions = {
            function_key(function.domain, function.name, function.overload): parser.function(function)
            for function in model.functions
        }
        self.cacheable = not Survey(self._main, self._functions).uses_custom
        self.files, self.external_data = tensors.files, tensors.data
        self._declared = {name: self._declaration(name) for name in self._main.inputs}
        self.specialise({} if shapes is None else shapes, {})
        self.outputs = {
            name: output.spec(name) if (output := self._main.declared[name]) else _UNDECLARED
            for name in self._main.outputs
        }

    def specialise(self, shapes: Shapes, defaults: Mapping[str, Array]) -> None:
        """Pin more axes, and make some inputs constants, as an initializer of the same name would."""
        self._declared = pin_shapes(self._declared, shapes)
        self._main.constants.update(defaults)
        self.inputs = {name: declared.spec(name) for name, declared in self._declared.items()}
        for name in self.inputs.keys() & self._main.constants.keys():
            self.inputs[name] = self.inputs[name]._replace(required=False)

    def lower(self, example: Mapping[str, Any] | None = None) -> Module:
        """The module for the usual inputs, or a variant for inputs like `example`."""
        g, inputs = self._start(example)
        try:
            results: Sequence[Value] = Frame(g, self._functions).run(self._main, inputs)
            if Entropy in g.kinds_run:
                raise NeedsExample("the code depends on random numbers, so no example can stand for a run")
        except NeedsExample:
            if example is None:
                raise
            g, inputs = self._start(example)
            g.origin = labels_in(self._main)
            results = interpret_whole(g, Frame(g, self._functions).importing(self._main), inputs)
        except ModelError as error:
            if example is None and g.has_guessed_a_rank:
                raise NeedsExample(str(error)) from None
            raise
        outputs = dict(zip(self._main.outputs, results, strict=True))
        return Module(without_unused_results(g.finish(list(outputs.values()))), tuple(outputs))

    def _start(self, example: Mapping[str, Any] | None) -> tuple[Builder, dict[str, Value]]:
        g, symbols, values = Builder(), _InputSymbols(), {}
        for name, declared in self._declared.items():
            if name in self._main.constants and name not in (example or ()):
                continue
            given = None if example is None else example.get(name)
            if declared.is_tensor and declared.shape is None and example is None:
                raise NeedsExample(f"the rank of input {name!r} is not declared")
            values[name] = g.input(symbols.type_of(name, declared, given), name)
            require_within_limits(values[name].type, f"input {name!r}")
        if example is not None:
            g.examples = {value: example.get(name) for name, value in values.items()}
        return g, values

    def _declaration(self, name: str) -> Declared:
        if declared := self._main.declared[name]:
            return declared
        if name not in self._main.constants:
            raise ModelError(f"input {name!r} has no type, or one that is not supported")
        return Declared(DType.of(self._main.constants[name].dtype))


class _InputSymbols:
    """Axes with the same name share a symbol, unless an example shows that their sizes differ."""

    def __init__(self) -> None:
        self._shared: dict[tuple[str, int | None], Symbol] = {}
        self._names: set[str] = set()

    def type_of(self, name: str, declared: Declared, given: Any) -> Type:
        if declared.is_sequence and given:
            ranks = {getattr(item, "ndim", 0) for item in given}
            return declared.type_with((None,) * ranks.pop() if len(ranks) == 1 else None)
        if not declared.is_tensor:
            return declared.type_with(declared.shape)
        sizes = (None,) * len(declared.shape or ()) if given is None else given.shape
        shape: list[Dim] = []
        for position, size in enumerate(sizes):
            axis = declared.shape[position] if declared.shape else None
            if isinstance(axis, int):
                shape.append(axis)
            elif axis is None or declared.is_optional:
                shape.append(self._new(axis or f"{name}[{position}]"))
            else:
                if (axis, size) not in self._shared:
                    self._shared[axis, size] = self._new(axis)
                shape.append(self._shared[axis, size])
        return declared.type_with(tuple(shape))

    def _new(self, name: str) -> Symbol:
        while name in self._names:
            name += "'"
        self._names.add(name)
        return Symbol(name)
