"""A product for each expert that has rows, in a loop over one copy of the code.

Each expert's product is scheduled as any other would be, so it gets the same microkernels and packing.
Experts whose steps differ only in their weights share those steps, which index a stack of the weights.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphkiln.ir import Array, Node, Symbol, TensorType
from graphkiln.ops import Builder, NonZero
from graphkiln.ops.experts import GroupedMatMul
from graphkiln.schedule.expressions import Buffer, Expression, Literal, Load, map_loads
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Kernel, Read, Repeat, Step, flattened
from graphkiln.targets.cpu.isa.machine import CACHE_LINE
from graphkiln.targets.cpu.kernels.lowerings import lowers


@dataclass
class _Product:
    expert: int
    steps: list[Step]

    @property
    def kernels(self) -> list[Kernel]:
        return [step for step in flattened(self.steps) if isinstance(step, Kernel)]

    @property
    def weights(self) -> list[Buffer]:
        read = (buffer for kernel in self.kernels for buffer in kernel.reads)
        return list(dict.fromkeys(buffer for buffer in read if buffer.contents is not None))

    @property
    def form(self) -> list[Any]:
        """All that its code depends on. Weights can change it, as a zero point that they all share does."""
        return [
            (type(kernel.routine), vars(kernel.routine), [*map(_form_of, x.parts)])
            for kernel in self.kernels
            for x in kernel.operands
        ]


def _form_of(part: Expression) -> Any:
    if isinstance(part, Load):
        return part.dtype, part.offset, part.strides, part.buffer and part.buffer.shape
    return part.value if isinstance(part, Literal) else getattr(part, "function", None)


@lowers(GroupedMatMul)
def _lower_grouped_matmul(s: Scheduler, node: Node) -> Formula | list[Formula]:
    a, edges, *stacks = node.inputs
    arrays = [x.data for x in stacks if x.data is not None]
    if len(arrays) < len(stacks):
        return s.expand(node)
    left, ends = s.contiguous(a, -1, a.dtype.wide), s.store(edges)
    result = s.allocate(node.output.dtype, node.output.shape)
    first, count = Symbol("first", late=True), Symbol("count", late=True)
    rows, home = (x.narrowed(0, first, count) for x in (left, result))

    kinds: list[tuple[list[Any], list[_Product]]] = []
    for expert in range(len(arrays[0])):
        product = _Product(expert, _scheduled(s, node.op, rows, [x[expert] for x in arrays], home))
        form = product.form
        if (alike := next((members for known, members in kinds if known == form), None)) is None:
            kinds.append((form, alike := []))
        alike.append(product)

    for _, members in kinds:
        trip, member = Symbol("trip", late=True), Symbol("member", late=True)
        table = _work_table(s, ends, np.array([product.expert for product in members]))
        body = [Read((member, first, count), table.item(trip)), *_shared_steps(members, member)]
        s.steps.append(Repeat(trip, table.shape[0], body))
    return result


def _work_table(s: Scheduler, edges: Formula, experts: Array) -> Formula:
    """For each of `experts` that has rows: its place among them, its first row, and its number of rows."""
    g = Builder()
    given = g.input(TensorType(edges.dtype, edges.shape), binds=())
    starts, stops = (g.gather(given, 0, g.constant(experts + at)) for at in (0, 1))
    used = g.emit(NonZero(Symbol("experts", late=True)), starts < stops)
    table = g.stack([used, g.gather(starts, 0, used), g.gather(stops - starts, 0, used)], 1)
    return s.copy(s.add_graph(g.finish([table]), [edges])[0])


def _scheduled(
    s: Scheduler, op: GroupedMatMul, rows: Formula, parts: Sequence[Array], home: Formula
) -> list[Step]:
    """In a scheduler of its own, whose unpacked codes do not outlive it."""
    g, inner = Builder(), Scheduler(s.lowerings, s.target)
    product = op.product(g, g.input(TensorType(rows.dtype, rows.shape), binds=()), *map(g.constant, parts))
    inner.origin = s.origin
    inner.add_graph(g.finish([product]), [rows], [home])
    return inner.steps


def _shared_steps(members: Sequence[_Product], member: Symbol) -> list[Step]:
    """The first member's steps, changed to read the weights of the one that `member` numbers."""
    by_role = zip(*(product.weights for product in members), strict=True)
    stacks = {buffers[0]: _stacked(buffers) for buffers in by_role}

    def redirected(load: Load) -> Load:
        if load.buffer not in stacks:
            return load
        stack = stacks[load.buffer]
        return replace(load, buffer=stack, offset=load.offset + member * stack.shape[1])

    for kernel in members[0].kernels:
        kernel.operands = tuple(
            Formula(x.shape, map_loads(x.expression, redirected)) for x in kernel.operands
        )
    return members[0].steps


def _stacked(buffers: Sequence[Buffer]) -> Buffer:
    """A row for each, which starts on a cache line."""
    arrays = [buffer.contents for buffer in buffers if buffer.contents is not None]
    size, line = arrays[0].size, CACHE_LINE // arrays[0].itemsize
    stack = np.zeros((len(arrays), -(-size // line) * line), arrays[0].dtype)
    for row, array in zip(stack, arrays, strict=True):
        row[:size].reshape(array.shape)[...] = array
    return Buffer(buffers[0].dtype, stack.shape, stack)
