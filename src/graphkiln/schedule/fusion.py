"""Joins neighbouring steps, once it is known who reads each buffer."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Set

from graphkiln.ir import dims
from graphkiln.schedule.expressions import Buffer, Result, loads, map_loads
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.steps import Kernel, Map, Schedule, Spread, Step, flattened
from graphkiln.schedule.strides import dense_strides, inverse, order_of

_MAX_SINKING = 16  # steps that a Spread may move past to meet another


def fuse(schedule: Schedule) -> None:
    _drop_unread(schedule)
    steps = list(flattened(schedule.steps))
    readers = Counter(buffer for step in steps for buffer in set(step.reads))
    writers = Counter(buffer for step in steps for buffer in step.writes)
    passing = {buffer for buffer in writers if readers[buffer] == writers[buffer] == 1}
    passing.difference_update(schedule.outputs)
    for block in schedule.blocks():
        block[:] = _join_spreads(_attach_epilogues(block, passing))


def _drop_unread(schedule: Schedule) -> None:
    """A node with several results may store some that nothing needs."""
    needed = {*schedule.outputs, *_reads(*schedule.steps)}
    for block in schedule.blocks():
        block[:] = [step for step in block if not (_is_map(step) and needed.isdisjoint(step.writes))]


def _is_map(step: Step) -> bool:
    return isinstance(step, Kernel) and isinstance(step.routine, Map)


def _attach_epilogues(block: list[Step], passing: Set[Buffer]) -> list[Step]:
    """Where a map is the only reader of a kernel's result, that kernel takes over its place and work.

    Another map does so only for a plain copy, by writing to the copy's destination.
    """
    steps: list[Step | None] = list(block)
    producers: dict[Buffer, tuple[int, Kernel]] = {}
    dependants: defaultdict[Buffer, list[Buffer]] = defaultdict(list)  # the producers that read each buffer
    for position, step in enumerate(block):
        if not isinstance(step, Kernel):
            continue
        for buffer in step.writes:  # a kernel cannot move past a change to what it reads
            for dependant in dependants.pop(buffer, ()):
                producers.pop(dependant, None)
        fused = None
        if _is_map(step):
            candidates = {producers[buffer] for buffer in step.reads if buffer in producers}
            for earlier, producer in sorted(candidates, reverse=True):
                if fused := _with_epilogue(producer, step):
                    steps[earlier], steps[position] = None, fused
                    break
        can_absorb = _is_map(step) or step.routine.fuses_along is not None
        if can_absorb and not fused and step.writes[0] in passing:
            producers[step.writes[0]] = position, step
            for buffer in step.reads:
                dependants[buffer].append(step.writes[0])
    return [step for step in steps if step]


def _with_epilogue(producer: Kernel, consumer: Kernel) -> Kernel | None:
    made, (formula,), (destination,) = producer.results[0], consumer.operands, consumer.results
    if _is_map(producer) and not formula.is_stored:
        return None
    reads = [load for load in loads(formula.expression) if load.buffer is made.buffer]
    if len(reads) > 1 or reads[0].lookups or reads[0].offset != 0:
        return None
    read_order, made_order = order_of(reads[0].strides), order_of(made.strides)
    if reads[0].strides != dense_strides(formula.shape, read_order):
        return None
    if made.strides != dense_strides(made.shape, made_order):
        return None
    if dims.product(made.shape) != dims.product(formula.shape):
        return None

    def in_producer_axes(x: Formula) -> Formula | None:
        reshaped = x.transposed(read_order).reshaped([made.shape[axis] for axis in made_order])
        return reshaped and reshaped.transposed(inverse(made_order))

    expression = map_loads(formula.expression, lambda x: Result(x.dtype) if x.buffer is made.buffer else x)
    epilogue, result = in_producer_axes(Formula(formula.shape, expression)), in_producer_axes(destination)
    moving = [axis for axis in made_order if made.shape[axis] != 1]
    axis = moving[-1] if _is_map(producer) and moving else producer.routine.fuses_along
    if epilogue is None or result is None or axis is None or not result.is_contiguous_along(axis):
        return None
    if any(load.buffer and load.strides[axis] not in (0, 1) for load in loads(epilogue.expression)):
        return None
    origin = tuple(dict.fromkeys(producer.origin + consumer.origin))
    work = None if _is_map(producer) else epilogue.expression
    return Kernel(producer.routine, producer.operands, (result, *producer.results[1:]), origin, work)


def _join_spreads(block: list[Step]) -> list[Step]:
    """Independent spreads, such as the two directions of a recurrence, run side by side."""
    steps: list[Step] = []
    for step in block:
        if isinstance(step, Spread) and (earlier := _take_independent_spread(steps, step)):
            step = Spread(earlier.groups + step.groups, tuple(dict.fromkeys(earlier.origin + step.origin)))
        steps.append(step)
    return steps


def _take_independent_spread(steps: list[Step], spread: Spread) -> Spread | None:
    """Remove the last spread from `steps`, if nothing from there up to `spread` needs its results.

    Nor may anything on the way change what it reads.
    """
    needed, changed = _reads(spread), set()
    for back, earlier in enumerate(reversed(steps[-_MAX_SINKING:]), 1):
        if isinstance(earlier, Kernel):
            needed.update(earlier.reads)
            changed.update(earlier.writes)
        elif (
            isinstance(earlier, Spread)
            and needed.isdisjoint(_writes(earlier))
            and changed.isdisjoint(_reads(earlier))
        ):
            del steps[-back]
            return earlier
        else:
            break
    return None


def _reads(*steps: Step) -> set[Buffer]:
    return {buffer for inner in flattened(steps) for buffer in inner.reads}


def _writes(step: Step) -> set[Buffer]:
    return {buffer for inner in flattened([step]) for buffer in inner.writes}
