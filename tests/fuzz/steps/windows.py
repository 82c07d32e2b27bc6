"""Convolutions, pools and resampling, with what `padding.py` and `weights.py` look for."""

import numpy as np

from tests.fuzz.choices import FLOATS, step
from tests.fuzz.evaluation import RUNS
from tests.fuzz.peer import need
from tests.fuzz.steps.arithmetic import binary, unary
from tests.fuzz.steps.products import scale_and_shift
from tests.fuzz.steps.reductions import normalise_batch

_CHANNELS = [1, 2, 3, 4, 7, 8, 12, 16, 17, 24, 32, 40, 64]


def image(g, x, types=FLOATS):
    """`x` if it can be convolved, or in a young model a new input that can."""
    if x.rank > 2 and x.dtype.name in types and isinstance(x.shape[1], int) and x.is_filled:
        return x
    need(g.is_young)
    batch = g.choice([(1, 1, 1), (1, 1, 1), (2, 2, 2), (1, 3, 0)])
    space = g.choice([[[5, 16, 33, 70]], *[[[3, 6, 7, 9, 14, 20]] * 2] * 4, [[2, 3, 5]] * 3])
    axes = [batch, (g.choice(_CHANNELS),) * RUNS, *map(g.size, space)]
    need(all(map(all, axes[1:])) and np.prod(axes, axis=0).max() < 40_000)
    return g.fed(list(zip(*axes, strict=True)), g.choice(types))


def window(g, x):
    count = x.rank - 2
    kernel = [3] * count if g.chance(0.5) else g.choices([1, 1, 2, 3, 4, 5], k=count)
    pads = [1] * 2 * count if set(kernel) == {3} and g.flag() else [g.randrange(n) for n in kernel * 2]
    strides = [1] * count if g.chance(0.6) else g.choices([1, 2, 3], k=count)
    dilations = g.usually([1] * count, g.choices([1, 2], k=count))
    for axis, (size, gap) in enumerate(zip(kernel, dilations, strict=True)):
        need(all(y.shape[2 + axis] > (size - 1) * gap for y in x.arrays))
    return {"kernel_shape": kernel, "pads": pads, "strides": strides, "dilations": dilations}


def filters(g, x, geometry):
    """The shape of a convolution's weights, and its number of groups."""
    channels = x.shape[1]
    groups = g.choice([n for n in (1, 1, 1, 1, 2, 4, channels // 2, channels) if n and channels % n == 0])
    each = g.choice([1, 2, channels // groups] if groups > 2 else _CHANNELS)
    return (groups * each, channels // groups, *geometry["kernel_shape"]), groups


def _padded(g, x, fills):
    before, after = ([0, 0, *g.choices([0, 0, 1, 1, 2], k=x.rank - 2)] for _ in range(2))
    before[0] = g.usually(0, 1)
    return g.add("Pad", x, before + after, g.number(x, g.choice(fills)))


@step(9)
def convolve(g, x):
    x = image(g, x)
    x = _padded(g, x, [0, 0, 0, 1]) if g.chance(0.25) else x
    geometry = window(g, x)
    shape, groups = filters(g, x, geometry)
    weights = g.usually(g.weights(x, *shape, scale=0.25), g.case.value([g.weights(x, *shape)] * RUNS))
    result = g.add("Conv", x, weights, g.choice([None, g.weights(x, shape[0])]), group=groups, **geometry)
    return normalise_batch(g, result) if g.chance(0.15) else scale_and_shift(g, result, channel=1)


@step(3)
def convolve_many_channels(g, _):
    """Enough for Winograd's method to pay, over a line or an image."""
    need(g.is_young)
    space = [g.size([40, 61, 130])] if g.flag() else [g.size([8, 13, 18]), g.size([9, 16])]
    channels, batch = g.choice([16, 32, 48, 35]), g.choice([1, 1, 2])
    x = g.fed([(batch, channels, *sizes) for sizes in zip(*space, strict=True)], "float32")
    kernel, gaps = ([3, 3], [1, 1]) if x.rank == 4 else ([g.choice([3, 5, 7])], [g.choice([1, 1, 3])])
    weights = g.weights(x, g.choice([16, 32, 40, 70]), channels, *kernel, scale=0.25)
    causal = [(kernel[0] - 1) * gaps[0]] * len(kernel) + [0] * len(kernel)
    pads = causal if g.chance(0.3) else g.choices([0, 1, 1, 2], k=2 * len(kernel))
    return g.add("Conv", x, weights, dilations=gaps, pads=pads)


@step()
def classify(g, x):
    """The last layer reads an image that is stored with its channels last."""
    features = g.add("Flatten", convolve(g, x))
    return g.add("MatMul", features, g.weights(features, features.shape[1], 5, scale=0.125))


@step(2)
def convolve_transposed(g, x):
    x = image(g, x)
    geometry = window(g, x)
    (outputs, _, *kernel), groups = filters(g, x, geometry)
    weights = g.weights(x, x.shape[1], min(outputs // groups, 17), *kernel)
    extra = [g.randrange(stride) for stride in geometry["strides"]]
    result = g.add("ConvTranspose", x, weights, group=groups, output_padding=extra, **geometry)
    return scale_and_shift(g, result, channel=1)


@step(2)
def inverted_bottleneck(g, x):
    """Layers that can run a band of an image's rows at a time."""
    x = image(g, x)
    point = [1] * (x.rank - 2)
    wide = g.add("Conv", x, g.weights(x, 32, x.shape[1], *point, scale=0.25))
    geometry = window(g, wide)
    depthwise = g.add("Conv", wide, g.weights(x, 32, 1, *geometry["kernel_shape"]), group=32, **geometry)
    return g.add("Conv", g.choice([unary, binary])(g, depthwise), g.weights(x, 8, 32, *point, scale=0.25))


@step(6)
def pool(g, x):
    x = image(g, x, [*FLOATS, "int8", "uint8"])
    x = g.add("Abs", x) if g.chance(0.3) else x
    x = _padded(g, x, [0, 0, 0, -1]) if g.chance(0.5) else x
    geometry = window(g, x)
    match g.randrange(7):
        case 0:
            return g.add(g.choice(["GlobalAveragePool", "GlobalMaxPool"]), x)
        case 1:
            return g.add("LpPool", x, p=g.choice([1, 2]), **geometry)
        case 2 | 3:
            return g.add("AveragePool", x, count_include_pad=g.flag(), ceil_mode=g.flag(), **geometry)
    return g.add("MaxPool", x, ceil_mode=g.flag(), **geometry)


@step(2)
def resize(g, x):
    x = image(g, x)
    scales = [1.0, 1.0, *g.choices([0.5, 1.0, 2.0, 2.0, 4.0], k=x.rank - 2)]
    mode, places = g.choice(["nearest", "linear", "cubic"]), g.choice(["half_pixel", "asymmetric"])
    if g.case.opset < 11:
        need(mode != "cubic")
        return g.add("Resize" if g.case.opset == 10 else "Upsample", x, scales, mode=mode)
    region = None if g.case.opset >= 13 else np.zeros(0, np.float32)
    return g.add("Resize", x, region, scales, mode=mode, coordinate_transformation_mode=places)


@step(8)
def resize_by_either(g, x):
    """Both scales and sizes are given, and the scales turn out to be empty."""
    need(g.case.opset in (11, 12) and x.is_filled)  # later ones let an input be left out instead
    nothing, sizes = np.zeros(0, np.float32), np.array(g.choices([1, 2, 5], k=x.rank))
    return g.add("Resize", x, nothing, g.case.value([nothing] * RUNS, is_open=True), sizes)


@step()
def sample(g, x):
    x = image(g, x)
    need(x.rank == 4 and x.is_filled)
    if g.chance(0.5):
        grid = g.fed([(len(y), 3, 5, 2) for y in x.arrays], x.dtype)
        return g.add(
            "GridSample", x, grid, padding_mode=g.choice(["zeros", "border"]), align_corners=g.flag()
        )
    corners = np.sort(g.numbers.integers(0, 24, (5, 2, 2)), axis=1).reshape(5, 4) / 4
    images = g.case.value([g.numbers.integers(0, len(y), 5) for y in x.arrays])
    return g.add("RoiAlign", x, corners.astype(x.dtype), images, output_height=2, sampling_ratio=2)
