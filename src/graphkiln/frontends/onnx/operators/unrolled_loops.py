"""Trips of a loop that are imported one by one, because they differ in a rank or an axis."""

from __future__ import annotations

from collections.abc import Sequence

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.declarations import Declared
from graphkiln.frontends.onnx.lowering import Subgraph
from graphkiln.frontends.onnx.merging import local_symbols
from graphkiln.frontends.onnx.operators.rolled_loops import Remainder
from graphkiln.ir import DType, Value, dims
from graphkiln.ops import Builder
from graphkiln.ops.control import UNEVEN_STACK

_SLICES = f"{UNEVEN_STACK}: its sizes"


class Unrolling:
    """`rest` is the loop that remains after the trips so far."""

    def __init__(self, g: Builder, rest: Remainder, body: Subgraph | None) -> None:
        self._g, self.rest, self._body = g, rest, body
        self._slices: list[Sequence[Value]] = []

    def goes_on(self) -> Value:
        return self.rest.condition & (self.rest.limit > self.rest.done)

    def add_trip(self) -> None:
        g, rest = self._g, self.rest
        g.unrolled.append(rest.done)
        try:
            condition, *results = rest.checked_step(g.constant(rest.done), rest.carried)
        finally:
            g.unrolled.pop()
        count = len(rest.carried)
        self.rest = rest._replace(condition=condition, carried=results[:count], done=rest.done + 1)
        self._slices.append(results[count:])

    def finished(self) -> list[Value]:
        """The loop's results, if it has no more trips."""
        columns = zip(*self._slices, strict=True)
        stacks = [self._stacked(column) for column in columns] if self._slices else self._empty_stacks()
        return [*self.rest.carried, *stacks]

    def followed_by(self, results: Sequence[Value]) -> list[Value]:
        """The loop's results, given those of the rest."""
        g, count = self._g, len(self.rest.carried)
        stacks = list(results[count:])
        for position, column in enumerate(zip(*self._slices, strict=True)):
            head, tail = self._stacked(column), stacks[position]
            if head.rank != tail.rank:
                raise ModelError(UNEVEN_STACK)
            trips = tail.shape[0]  # with none, the other sizes mean nothing
            for a, b in zip(head.shape[1:], tail.shape[1:], strict=True):
                g.require((a - b) * dims.minimum(trips, 1), "==", 0, UNEVEN_STACK)
            stacks[position] = g.concat([head, g.reshape(tail, (trips, *head.shape[1:]))], 0)
        return [*results[:count], *stacks]

    def _stacked(self, slices: Sequence[Value]) -> Value:
        return self._g.stack([self._g.with_shape(x, slices[0].shape, _SLICES) for x in slices], 0)

    def _empty_stacks(self) -> list[Value]:
        g, rest = self._g, self.rest
        try:
            with g.subgraph() as scope:
                slices = rest.checked_step(g.constant(0), rest.carried)[1 + len(rest.carried) :]
        except ModelError:
            if self._body is None:
                raise
            body = self._body.body
            names = body.outputs[rest.is_loop_node + len(rest.carried) :]
            return [_empty_stack(g, body.declared[name]) for name in names]
        unknown = dict.fromkeys(local_symbols(scope), 0)
        return [g.full((0, *(dims.substitute(d, unknown) for d in x.shape)), 0, x.dtype) for x in slices]


def _empty_stack(g: Builder, declared: Declared | None) -> Value:
    """For a body that makes no sense for its first inputs, only its declared types are left to go by."""
    if declared is None or not isinstance(declared.element, DType):
        return g.full((0,), 0, DType.FLOAT32)
    sizes = (size if isinstance(size, int) else 0 for size in declared.shape or ())
    return g.full((0, *sizes), 0, declared.element)
