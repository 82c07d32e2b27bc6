"""How far two correct implementations may differ in a node's results."""

import math

import ml_dtypes
import numpy as np

from tests.fuzz.peer import is_float, need

_EXACT_BITS = 20  # results this short were not rounded, whatever the order of their sums
_ROUNDING = {"float32": 5e-6, "float64": 1e-13}  # in one operator, as a share of its largest number
_MAX_ERROR = 0.03  # of the largest result; a comparison would prove little beyond it

_MOVING = """Cast Compress Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Identity If Loop
    Pad Reshape ReverseSequence ScatterElements ScatterND Slice SpaceToDepth Split Squeeze Tile Transpose
    Trilu Unsqueeze Where"""
_PLAIN = "Abs Add Ceil Conv CumSum Floor Gemm MatMul Max Min Mul Neg ReduceSum Round Sub Sum"
_EXACT = f"""{_MOVING} {_PLAIN} Clip ConstantOfShape DequantizeLinear MaxPool OneHot Range ReduceMax ReduceMin
    Relu Sign TopK Unique""".split()
_DEFINED_FOR_NAN = f"""{_MOVING} {_PLAIN} Cos Div Equal Erf Exp Greater GreaterOrEqual IsInf IsNaN Less
    LessOrEqual Log Pow Reciprocal ReduceMean Shape Sin Softmax Sqrt Tanh""".split()


def magnitude(arrays):
    """The largest finite element."""
    sizes = (np.abs(x.astype(float)) for x in arrays)
    return max((size.max(initial=0, where=np.isfinite(size)) for size in sizes), default=0)


def is_finite(arrays):
    return all(np.isfinite(x.astype(float)).all() for x in arrays)


def distance(a, b):
    """The largest difference. It is infinite unless NaN and infinity are in the same places."""
    a, b = a.astype(float), b.astype(float)
    differ = (a != b) & ~(np.isnan(a) & np.isnan(b))
    return np.nan_to_num(np.abs(a[differ] - b[differ]), nan=np.inf, posinf=np.inf).max(initial=0)


def errors_of(case, peer):
    """For each result of a case's one node: its own rounding, and what it makes of its operands' errors."""
    (node,), operands = case.nodes, case.sources()
    operator = "Winograd" if node.op_type == "Conv" and case.winograd else node.op_type
    results = list(zip(*peer.results, strict=True))
    arrays = [x for operand in operands for x in operand.arrays if is_float(x.dtype)]
    need(operator in _DEFINED_FOR_NAN or all(map(is_finite, [arrays, *results])))
    if operator == "Shape":
        return [0]
    is_exact = all(operand.is_exact for operand in operands)
    need(is_exact or all(map(is_float, peer.dtypes)))  # one bit could decide an integer or a truth
    inherited = [0] * len(results) if is_exact else _inherited(peer, operands)
    errors = []
    for result, dtype, error in zip(results, peer.dtypes, inherited, strict=True):
        size = max(magnitude(result), 1)
        if is_float(dtype) and not (is_exact and _is_exact(operator, result, dtype)):
            # Attention's scale is a float32, whatever the type of its operands.
            precision = "float32" if operator == "Attention" else result[0].dtype.name
            error += _ROUNDING[precision] * max(size, magnitude(arrays))
            error += float(ml_dtypes.finfo(dtype).eps) * size
        need(error <= _MAX_ERROR * size)
        errors.append(error)
    return errors


def _is_exact(operator, arrays, dtype):
    if operator not in _EXACT:
        return False
    step = 2.0 ** (math.frexp(magnitude(arrays))[1] - _EXACT_BITS)
    is_short = not any((x[np.isfinite(x)] % step).any() for x in arrays)
    return is_short and (operator == "Cast" or not any(distance(x, x.astype(dtype)) for x in arrays))


def _inherited(peer, operands):
    """Runs the node again, with its operands moved by their errors: mostly one way, and then the other."""
    errors, numbers = [0] * len(peer.dtypes), np.random.default_rng(0)
    fed = [x for x in operands if not x.is_constant]
    for run, results in enumerate(peer.results):
        noise = {x: x.error * np.where(numbers.random(x.arrays[run].shape) < 0.75, 1, -1) for x in fed}
        for sign in (1, -1):
            moved = peer.run({x.name: _moved(x.arrays[run], sign * noise[x]) for x in fed})
            errors = list(map(max, errors, map(distance, results, moved)))
    return errors


def _moved(x, noise):
    return np.asarray(x + noise).astype(x.dtype) if noise.any() else x
