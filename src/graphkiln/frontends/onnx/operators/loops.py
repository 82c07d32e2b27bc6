"""Loop, and `repeat`, with which other importers build the IR's one loop too.

Where they can, all trips share one body (`rolled_loops.py`). If they differ in a rank or an axis, the first
are imported one by one (`unrolled_loops.py`). If even that fails, the loop is left to `interpreting.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from graphkiln.errors import ModelError, NeedsExample
from graphkiln.frontends.onnx.lowering import Subgraph
from graphkiln.frontends.onnx.merging import RanksDiffer
from graphkiln.frontends.onnx.operators.branches import truth
from graphkiln.frontends.onnx.operators.rolled_loops import Remainder, Step, roll
from graphkiln.frontends.onnx.operators.unrolled_loops import Unrolling
from graphkiln.frontends.onnx.registry import importer
from graphkiln.frontends.onnx.sizes import one_size, scalar
from graphkiln.frontends.onnx.syntax import Body
from graphkiln.ir import DType, Value
from graphkiln.ops import Builder
from graphkiln.ops.eager import EagerBuilder

_MAX_PEELED = 2  # a value that starts as a scalar needs one trip to take its rank, and a copy of it two
_MAX_UNROLLED = 16  # enough for a trip for each axis; the code grows with every one
_MAX_COPIES = 128  # in one nest of loops, where each level multiplies them


@importer("Loop")
def loop(
    g: Builder, limit: Value | None, condition: Value | None, *initial: Value, body: Subgraph
) -> list[Value]:
    if len(body.body.inputs) < 2 or not body.body.outputs:
        raise ModelError("its body must take the iteration and the condition, and give a condition")
    is_counted = limit is not None and condition is None and not _may_break(body.body)

    def as_declared(x: Value, position: int) -> Value:
        declared = body.body.declared[body.body.inputs[position]]
        return g.reshape(x, (1,) * len((declared and declared.shape) or ()))

    def step(iteration: Value, *carried: Value) -> list[Value]:
        more, *results = body(as_declared(iteration, 0), as_declared(g.constant(True), 1), *carried)
        return [g.constant(True) if is_counted else truth(g, more), *results]

    trips = g.constant(DType.INT64.extremes[1]) if limit is None else g.cast(scalar(g, limit), DType.INT64)
    starts = g.constant(True) if condition is None else truth(g, condition)
    return _build(g, Remainder(step, trips, starts, initial, is_loop_node=True), body)


def _may_break(body: Body) -> bool:
    """ONNX has a loop with only a count ignore its body's condition. But ONNX Script writes `break` so."""
    fixed = {body.inputs[1], *body.constants}
    for call in body.calls:
        if fixed.issuperset(call.reads()):
            fixed.update(call.outputs)
    return body.outputs[0] not in fixed


def repeat(
    g: Builder, limit: Value, step: Step, initial: Sequence[Value], body: Subgraph | None = None
) -> list[Value]:
    """A loop of `limit` trips. `body` is the model's own subgraph, if that is what `step` imports."""
    return _build(g, Remainder(step, limit, g.constant(True), initial), body)


def _build(g: Builder, whole: Remainder, body: Subgraph | None) -> list[Value]:
    if isinstance(g, EagerBuilder) and len(g.scopes) == 1:
        trips = Unrolling(g, whole, body)
        while trips.goes_on().data:
            trips.add_trip()
        return trips.finished()
    try:
        with g.tentatively():
            return roll(g, whole, body.memory if body else set())
    except (RanksDiffer, NeedsExample) as error:
        cause = str(error)
    with suppress(ModelError):  # an error in some trip counts only for a run that gets so far
        if body and (results := _with_trips_apart(g, Unrolling(g, whole, body), body)) is not None:
            return results
    raise NeedsExample(cause)


def _with_trips_apart(g: Builder, trips: Unrolling, body: Subgraph) -> list[Value] | None:
    """Take trips off the front until the rest can share a body, or a short fixed count is used up."""
    while True:
        goes_on, may_peel = trips.goes_on(), trips.rest.done < _MAX_PEELED
        if goes_on.data is None and not may_peel:
            return None
        if not g.assume(one_size(g, goes_on), 1):
            return trips.finished()
        if trips.rest.done >= _MAX_UNROLLED or body.count_copy() > _MAX_COPIES:
            return None
        trips.add_trip()
        if may_peel and _may_have_several_left(trips.rest):
            with suppress(RanksDiffer, NeedsExample), g.tentatively():
                return trips.followed_by(roll(g, trips.rest, body.memory))


def _may_have_several_left(rest: Remainder) -> bool:
    return rest.limit.data is None or int(rest.limit.data) > rest.done + 1
