"""Follows wild numbers, such as one -1e9 among ordinary ones, through a node.

The elements that they do not reach keep their ordinary tolerance, so a spoilt neighbour stands out.
"""

import ml_dtypes
import numpy as np

from tests.fuzz.peer import is_float, need
from tests.fuzz.rounding import MOVING, ROUNDING, directions, gaps, magnitude
from tests.fuzz.values import Mark, Wild

# Fill values, markers for missing data, and what is near the end of float32.
NUMBERS = [-1e9, -1e9, 1e9, -9999, 1e20, 3e38, -3.4e38, np.nan, np.inf]

_NEVER_OVERFLOWING = f"""{MOVING} Abs Atan Ceil Clip Elu Erf Floor Gelu HardSigmoid LeakyRelu Max MaxPool Min
    Neg ReduceMax ReduceMin Relu Round Sigmoid Sign Softmax Softplus Tanh""".split()
_PERIODIC = ["Cos", "Mod", "Sin", "Tan"]
_GATED = ["GRU", "LSTM"]  # ONNX Runtime's gates never quite close, so a share of a wild state gets through
_PLACED_BY_FLOATS = ["GridSample", "Resize", "RoiAlign", "Upsample"]
_HEADROOM = 32  # a rewrite may scale a number by about this much on the way to the same result


def planted(array, places, number):
    """An input with a wild number in some places. A narrow float gets the wildest that it can hold."""
    if np.isfinite(number):
        limit = 0.999 * _largest(array.dtype)
        number = np.clip(number, -limit, limit)
    wild, marks = array.copy(), np.zeros(array.shape, np.int8)
    wild.flat[places], marks.flat[places] = number, Mark.REACHED if np.isfinite(number) else Mark.UNKNOWN
    return Wild(wild, marks, ROUNDING["float32"] * magnitude([wild]))


def wild_results(operator, fed, peer, ordinary):
    """A `Wild` or None for each of a node's `ordinary` results."""
    wilds = {name: x.wild for name, x in fed.items() if x.wild}
    if not wilds:
        return [None] * len(ordinary)
    need(operator not in _PLACED_BY_FLOATS or list(wilds) == list(fed)[:1])
    feeds = {name: x.in_wild_run.array for name, x in fed.items()}
    results = peer.run(feeds)
    need(all(y.shape == value.arrays[0].shape for y, value in zip(results, ordinary, strict=True)))

    def moved_by(changes):
        moves = [np.zeros(y.shape) for y in results]
        for change in changes:
            others = peer.run(feeds | change)
            need(all(y.shape == other.shape for y, other in zip(results, others, strict=True)))
            moves = list(map(np.maximum, moves, map(gaps, results, others)))
        return moves

    reach, doubt = (moved_by(_probes(wilds, mark)) for mark in (Mark.REACHED, Mark.UNKNOWN))
    inherited = moved_by(_noises(fed))
    if operator in _GATED:
        leak = ROUNDING["float32"] * max(
            magnitude([x.array[x.marks == Mark.REACHED]]) for x in wilds.values()
        )
        inherited = [error + leak for error in inherited]
    is_beyond = operator in _PERIODIC or (operator not in _NEVER_OVERFLOWING and _squares_overflow(wilds))
    outcomes = []
    for y, value, reached, unknown, error in zip(results, ordinary, reach, doubt, inherited, strict=True):
        reached = (reached > 0) | (gaps(y.astype(value.dtype), value.arrays[0]) > 0)
        unknown = (unknown > 0) | np.isinf(error) | is_beyond
        if operator in _GATED:  # its gates also turn NaN into a number, which then hides what reached it
            unknown = unknown | unknown.any(-1, keepdims=True)
        outcomes.append(_marked(operator, y, value, reached, unknown, error) if reached.any() else None)
    return outcomes


def _marked(operator, y, ordinary, reached, unknown, inherited):
    dtype = ordinary.dtype
    if not is_float(dtype):
        need(dtype.kind == "b")  # an integer that nobody knows might be used as an index or a size
        return Wild(y, np.asarray(reached * Mark.UNKNOWN, np.int8), 0)
    largest = min(_largest(dtype), _largest(y.dtype))  # ONNX Runtime may have worked on a narrower copy
    limit = largest / (1 if operator in _NEVER_OVERFLOWING else _HEADROOM)
    unknown = reached & (unknown | ~(np.abs(y) <= limit))
    judged = reached & ~unknown
    rounding = (ROUNDING["float32"] + float(ml_dtypes.finfo(dtype).eps)) * magnitude([y[judged]])
    error = ordinary.error + rounding + np.max(inherited, initial=0, where=judged)
    return Wild(y.astype(dtype), np.asarray(judged * Mark.REACHED + unknown * Mark.UNKNOWN, np.int8), error)


def _largest(dtype):
    return float(ml_dtypes.finfo(dtype).max)


def _squares_overflow(wilds):
    return any(
        magnitude([x.array[x.marks == Mark.REACHED]]) > _largest(x.array.dtype) ** 0.5 / _HEADROOM
        for x in wilds.values()
        if is_float(x.array.dtype)
    )


def _probes(wilds, mark):
    """Other contents for the elements with at least this mark. Whatever depends on them must then change."""
    chosen = {name: x for name, x in wilds.items() if (x.marks >= mark).any()}
    for number, truth in [(np.nan, True), (1e30, False), (-1e30, False)] if chosen else []:
        yield {
            name: np.where(x.marks >= mark, truth if x.array.dtype == bool else number, x.array.astype(float))
            for name, x in chosen.items()
        }


def _noises(fed):
    """The float operands, moved by their errors one way and then the other."""
    numbers, moves = np.random.default_rng(0), {}
    for name, x in fed.items():
        if is_float(x.dtype):
            wild = x.in_wild_run
            # Of unequal sizes, so that the moves of two equal numbers do not cancel.
            shares = directions(numbers, wild.marks.shape) * numbers.uniform(0.5, 1, wild.marks.shape)
            moves[name] = wild.array.astype(float), np.where(wild.marks, wild.error, x.error) * shares
    return [{name: x + sign * noise for name, (x, noise) in moves.items()} for sign in (1, -1)]
