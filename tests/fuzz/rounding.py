"""How far two correct implementations may differ in a node's results."""

import math

import ml_dtypes
import numpy as np

from graphkiln.ir import DType
from tests.fuzz.peer import is_float, need

ROUNDING = {"float32": 5e-6, "float64": 1e-13}  # in one operator, as a share of its largest number
_EXACT_BITS = 20  # results this short were not rounded, whatever the order of their sums
_MAX_ERROR = 0.03  # of the largest result; a comparison would prove little beyond it
_MAX_FLOAT8 = 400

MOVING = """Compress Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Identity Pad Reshape
    ReverseSequence Slice SpaceToDepth Split Squeeze Tile Transpose Trilu Unsqueeze Where"""
_PLAIN = """Abs Add Cast Ceil Conv ConvTranspose CumSum Floor Gemm MatMul Max Min Mul Neg ReduceSum Round Scan
    ScatterElements ScatterND Sub Sum"""
_EXACT = f"""{MOVING} {_PLAIN} Clip ConstantOfShape DequantizeLinear MaxPool OneHot Range ReduceMax ReduceMin
    Relu Sign TopK Unique""".split()
_DEFINED_FOR_NAN = f"""{MOVING} {_PLAIN} Cos Div Equal Erf Exp Greater GreaterOrEqual IsInf IsNaN Less
    LessOrEqual Log Pow Reciprocal ReduceMean Shape Sin Softmax Sqrt Tanh""".split()


def magnitude(arrays):
    """The largest finite element."""
    sizes = (np.abs(x.astype(float)) for x in arrays)
    return max((size.max(initial=0, where=np.isfinite(size)) for size in sizes), default=0)


def is_finite(arrays):
    return all(np.isfinite(x).all() for x in arrays if is_float(x.dtype))


def gaps(a, b):
    """The difference in each element. It is infinite unless NaN and infinity are in the same places."""
    a, b = a.astype(float), b.astype(float)
    with np.errstate(invalid="ignore"):
        gap = np.abs(a - b)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.where(np.isnan(gap), np.inf, gap))


def distance(a, b):
    return gaps(a, b).max(initial=0)


def errors_of(operator, operands, fed, peer, runs, *, may_be_exact):
    """For each result of a node: its own rounding, and what it makes of its operands' errors.

    `fed` has the operands that are no constants, by name, and `runs` has the peer's results for each run.
    """
    results = list(zip(*runs, strict=True))
    arrays = [x for operand in operands if is_float(operand.dtype) for x in operand.arrays]
    need(operator in _DEFINED_FOR_NAN or all(map(is_finite, [arrays, *results])))
    if operator == "Shape":
        return [0]
    if operator == "Cast":
        need(_can_hold(DType.of(peer.dtypes[0]), operands[0]))
    is_exact = all(operand.is_exact for operand in operands)
    need(is_exact or all(map(is_float, peer.dtypes)))  # one bit could decide an integer or a truth
    inherited = [0] * len(results) if is_exact else _inherited(peer, fed, runs)
    errors = []
    for result, dtype, error in zip(results, peer.dtypes, inherited, strict=True):
        if is_float(dtype) and not (is_exact and may_be_exact and _is_exact(operator, result, dtype)):
            size = max(magnitude(result), 1)
            # Attention's scale is a float32, whatever the type of its operands.
            precision = "float32" if operator == "Attention" else result[0].dtype.name
            error += ROUNDING[precision] * max(size, magnitude(arrays))
            error += float(ml_dtypes.finfo(dtype).eps) * size
            need(error <= _MAX_ERROR * size)
        errors.append(error)
    return errors


def _can_hold(target, x):
    """ONNX leaves open what a float becomes in a type that cannot hold it."""
    if target.is_integer and (is_float(x.dtype) or target.bits < 8):
        low, high = target.extremes
        fits = all(((low <= y.astype(float)) & (y.astype(float) <= high)).all() for y in x.arrays)
        return fits and (target.bits >= 8 or not is_float(x.dtype))
    if target.is_float and target.bits == 8:
        return x.is_exact and is_finite(x.arrays) and magnitude(x.arrays) < _MAX_FLOAT8
    return True


def _is_exact(operator, arrays, dtype):
    if operator not in _EXACT:
        return False
    steps_in_one = 2.0 ** (_EXACT_BITS - math.frexp(magnitude(arrays))[1])
    scaled = (x[np.isfinite(x)].astype(float) * steps_in_one for x in arrays)
    if not all((x == np.rint(x)).all() for x in scaled):
        return False
    return operator == "Cast" or not any(x.dtype != dtype and distance(x, x.astype(dtype)) for x in arrays)


def _inherited(peer, fed, runs):
    """Runs the node again, with its operands moved by their errors: mostly one way, and then the other."""
    errors, numbers = [0] * len(peer.dtypes), np.random.default_rng(0)
    for run, results in enumerate(runs):
        noise = {
            name: x.error * directions(numbers, x.arrays[run].shape) for name, x in fed.items() if x.error
        }
        for sign in (1, -1):
            feeds = {name: x.arrays[run] for name, x in fed.items()}
            feeds |= {
                name: np.asarray(feeds[name] + sign * x).astype(fed[name].dtype) for name, x in noise.items()
            }
            moved = peer.run(feeds)
            need(all(a.shape == b.shape for a, b in zip(results, moved, strict=True)))
            errors = list(map(max, errors, map(distance, results, moved)))
    return errors


def directions(numbers, shape):
    return np.where(numbers.random(shape) < 0.75, 1, -1)
