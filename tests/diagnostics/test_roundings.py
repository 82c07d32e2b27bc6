"""A rounding that fell the other way is excused, and nothing else is."""

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.diagnostics.comparison import Tolerance
from graphkiln.diagnostics.roundings import tipped_roundings
from graphkiln.diagnostics.surgery import Surgeon
from tests.onnx_models import model, node

ROUNDERS = {
    "QuantizeLinear": (node("QuantizeLinear", "h one", "q"), 2.5),
    "DynamicQuantizeLinear": (node("DynamicQuantizeLinear", "h", "q scale zero"), 2.5),
    "Round": (node("Round", "h", "q"), 2.5),
    "Floor": (node("Floor", "h", "q"), 3 - 1e-6),
    "Cast": (node("Cast", "h", "q", to=onnx.TensorProto.INT32), 3 - 1e-6),
}


def on_ref(proto, inputs):
    return graphkiln.compile(proto, "ref").run(inputs)


def engine_with(**constants):
    """Stands for an engine whose arithmetic is off."""

    def run(proto, inputs):
        for each in proto.graph.initializer:
            if each.name in constants:
                each.CopyFrom(onnx.numpy_helper.from_array(np.float32(constants[each.name]), each.name))
        return on_ref(proto, inputs)

    return run


def excuses(kind, ours, *, nudge=0.0):
    """One value lies on the edge, and the last layer makes much of it."""
    rounder, edge = ROUNDERS[kind]
    nodes = [
        node("Mul", "x gain", "h"),
        rounder,
        node("Cast", "q", "f", to=1),
        node("Mul", "f weights", "y"),
    ]
    constants = {"gain": np.float32(1), "one": np.float32(1), "weights": np.float32([0, 0, 1, 1])}
    inputs = {"x": np.float32([0, 255, edge + nudge, 1.25])}

    def proto():
        return model(nodes, inputs, ["y"], constants)

    actual = ours(proto(), inputs)
    assert Tolerance().problems(actual, on_ref(proto(), inputs))
    return tipped_roundings(Surgeon(proto()), inputs, actual, ours, on_ref, Tolerance())


LAST_BITS = [1, 1, 1 + 1e-6, 1]


@pytest.mark.parametrize("kind", ROUNDERS)
def test_a_value_on_the_edge_may_fall_either_way(kind):
    assert excuses(kind, engine_with(gain=LAST_BITS)) == {f"{kind} 'q'": "1 of 4 values fell the other way"}


@pytest.mark.parametrize("kind", ROUNDERS)
def test_one_step_is_not_excused_away_from_the_edge(kind):
    assert not excuses(kind, engine_with(gain=[1, 1, 1.1, 1]), nudge=-0.05)


@pytest.mark.parametrize("kind", ROUNDERS)
def test_a_tipped_rounding_does_not_hide_a_fault_after_it(kind):
    assert not excuses(kind, engine_with(gain=LAST_BITS, weights=[0, 0, 1, 1.01]))


@pytest.mark.parametrize(("scale", "is_excused"), [(2 - 1e-6, True), (1.9, False)])
def test_an_integer_layer_may_tip_only_a_few_values(scale, is_excused):
    codes = np.arange(100, dtype=np.uint8)[:, None] * 2
    codes[0] = 5
    constants = {"one": np.float32(1), "two": np.float32(2), "zero": np.uint8(0), "w": np.ones((1, 1), "B")}
    layer = node("QLinearMatMul", "x one zero w one zero two zero", "y")
    ours, inputs = engine_with(two=scale), {"x": codes}
    actual = ours(model([layer], inputs, ["y"], constants), inputs)
    surgeon = Surgeon(model([layer], inputs, ["y"], constants))
    assert bool(tipped_roundings(surgeon, inputs, actual, ours, on_ref, Tolerance())) == is_excused
