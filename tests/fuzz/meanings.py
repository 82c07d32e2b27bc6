"""The operators that run subgraphs or hold containers, on the values of one run.

ONNX Runtime would give their results, but not the rounding on each trip, nor what wild numbers reach there.
A subgraph comes as a function. `test_random_models.py` holds all this to ONNX Runtime.
"""

import numpy as np

from tests.fuzz.peer import need
from tests.fuzz.values import Value, rearranged

_MAX_TRIPS = 9
_MAX_ITEMS = 9


def _number(x):
    need(not x.wild)
    return x.arrays[0].item()


def _scalar(number):
    return Value([np.array(number)])


def _taken(x, axis, index):
    return rearranged(lambda array: np.take(array, index, axis), x)


def _stacked(parts, axis=0):
    need(len({x.arrays[0].shape for x in parts}) == 1)  # with no parts, the result's shape is anyone's guess
    return rearranged(lambda *arrays: np.stack(arrays, axis), *parts)


def _if(condition, *, then_branch, else_branch):
    return then_branch() if _number(condition) else else_branch()


def _loop(limit, condition, *carried, body):
    is_counted = condition is None
    trips, rows, goes_on = 0, [], is_counted or _number(condition)
    while goes_on and (limit is None or trips < _number(limit)):
        need(trips < _MAX_TRIPS)
        condition, *results = body(_scalar(trips), _scalar(True), *carried)
        goes_on, trips, carried = _number(condition), trips + 1, results[: len(carried)]
        need(goes_on or not is_counted)  # ONNX ignores the condition then, and ONNX Runtime does not
        rows.append(results[len(carried) :])
    return [*carried, *map(_stacked, zip(*rows, strict=True))]


def _scan(*inputs, body, num_scan_inputs, **layout):
    states, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]

    def each(attribute, values):
        return layout.get(attribute, [0] * len(values))

    axes, ways = each("scan_input_axes", scanned), each("scan_input_directions", scanned)
    length, rows = scanned[0].arrays[0].shape[axes[0]], []
    need(0 < length <= _MAX_TRIPS)
    for trip in range(length):
        slices = (_taken(x, a, ~trip if way else trip) for x, a, way in zip(scanned, axes, ways, strict=True))
        results = body(*states, *slices)
        states = results[: len(states)]
        rows.append(results[len(states) :])
    columns = list(zip(*rows, strict=True))
    outputs = zip(
        columns, each("scan_output_axes", columns), each("scan_output_directions", columns), strict=True
    )
    return [*states, *(_stacked(parts[::-1] if way else parts, axis) for parts, axis, way in outputs)]


def _map(first, *rest, body):
    need(first)
    rows = [body(x, *(y[at] if isinstance(y, list) else y for y in rest)) for at, x in enumerate(first)]
    return list(map(list, zip(*rows, strict=True)))


def _place(items, position, room=0):
    at = _number(position)
    need(-len(items) <= at < len(items) + room)
    return at + len(items) if at < 0 else at


def _insert(items, x, position=None):
    at = _place(items, position, room=1) if position else len(items)
    return [[*items[:at], x, *items[at:]]]


def _erase(items, position=None):
    at = _place(items, position or _scalar(-1))
    return [items[:at] + items[at + 1 :]]


def _split(x, split=None, *, axis, keepdims):
    size = x.arrays[0].shape[axis]
    if split is None:
        parts = [[at] if keepdims else at for at in range(size)]
    else:
        lengths = split.arrays[0]
        cuts = np.cumsum(lengths)[:-1] if lengths.ndim else range(lengths, size, lengths)
        parts = np.split(np.arange(size), cuts)
    need(size and len(parts) <= _MAX_ITEMS)
    return [[_taken(x, axis, part) for part in parts]]


def _concat(items, *, axis, new_axis):
    if new_axis:
        return [_stacked(items, axis)]
    need(items and all(-x.rank <= axis < x.rank for x in items))
    need(len({tuple(np.delete(x.arrays[0].shape, axis)) for x in items}) == 1)
    return [rearranged(lambda *arrays: np.concatenate(arrays, axis), *items)]


def _element(optional):
    need(optional)
    return list(optional)


MEANINGS = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": _map,
    "SequenceEmpty": lambda dtype: [[]],
    "SequenceConstruct": lambda *items: [list(items)],
    "SequenceLength": lambda items: [_scalar(len(items))],
    "SequenceAt": lambda items, position: [items[_place(items, position)]],
    "SequenceInsert": _insert,
    "SequenceErase": _erase,
    "SplitToSequence": _split,
    "ConcatFromSequence": _concat,
    "Optional": lambda *item, type=None: [item],
    "OptionalHasElement": lambda optional: [_scalar(bool(optional))],
    "OptionalGetElement": _element,
}
