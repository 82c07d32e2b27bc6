"""Reductions, orderings and normalisations, whole or in the pieces that `normalisation.py` looks for."""

from tests.fuzz.choices import step
from tests.fuzz.peer import is_float, need
from tests.fuzz.steps.movement import split_axis


@step(6)
def reduce(g, x):
    floating = ["Mean", "Mean", "L1", "L2", "SumSquare", "LogSumExp", "Prod"] if is_float(x.dtype) else []
    operator, keep = g.choice(["Sum", "Sum", "Max", "Min", *floating]), g.chance(0.7)
    need(operator == "Sum" or x.is_filled)
    result = g.add("Reduce" + operator, x, g.axes(x)[:3], keepdims=int(keep))
    return g.add("Sub", x, result) if keep and g.chance(0.4) else result


@step(3)
def order(g, x):
    axis = g.axis(x)
    if g.chance(0.35):
        return g.add("CumSum", x, axis, exclusive=g.flag(), reverse=g.flag())
    need(x.is_exact and x.is_filled)
    if g.chance(0.5):
        count = g.randint(1, min(y.shape[axis] for y in x.arrays))
        return g.choice(g.add("TopK", x, [count], axis=axis, largest=g.flag(), outputs=2))
    if g.chance(0.2):
        return g.add("Hardmax", x, axis=axis)
    return g.add(g.choice(["ArgMax", "ArgMin"]), x, axis=axis, select_last_index=g.flag(), keepdims=g.flag())


def _epsilon(g):
    return g.choice([0.5, 1e-3])


@step(4)
def normalise(g, x):
    x = g.suited(x)
    axis = g.choice([g.axis(x), x.rank - 1])
    match g.randrange(6):
        case 0:
            scale, bias = (g.weights(x, *x.shape[axis:]) for _ in range(2))
            return g.add("LayerNormalization", x, scale, bias, axis=axis, epsilon=_epsilon(g), stash_type=1)
        case 1:
            return g.add("RMSNormalization", x, g.weights(x, *x.shape[axis:]), axis=axis, epsilon=_epsilon(g))
        case 2 if x.rank > 1:
            return normalise_batch(g, x)
        case 3 if x.rank > 2:
            scale, bias = (g.weights(x, x.shape[1]) for _ in range(2))
            return g.add("InstanceNormalization", x, scale, bias, epsilon=_epsilon(g))
    return g.add(g.choice(["Softmax", "LogSoftmax"]), x, axis=axis)


def normalise_batch(g, x):
    scale, bias, mean, spread = (g.weights(x, x.shape[1]) for _ in range(4))
    return g.add("BatchNormalization", x, scale, bias, mean, abs(spread) + g.number(x, 1), epsilon=0.5)


@step(4)
def normalise_in_pieces(g, x):
    x = g.suited(x)
    need(x.is_filled)
    axes = g.choice([[x.rank - 1], g.axes(x)])

    def mean(y):
        return g.add(g.usually("ReduceMean", "ReduceMean", "ReduceSum"), y, g.usually(axes, g.axes(x)))

    def square(y):
        return g.add("Mul", y, y) if g.flag() else g.add("Pow", y, g.number(x, g.usually(2, 4)))

    centre = mean(x) if g.chance(0.85) else g.add("ReduceMean", x, g.axes(x))
    centred = g.add(g.usually("Sub", "Add"), x, centre)
    match g.randrange(4):
        case 0:
            centred, variance = g.usually(x, centred), mean(square(x))
        case 1:
            variance = g.add(
                "Max", g.add("Sub", mean(square(x)), square(centre)), g.number(x, g.usually(0, 1))
            )
        case _:
            centred, variance = g.usually(centred, x), mean(square(centred))
    deviation = g.add("Sqrt", g.either_order("Add", variance, g.number(x, _epsilon(g))))
    if g.chance(0.6):
        return g.add("Div", centred, deviation)
    scale = g.add("Mul", g.add("Reciprocal", deviation), g.partner(x))
    shift = g.add("Sub", g.partner(x), g.add("Mul", centre, g.usually(scale, deviation)))
    return g.add("Add", g.add("Mul", x, scale), shift)


@step(2)
def normalise_groups(g, x):
    """As PyTorch exports it, and as `regrouping.py` undoes it."""
    x = g.suited(x, [3, 4])
    need(x.is_filled)
    groups = split_axis(g, x, 1).shape[1]
    merged = g.add("Reshape", x, [0, groups, -1])
    if g.chance(0.3):
        merged = g.add("Mul", merged, g.weights(x, groups, 1))
    if x.is_exact and g.chance(0.3):
        merged = g.add(
            "DequantizeLinear", g.add("QuantizeLinear", merged, g.number(x, 0.5)), g.number(x, 0.5)
        )
    normal = g.add("InstanceNormalization", merged, g.weights(x, groups), g.weights(x, groups), epsilon=0.5)
    return g.add("Reshape", normal, g.add("Shape", g.usually(x, g.swap_last_axes(x))))


@step(2)
def softmax_in_pieces(g, x):
    x = g.suited(x)
    need(x.is_filled)
    axes = [g.axis(x)]
    peak = g.add(g.usually("ReduceMax", "ReduceMin"), x, g.usually(axes, g.axes(x)))
    shifted = g.usually(g.add("Sub", x, peak), x)
    if g.chance(0.2):
        return g.add("Softmax", shifted, axis=g.usually(axes[0], 0))
    powers = g.add("Exp", shifted)
    total = g.add("ReduceSum", powers, g.usually(axes, g.axes(x)))
    return g.add("Div", g.usually(powers, x), total)
