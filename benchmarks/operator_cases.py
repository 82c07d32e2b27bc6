"""The operators and shapes that `operators.py` times: a realistic size of each, then awkward ones."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto


@dataclass(frozen=True)
class Random:
    """An input of the model, drawn evenly from `low` up to `high`."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    low: float = -3
    high: float = 3

    def array(self, rng: np.random.Generator) -> np.ndarray:
        values = rng.uniform(self.low, self.high, self.shape)
        return (values if "float" in self.dtype else np.floor(values)).astype(self.dtype)


@dataclass
class Case:
    """An operand that is not `Random` is a constant, or None if it is left out."""

    operator: str
    operands: tuple
    attributes: dict = field(default_factory=dict)
    outputs: int = 1

    @property
    def label(self) -> str:
        inputs = [x for x in self.operands if isinstance(x, Random)]
        shapes = dict.fromkeys("x".join(map(str, x.shape)) or "1" for x in inputs)
        types = [x.dtype for x in inputs[:1] if x.dtype != "float32"]
        constants = [np.asarray(x) for x in self.operands if not isinstance(x, Random | None)]
        shown = [
            str(x.tolist()) if x.size <= 8 and x.ndim < 2 else "w" + "x".join(map(str, x.shape))
            for x in constants
        ]
        settings = [f"{name}={value}" for name, value in self.attributes.items() if name != "pads"]
        return " ".join([self.operator, *types, *shapes, *shown, *settings]).replace(", ", ",")


def case(operator: str, *operands, outputs: int = 1, **attributes) -> Case:
    return Case(operator, operands, attributes, outputs)


def real(*shape: int, dtype: str = "float32", low: float = -3, high: float = 3) -> Random:
    return Random(shape, dtype, low, high)


def whole(*shape: int, high: int, dtype: str = "int64", low: int = 0) -> Random:
    return Random(shape, dtype, low, high)


def truths(*shape: int) -> Random:
    return Random(shape, "bool", 0, 2)


def weights(*shape: int, dtype: str = "float32") -> np.ndarray:
    scale = 0.1 if "float" in dtype else 10  # ONNX Runtime saturates on larger bytes, on some CPUs
    return (np.random.default_rng(0).standard_normal(shape) * scale).astype(dtype)


N = 1 << 18  # elements: a megabyte of float32, which stays in the last cache
MATRIX, PAIRS, COLUMN, ROW = (512, 512), (N // 2, 2), (N, 1), (1, N)
FEATURES, COLOUR, GREY = (1, 64, 56, 56), (1, 3, 240, 320), (1, 1, 480, 640)
HALF, SCALE, ZERO = np.float32(0.5), np.float32(0.05), np.uint8(128)


def elementwise() -> Iterator[Case]:
    domains = {
        (-3, 3): "Abs Asinh Atan Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish IsInf IsNaN "
        "LeakyRelu Mish Neg Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Tan Tanh "
        "ThresholdedRelu",
        (-0.99, 0.99): "Acos Asin Atanh",
        (1, 9): "Acosh Log Reciprocal Sqrt",
    }
    for (low, high), names in domains.items():
        yield from (case(name, real(N, low=low, high=high)) for name in names.split())
    for name in ("Exp", "Log", "Sigmoid", "Sin", "Sqrt", "Tanh"):
        yield case(name, real(N, dtype="float64", low=0.1))
    binary = "Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mul PRelu Sub Sum"
    yield from (case(name, real(N), real(N)) for name in binary.split())
    for dtype in ("float32", "float64"):
        yield case("Pow", real(N, dtype=dtype, low=0.1), real(N, dtype=dtype))
        yield case("Mod", real(N, dtype=dtype), real(N, dtype=dtype), fmod=1)
    for name in ("Div", "Mod", "Mul", "Pow"):
        for dtype in ("int32", "int64"):
            yield case(name, whole(N, high=1000, dtype=dtype), whole(N, low=1, high=4, dtype=dtype))
    for name in ("BitwiseAnd", "BitwiseOr", "BitwiseXor"):
        yield case(name, *[whole(N, high=256, dtype="uint8")] * 2)
    yield case("BitwiseNot", whole(N, high=256, dtype="int32"))
    yield case("BitShift", *[whole(N, high=8, dtype="uint32")] * 2, direction="LEFT")
    yield from (case(name, truths(N), truths(N)) for name in ("And", "Or", "Xor"))
    yield case("Not", truths(N))
    yield case("Where", truths(N), real(N), real(N))
    yield case("Clip", real(N), -HALF, HALF)
    for rows, columns in (MATRIX, PAIRS, COLUMN):
        yield case("Add", real(rows, columns), real(columns))
    yield case("Mul", real(*PAIRS), real(N // 2, 1))
    for dtype in (
        TensorProto.FLOAT16,
        TensorProto.INT32,
        TensorProto.INT64,
        TensorProto.UINT8,
        TensorProto.BOOL,
    ):
        yield case("Cast", real(N, low=0), to=dtype)
    yield from (case("Cast", whole(N, high=99, dtype=x), to=TensorProto.FLOAT) for x in ("uint8", "int64"))
    yield case("QuantizeLinear", real(N), SCALE, ZERO)
    yield case("DequantizeLinear", whole(N, high=256, dtype="uint8"), SCALE, ZERO)
    yield case("DynamicQuantizeLinear", real(N), outputs=3)


def along_axes() -> Iterator[Case]:
    for name in ("L1", "L2", "LogSum", "LogSumExp", "Mean", "Min", "Prod", "SumSquare"):
        yield case("Reduce" + name, real(*MATRIX, low=0.9, high=1.1), [1])
    for shape, axis in [(MATRIX, 1), (MATRIX, 0), (PAIRS, 1), (PAIRS, 0), (COLUMN, 0), (COLUMN, 1), (ROW, 1)]:
        x = real(*shape)
        yield from (case(name, x, [axis]) for name in ("ReduceSum", "ReduceMax"))
        yield case("CumSum", x, axis)
        yield from (case(name, x, axis=axis) for name in ("ArgMax", "Softmax"))
    for x in (real(*MATRIX), real(*PAIRS), real(N // 8, 8)):
        yield from (case(name, x) for name in ("LogSoftmax", "LpNormalization"))
        yield case("LayerNormalization", x, real(x.shape[1]))
        yield case("TopK", x, [min(x.shape[1] // 2, 10)], outputs=2)
    yield case("ArgMin", real(*MATRIX), axis=1)
    yield case("Hardmax", real(*MATRIX))
    yield case("RMSNormalization", real(*MATRIX), real(512))
    yield from (case("TopK", real(*ROW), [count], outputs=2) for count in (1, 1000, N // 8))
    yield case("TopK", real(*MATRIX), [5], axis=0, outputs=2)
    yield case("Unique", whole(N // 8, high=1000), outputs=4)
    yield case("Multinomial", real(4, 50_000), sample_size=100)
    yield from (case(name, real(N)) for name in ("RandomNormalLike", "RandomUniformLike"))
    yield case("Bernoulli", real(N, low=0, high=1))
    for name in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"):
        yield case(name, real(*MATRIX), whole(512, high=512))
    yield from (
        case("DFT", real(rows, length, 2)) for rows, length in [(1, 16384), (32, 400), (1, 4099), (4096, 4)]
    )
    yield case("STFT", real(1, 16000, 1), 160, weights(512))


def movement() -> Iterator[Case]:
    for shape in (MATRIX, PAIRS, COLUMN):
        x, (rows, columns) = real(*shape), shape
        yield case("Transpose", x)
        yield case("Concat", x, x, axis=1)
        yield case("Pad", x, [1, 1, 1, 1])
        yield case("Tile", x, [2, 2])
        yield case("Slice", x, [0], [rows], [0], [2])
        yield case("Gather", x, whole(rows, high=rows))
        yield case("Gather", x, whole(columns, high=columns), axis=1)
        yield case("GatherElements", x, whole(*shape, high=columns), axis=1)
        yield case("ScatterElements", x, whole(*shape, high=columns), x, axis=1, reduction="add")
        yield case("ScatterND", x, whole(rows, 1, high=rows), x, reduction="add")
        yield case("Compress", x, truths(rows), axis=0)
    yield from (case("Split", real(*shape), axis=1, num_outputs=2, outputs=2) for shape in (MATRIX, PAIRS))
    yield from (
        case("Pad", real(*COLOUR), [0, 0, 3, 3] * 2, mode=mode) for mode in ("reflect", "edge", "wrap")
    )
    for shape in (FEATURES, COLOUR):
        yield case("Transpose", real(*shape), perm=[0, 2, 3, 1])
        yield case("SpaceToDepth", real(*shape), blocksize=2)
    yield case("Transpose", whole(1, 480, 640, 3, high=256, dtype="uint8"), perm=[0, 3, 1, 2])
    yield from (case("DepthToSpace", real(*FEATURES), blocksize=2, mode=mode) for mode in ("DCR", "CRD"))
    yield case("Slice", real(*MATRIX), [-1], [-513], [1], [-1])
    yield case("Expand", real(512, 1), [512, 512])
    yield case("GatherND", real(*MATRIX), whole(N // 4, 2, high=512))
    yield case("NonZero", truths(*MATRIX))
    yield case("OneHot", whole(512, high=512), 512, np.float32([0, 1]))
    yield from (case(name, real(*MATRIX)) for name in ("Trilu", "EyeLike", "Flatten"))
    yield case("ReverseSequence", real(64, 32, 128), whole(32, low=1, high=64))
    yield case("CenterCropPad", real(*COLOUR), [224, 224], axes=[2, 3])


def images() -> Iterator[Case]:
    for x in (real(*FEATURES), real(*COLOUR), real(*GREY)):
        channels = x.shape[1]
        for name in ("MaxPool", "AveragePool"):
            for side, stride in ((2, 2), (3, 1), (15, 1)):
                pads = [(side - 1) // 2] * 4
                yield case(name, x, kernel_shape=[side] * 2, strides=[stride] * 2, pads=pads)
        yield from (case(name, x) for name in ("GlobalAveragePool", "GlobalMaxPool"))
        yield case("Conv", x, weights(channels, channels, 3, 3), pads=[1] * 4)
        yield case("Conv", x, weights(2 * channels, 1, 5, 5), group=channels, pads=[2] * 4)
        yield case("ConvTranspose", x, weights(channels, channels, 2, 2), strides=[2, 2])
        yield case("BatchNormalization", x, *[np.ones(channels, "float32")] * 4)
        yield case("InstanceNormalization", x, real(channels), real(channels))
        yield from (
            case("Resize", x, None, np.float32([1, 1, 2, 2]), mode=mode) for mode in ("nearest", "linear")
        )
        yield case("GridSample", x, real(1, 56, 56, 2, low=-1, high=1))
    x, small = real(*FEATURES), real(1, 16, 28, 28)
    yield from (
        case("Resize", real(*COLOUR), None, None, [1, 3, 100, 100], mode=mode) for mode in ("linear", "cubic")
    )
    yield case("Resize", real(*COLOUR), None, None, [1, 3, 100, 100], mode="linear", antialias=1)
    yield case("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2], outputs=2)
    yield case("MaxUnpool", small, whole(*small.shape, high=1), kernel_shape=[2, 2], strides=[2, 2])
    yield case("AveragePool", real(1, 1, N), kernel_shape=[101])
    yield case("LpPool", x, kernel_shape=[3, 3])
    yield from (case(name, x) for name in ("GlobalLpPool", "MeanVarianceNormalization"))
    yield case("GroupNormalization", x, real(64), real(64), num_groups=8)
    yield case("LRN", x, size=5)
    yield case("Conv", real(1, 1, N), weights(1, 1, 65))
    yield case("Conv", x, weights(1, 64, 1, 1))
    yield case("Conv", real(1, 4, 16, 32, 32), weights(8, 4, 3, 3, 3))
    yield case("ConvInteger", whole(*FEATURES, high=256, dtype="uint8"), weights(32, 64, 3, 3, dtype="int8"))
    yield case("DeformConv", small, weights(16, 16, 3, 3), real(1, 18, 26, 26))
    yield from (
        case("Col2Im", real(1, 288, n * n), [64, 64], [3, 3], strides=[s, s]) for n, s in ((62, 1), (31, 2))
    )
    yield case("AffineGrid", real(4, 2, 3), [4, 1, 128, 128])
    boxes = np.float32([[0, n % 20, n % 30, 25 + n % 30, 35 + n % 20] for n in range(50)])
    yield case("RoiAlign", x, boxes[:, 1:], [0] * 50, output_height=7, output_width=7, sampling_ratio=2)
    yield case("MaxRoiPool", x, boxes, pooled_shape=[7, 7])
    yield case("NonMaxSuppression", real(1, 5000, 4), real(1, 1, 5000), [100], HALF)


def products() -> Iterator[Case]:
    for rows, depth, columns in [
        (128, 384, 384),
        (1, 512, 512),
        (4, 512, 512),
        (8, 512, 512),
        (512, 512, 1),
        (4, N // 4, 4),
        (N // 2, 2, 2),
        (512, 1, 512),
    ]:
        yield case("MatMul", real(rows, depth), real(depth, columns))
        yield case("Gemm", real(rows, depth), real(columns, depth), transB=1)
    for batch, rows, depth, columns in [(2000, 1, 128, 1), (10_000, 3, 3, 3), (12, 128, 32, 128)]:
        yield case("MatMul", real(batch, rows, depth), real(batch, depth, columns))
    yield case("Gemm", real(512, 64), real(512, 64), transA=1)
    yield case("MatMul", real(128, 256, dtype="float64"), real(256, 256, dtype="float64"))
    codes, matrix = whole(128, 384, high=256, dtype="uint8"), weights(384, 384, dtype="int8")
    yield case("MatMulInteger", codes, matrix)
    yield case("QLinearMatMul", codes, SCALE, ZERO, matrix, SCALE, np.int8(0), np.float32(9), ZERO)
    yield case("Einsum", real(8, 64, 64), real(8, 64, 64), equation="bij,bkj->bik")
    yield case("Det", real(2000, 4, 4))
    yield case("Attention", *[real(1, 8, 128, 64)] * 3)
    yield case("RotaryEmbedding", real(1, 8, 512, 64), *[real(1, 512, 32)] * 2)
    for name, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
        yield case(
            name, real(64, 4, 64), weights(1, gates * 64, 64), weights(1, gates * 64, 64), hidden_size=64
        )


CASES = [*elementwise(), *along_axes(), *movement(), *images(), *products()]
