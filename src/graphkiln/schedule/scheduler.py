"""Turns a graph into kernels.

Views, elementwise functions and gathers only build formulas. A formula becomes a kernel when several
others need it, when it grows too large, or when an operator wants its operand in memory.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from graphkiln.ir import Dim, DType, Graph, Node, Op, Origin, Shape, Value, dims
from graphkiln.ir.op import as_tuple
from graphkiln.ops import Bitcast, Builder, Cast, Concat, Elementwise, Gather, View
from graphkiln.ops.quantisation import Rescale
from graphkiln.schedule.expressions import CHEAP_FUNCTIONS, Apply, Buffer, Load, loads
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.growth import Growth
from graphkiln.schedule.steps import Kernel, Map, Routine, Step
from graphkiln.schedule.strides import with_innermost

Lowering: TypeAlias = Callable[["Scheduler", Node], Formula | Sequence[Formula]]
Order: TypeAlias = Sequence[int] | None

_MAX_FORMULA_PARTS = 40  # a longer formula is stored, so that no kernel's code grows without limit
_MAX_SCALAR_PARTS = 8  # of a single number that is computed again wherever it is used
_MAX_TRIVIAL_FUNCTIONS = 4  # about what a load from memory costs
_MAX_CONCAT_NESTING = 64  # deeper parts are copied, which keeps scheduling linear
_MAX_STEPS_BACK = 8  # enough for layers that stand side by side, and it keeps a result's life short
_INLINED = (View, Elementwise, Cast, Bitcast, Gather, Rescale)


class Scheduler:
    """`lowerings` is the target's policy: how each operator becomes formulas and kernels."""

    def __init__(self, lowerings: Mapping[type[Op], Lowering], target: Any = None) -> None:
        self.lowerings, self.target = lowerings, target
        self.steps: list[Step] = []
        self.origin: Origin = ()
        self.formulas: dict[Value, Formula] = {}
        self.homes: dict[Value, Formula] = {}  # where a value belongs, if it is stored
        self.growths: dict[Value, Growth] = {}  # the values that extend an input of the whole graph
        self.memo: dict[Hashable, Any] = {}  # for lowerings to share packed weights
        self.overwritable: set[Buffer] = set()  # those that the loops being scheduled may scatter into
        self._repeated: set[Value] = set()
        self._parts: dict[Value, tuple[Node, Dim]] = {}  # the Concat that a value goes into, and where

    def __getitem__(self, value: Value) -> Formula:
        return self.formulas[value]

    def is_settled(self, value: Value) -> bool:
        """Whether its formula still holds. A node's own operands always do, but those behind them may not."""
        return self.overwritable.isdisjoint(load.buffer for load in loads(self[value].expression))

    def add_graph(
        self,
        graph: Graph,
        inputs: Sequence[Formula],
        homes: Sequence[Formula | None] = (),
        *,
        lazy: bool = False,
        repeated: Sequence[Formula] = (),
    ) -> list[Formula]:
        """Schedule a graph, writing each output that has a home.

        If `lazy`, no value is stored for being shared or long, since it may read a kernel's `Result`.
        The inputs in `repeated` are not stored where they broadcast, either.
        """
        self._repeated.update(
            x for x, formula in zip(graph.inputs, inputs, strict=True) if formula in repeated
        )
        self.formulas.update(zip(graph.inputs, inputs, strict=True))
        placed = [(value, home) for value, home in zip(graph.outputs, homes, strict=False) if home]
        self.homes.update(reversed(placed))
        self._find_parts(graph)
        shared = set() if lazy else _shared_values(graph)
        caller = self.origin
        for node in graph.nodes:
            self.origin = node.origin or caller
            self.formulas.update(zip(node.outputs, self._lower(node), strict=True))
            for value in () if lazy else node.outputs:
                formula = self[value]
                if len(formula.parts) > _MAX_FORMULA_PARTS or (value in shared and not is_trivial(formula)):
                    self.store(value)
        self.origin = caller
        for value, home in placed:
            self.write(self[value], home)
        return [self[value] for value in graph.outputs]

    def expand(self, node: Node) -> list[Formula]:
        """Schedule a composite as its decomposition."""
        g = Builder()
        inputs = [g.input(value.type, binds=()) for value in node.inputs]
        operands = [
            x if v.data is None else g.constant(v.data) for x, v in zip(inputs, node.inputs, strict=True)
        ]
        graph = g.finish(as_tuple(node.op.decompose(g, *operands)))
        return self.add_graph(graph, [self.store(value) for value in node.inputs])

    @contextmanager
    def block(self) -> Iterator[list[Step]]:
        """Collects the steps of a branch or a loop's body."""
        outer, self.steps = self.steps, []
        try:
            yield self.steps
        finally:
            self.steps = outer

    def allocate(self, dtype: DType, shape: Shape, order: Order = None) -> Formula:
        return Formula.of(Buffer(dtype, shape), order)

    def home(self, value: Value, order: Order = None) -> Formula:
        """Where to store a value: in a graph's output, in its place in a Concat, or in a new buffer."""
        chain = [value]
        while chain[-1] not in self.homes and chain[-1] in self._parts and len(chain) < _MAX_CONCAT_NESTING:
            chain.append(self._parts[chain[-1]][0].output)
        whole = chain.pop()
        if whole not in self.homes:
            self.homes[whole] = self.allocate(whole.dtype, whole.shape, order)
        for part in reversed(chain):
            concat, start = self._parts[part]
            axis = concat.op.axis
            self.homes[part] = self.homes[concat.output].narrowed(axis, start, part.shape[axis])
        return self.homes[value]

    def result_for(self, value: Value, order: Sequence[int]) -> Formula:
        """Where a kernel with no epilogue puts `value`: in the wide type, contiguous along `order[-1]`."""
        if value.dtype is value.dtype.wide:
            home = self.home(value, order)
            if home.is_contiguous_along(order[-1]):
                return home
        return self.allocate(value.dtype.wide, value.shape, order)

    def repeatable(self, value: Value) -> Formula:
        """A value whose elements are each read many times."""
        formula = self[value]
        is_short_scalar = value.tensor.size == 1 and len(formula.parts) <= _MAX_SCALAR_PARTS
        may_repeat = is_trivial(formula) or is_short_scalar or value in self._repeated
        return formula if may_repeat else self.store(value)

    def write(self, formula: Formula, destination: Formula) -> None:
        if formula.expression != destination.expression and 0 not in destination.shape:
            inlined = (name for part in formula.parts if isinstance(part, Apply) for name in part.origin)
            origin = tuple(dict.fromkeys(inlined)) or self.origin
            self.steps.append(Kernel(Map(), (formula.broadcast(destination.shape),), (destination,), origin))

    def launch(self, routine: Routine, operands: Sequence[Formula], *results: Formula) -> None:
        self.steps.append(Kernel(routine, tuple(operands), results, self.origin))

    def launch_once(self, routine: Routine, operand: Formula, dtype: DType, shape: Shape) -> Formula:
        """Its result, which is that of a recent step if that did the same to the same numbers."""
        read = {load.buffer for load in loads(operand.expression)}
        for step in self.steps[: -_MAX_STEPS_BACK - 1 : -1]:
            if not isinstance(step, Kernel) or any(result.buffer in read for result in step.results):
                break
            if (step.routine, step.operands) == (routine, (operand,)):
                return step.results[0]
        self.launch(routine, [operand], result := self.allocate(dtype, shape))
        return result

    def store(self, value: Value, order: Order = None) -> Formula:
        """The value in memory. `order` is only a preference."""
        formula = self[value]
        if not formula.is_stored:
            if (array := formula.array()) is not None and array.size <= 1:
                self.formulas[value] = Formula.constant(array)
            else:
                self.formulas[value] = self.home(value, formula.order() if order is None else order)
                self.write(formula, self[value])
        return self[value]

    def copy(self, formula: Formula, order: Order = None) -> Formula:
        """A dense copy, in row-major order by default."""
        if formula.is_stored and (array := formula.array()) is not None:
            order = range(formula.rank) if order is None else order
            stored = np.asarray(array.transpose(order), order="C")
            return Formula.of(Buffer(formula.dtype, formula.shape, stored), order)
        result = self.allocate(formula.dtype, formula.shape, order)
        self.write(formula, result)
        return result

    def contiguous(self, value: Value, axis: int, dtype: DType | None = None) -> Formula:
        """The value in memory as `dtype`, with `axis` innermost."""
        axis %= value.rank
        order = with_innermost(self[value].order(), axis)
        if dtype and dtype is not value.dtype:
            return self.copy(self[value].cast(dtype), order)
        formula = self.store(value, order)
        if not formula.is_contiguous_along(axis):
            self.formulas[value] = self.copy(formula, order)
        return self[value]

    def reshape(self, formula: Formula, shape: Sequence[Dim]) -> Formula:
        return formula.reshaped(shape) or self.copy(formula).viewed(shape)

    def _lower(self, node: Node) -> Sequence[Formula]:
        if node.outputs and not node.op.defines and all(0 in value.shape for value in node.outputs):
            return [Formula.filled(value.shape, 0, value.dtype) for value in node.outputs]
        lowering = self.lowerings.get(type(node.op), Scheduler.expand)
        results = lowering(self, node)
        return [results] if isinstance(results, Formula) else results

    def _find_parts(self, graph: Graph) -> None:
        for node in graph.nodes:
            if not isinstance(node.op, Concat) or node.output in self.growths:
                continue
            if not any(map(dims.is_late, node.output.shape)):
                start: Dim = 0
                for part in node.inputs:
                    self._parts.setdefault(part, (node, start))
                    start = start + part.shape[node.op.axis]


def is_trivial(formula: Formula) -> bool:
    """Whether computing it again wherever it is used costs no more than reading it."""
    if isinstance(formula.expression, Load):
        return not formula.expression.lookups
    if any(isinstance(part, Load) and part.buffer for part in formula.parts):
        return False
    functions = [part.function for part in formula.parts if isinstance(part, Apply)]
    return len(functions) <= _MAX_TRIVIAL_FUNCTIONS and CHEAP_FUNCTIONS.issuperset(functions)


def _shared_values(graph: Graph) -> set[Value]:
    """The values that more than one kernel would otherwise compute."""
    consumers: defaultdict[Value, set[Hashable]] = defaultdict(set)
    for value in graph.outputs:
        consumers[value].add(value)
    shared = set()
    for node in reversed(graph.nodes):
        if not isinstance(node.op, _INLINED):
            for position, value in enumerate(node.inputs):
                consumers[value].add((node, position))
            continue
        kernels = consumers[node.output]
        if len(kernels) > 1 and not isinstance(node.op, View):
            shared.add(node.output)
            kernels = {node.output}
        for value in node.inputs:
            if len(consumers[value]) < 2:
                consumers[value] |= kernels
    return shared
