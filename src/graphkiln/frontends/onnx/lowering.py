"""Walks a model's nodes, and has each one's importer add it to the graph."""

from __future__ import annotations

import itertools
import math
from collections import ChainMap, Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from graphkiln.errors import GuardFailed, ModelError, NeedsExample
from graphkiln.frontends.onnx.absent_inputs import with_emptiness_decided
from graphkiln.frontends.onnx.interpreting import Importing, interpret_part, try_guesses
from graphkiln.frontends.onnx.signatures import signature_of
from graphkiln.frontends.onnx.sizes import with_short_sizes
from graphkiln.frontends.onnx.support import resolve
from graphkiln.frontends.onnx.syntax import MAX_NESTING, Body, Call, FunctionKey, Reference
from graphkiln.frontends.onnx.tensors import MAX_RANK
from graphkiln.ir import DType, OptionalType, TensorType, Type, Value
from graphkiln.ir.dims import MAX_SIZE
from graphkiln.ops import Builder
from graphkiln.ops.eager import EagerBuilder

# What an importer raises when lists that should match in length do not, or a number makes no sense.
_MALFORMED = (ValueError, LookupError, TypeError, ArithmeticError, MemoryError)
_INPUTS_SHOWN = 16


@dataclass(frozen=True)
class Frame:
    """The names and the function attributes that a body can see."""

    g: Builder
    functions: Mapping[FunctionKey, Body]
    names: ChainMap[str, Value | None] = field(default_factory=ChainMap)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    is_builtin: bool = False  # the nodes spell out a standard operator, so they take its origin
    # All the frames of a model share these.
    open_bodies: list[Body] = field(default_factory=list)
    memory: defaultdict[Body, set[Any]] = field(default_factory=lambda: defaultdict(set))
    copies: Counter[Body] = field(default_factory=Counter)

    def run(self, body: Body, inputs: Mapping[str, Value | None]) -> list[Value]:
        if len(self.open_bodies) > MAX_NESTING:
            raise ModelError(f"subgraphs and functions are nested more than {MAX_NESTING} deep")
        g, caller = self.g, self.g.origin
        constants = {name: g.constant(a, DType.of(a.dtype)) for name, a in body.constants.items()}
        for name, value in constants.items():
            value.name = value.name or name
        frame = replace(self, names=self.names.new_child({**constants, **inputs}))
        self.open_bodies.append(body)
        try:
            for call in body.calls:
                g.origin = caller if self.is_builtin else (call.label,)
                frame._add(call)
        finally:
            g.origin = caller
            self.open_bodies.pop()
        results = [frame.names[name] for name in body.outputs]
        if None in results:
            raise ModelError(f"output {body.outputs[results.index(None)]!r} is an input that was left out")
        return [value for value in results if value]

    def _add(self, call: Call) -> None:
        inputs = [self.names[name] if name else None for name in call.inputs]
        try:
            results = self._compiled_or_interpreted(call, inputs)
            results = [results] if isinstance(results, Value) else list(results)
            results += [None] * (len(call.outputs) - len(results))
            for name, wanted, value in zip(call.outputs, call.wanted, results, strict=False):
                if wanted:
                    self.names[name] = _named_output(self.g, value, name)
        except ModelError as error:
            raise type(error)(_explain(call, inputs, str(error))) from None
        except _MALFORMED as error:
            cause = f"its inputs or attributes are malformed ({type(error).__name__}: {error})"
            raise ModelError(_explain(call, inputs, cause)) from error

    def _compiled_or_interpreted(self, call: Call, inputs: list[Value | None]) -> Any:
        """A variant must serve its example. Where it could not, the outermost node is interpreted."""
        g = self.g
        has_outer_graph = any(isinstance(value, Subgraph) for value in self.attributes.values())
        if g.examples is None or len(g.scopes) > 1 or isinstance(g, EagerBuilder) or has_outer_graph:
            return self._results(call, inputs)
        nodes = g.scopes[0].nodes
        try:
            with g.tentatively():
                earlier = len(nodes)
                results = self._results(call, inputs)
                try_guesses(g, nodes[earlier:])
                return results
        except (NeedsExample, GuardFailed):
            read = {name: self.names[name] for name in call.reads()}
            body = Body(list(read), list(itertools.compress(call.outputs, call.wanted)), [call], {})
            g.origin = labels_in(body)
            values = iter(interpret_part(g, self.importing(body), {k: x for k, x in read.items() if x}))
            return [next(values) if wanted else None for wanted in call.wanted]

    def importing(self, body: Body) -> Importing:
        """A function that adds `body` to any builder. It keeps nothing of this one."""
        functions, attributes, unrolled = self.functions, self.attributes, tuple(self.g.unrolled)
        left_out = {name: None for name in body.inputs if name not in body.constants}

        def add(g: Builder, inputs: Mapping[str, Value]) -> list[Value]:
            g.unrolled += unrolled
            return Frame(g, functions, attributes=attributes).run(body, {**left_out, **inputs})

        return add

    def _results(self, call: Call, inputs: list[Value | None]) -> Any:
        attributes = self._resolved(call.attributes)
        if self.g.unrolled and not call.domain and isinstance(seed := attributes.get("seed"), int | float):
            attributes["seed"] = hash((seed, *self.g.unrolled)) % 2**53  # each trip draws its own numbers
        way = resolve(call, self.functions)
        if way is None:
            raise ModelError("the operator is not supported")
        if isinstance(way, Body):
            return self._call(way, inputs, attributes, self.is_builtin)
        if not callable(way):
            from graphkiln.frontends.onnx.schema_functions import function_body  # it imports `onnx`

            body = function_body(way, call, inputs, attributes)
            return self._call(body, inputs, attributes, is_builtin=True)
        signature = signature_of(way)
        invoke = partial(signature.invoke, self.g, call, attributes=attributes)
        return with_emptiness_decided(self.g, invoke, inputs, signature.optional_inputs)

    def _resolved(self, written: Mapping[str, Any]) -> dict[str, Any]:
        attributes = {}
        for name, value in written.items():
            if isinstance(value, Reference):
                value = self.attributes.get(value.name)
            if value is not None:
                attributes[name] = Subgraph(value, self) if isinstance(value, Body) else value
        return attributes

    def _call(
        self, function: Body, inputs: list[Value | None], attributes: dict[str, Any], is_builtin: bool
    ) -> list[Value]:
        if any(inputs[len(function.inputs) :]):
            raise ModelError(f"it takes at most {len(function.inputs)} inputs")
        arguments = dict.fromkeys(function.inputs) | dict(zip(function.inputs, inputs, strict=False))
        empty = replace(self, names=ChainMap(), attributes={}, is_builtin=is_builtin)
        defaults = empty._resolved(function.defaults)  # so a graph among them cannot refer to itself
        return replace(empty, attributes=defaults | attributes).run(function, arguments)


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute. Calling it adds its nodes to the scope that the builder is in."""

    body: Body
    frame: Frame

    def __call__(self, *inputs: Value) -> list[Value]:
        names = self.body.inputs
        if len(inputs) > len(names) or any(name not in self.body.constants for name in names[len(inputs) :]):
            raise ModelError(f"its subgraph takes {len(names)} inputs, where {len(inputs)} are expected")
        return self.frame.run(self.body, dict(zip(names, inputs, strict=False)))

    @property
    def memory(self) -> set[Any]:
        """What earlier calls have learnt. Without it, nested loops would retry exponentially often."""
        return self.frame.memory[self.body]

    def count_copy(self) -> int:
        """How many single trips have now been imported, in the whole nest of loops that it is part of."""
        outermost = [*self.frame.open_bodies[1:], self.body][0]
        self.frame.copies[outermost] += 1
        return self.frame.copies[outermost]

    def __repr__(self) -> str:
        return "a graph"


def labels_in(body: Body) -> tuple[str, ...]:
    """Of its nodes, those of subgraphs included."""
    labels: list[str] = []
    for call in body.calls:
        inner = (value for value in call.attributes.values() if isinstance(value, Body))
        labels += [call.label, *(label for subgraph in inner for label in labels_in(subgraph))]
    return tuple(labels)


def require_within_limits(type: Type, what: str) -> None:
    tensor = type.element if isinstance(type, OptionalType) else type
    if not isinstance(tensor, TensorType):
        return
    if tensor.rank > MAX_RANK:
        raise ModelError(f"{what} has rank {tensor.rank}, over the limit of {MAX_RANK}")
    if math.prod(size for size in tensor.shape if isinstance(size, int) and size) > MAX_SIZE:
        raise ModelError(f"{what} is {type}, over the limit of {MAX_SIZE} elements")


def _named_output(g: Builder, value: Value | None, name: str) -> Value:
    if not isinstance(value, Value):
        raise ModelError(f"it gives no value for its output {name!r}")
    require_within_limits(value.type, f"its output {name!r}")
    if isinstance(value.type, TensorType):
        value = with_short_sizes(g, value)
    value.name = value.name or name
    return value


def _explain(call: Call, inputs: Sequence[Value | None], cause: str) -> str:
    shown = [f"{name!r}: {value.type}" for name, value in zip(call.inputs, inputs, strict=True) if value]
    listed = ", ".join(shown[:_INPUTS_SHOWN]) + (", ..." if shown[_INPUTS_SHOWN:] else "")
    return f"{call.label}: {cause} (inputs {listed})" if shown else f"{call.label}: {cause}"
