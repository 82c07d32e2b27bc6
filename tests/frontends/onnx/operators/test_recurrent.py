import numpy as np
import pytest

import graphkiln
from graphkiln.errors import InputError, ModelError
from tests.onnx_models import assert_same, check_node, const, node_model, random, run_node

STEPS, BATCH, FEATURES, HIDDEN = 5, 3, 4, 6
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
LENGTHS = np.int32([5, 2, 3])


def layer(operator="GRU", directions=1, lengths=None):
    """Every input, with constant weights."""
    width = GATES[operator] * HIDDEN
    weights = [
        random(directions, width, FEATURES),
        random(directions, width, HIDDEN),
        random(directions, 2 * width),
    ]
    inputs = [
        random(STEPS, BATCH, FEATURES),
        *(const(w / 2) for w in weights),
        lengths,
        random(directions, BATCH, HIDDEN),
    ]
    if operator == "LSTM":
        inputs += [random(directions, BATCH, HIDDEN, seed=1), const(random(directions, 3 * HIDDEN))]
    return inputs


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        ("RNN", {"activations": ["Relu", "Tanh"]}),
        ("GRU", {"clip": 0.7}),
        ("GRU", {"linear_before_reset": 1}),
        ("LSTM", {"clip": 0.7}),
        ("LSTM", {"input_forget": 1}),
    ],
)
@pytest.mark.parametrize("lengths", [None, LENGTHS])
def test_both_directions(target, operator, attributes, lengths):
    options = {"direction": "bidirectional", "hidden_size": HIDDEN, "outputs": 2 + (operator == "LSTM")}
    check_node(target, operator, layer(operator, 2, lengths), dynamic=True, **options, **attributes)


def test_only_the_last_state_may_be_wanted(target):
    check_node(target, "GRU", layer()[:3], outputs=["", "h"], direction="reverse", hidden_size=HIDDEN)


def test_activations_take_their_constants_in_turn(target):
    names = ["HardSigmoid", "Softsign", "Affine", "LeakyRelu"]
    constants = {"activation_alpha": [0.3, 0.1, 0.2], "activation_beta": [0.4, 0.5]}
    options = {"direction": "bidirectional", "hidden_size": HIDDEN, **constants}
    check_node(target, "GRU", layer(directions=2), activations=names, **options)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("tanh", "Tanh Tanh Tanh Tanh"),
        ("SIGMOID Elu", "Sigmoid Elu Sigmoid Elu"),
        ("Sigmoid Elu Softsign", "Sigmoid Elu Softsign Softsign"),
        ("Sigmoid Tanh Sigmoid Elu Relu", "Sigmoid Tanh Sigmoid Elu"),
    ],
)
def test_a_list_of_activations_is_filled_or_cut(given, meant):
    def outputs(names):
        return run_node(
            "ref", "GRU", layer(directions=2), direction="bidirectional", activations=names.split()
        )

    assert_same(outputs(given), outputs(meant))


def test_the_batch_may_come_first(target):
    x, *weights, h = layer(directions=2, lengths=LENGTHS)
    y, last = run_node("ref", "GRU", [x, *weights, h], outputs=2, direction="bidirectional")
    inputs, expected = (
        [x.swapaxes(0, 1), *weights, h.swapaxes(0, 1)],
        [np.moveaxis(y, 2, 0), last.swapaxes(0, 1)],
    )
    check_node(target, "GRU", inputs, expected, outputs=2, direction="bidirectional", layout=1)


def test_float16_is_rounded_only_at_the_end(target):
    narrow = [getattr(x, "value", x).astype(np.float16) for x in layer()[:4]]
    (expected,) = run_node("ref", "GRU", [x.astype(np.float32) for x in narrow])
    check_node(target, "GRU", narrow, expected.astype(np.float16), rtol=1e-3)


def test_lengths_run_from_zero_to_the_number_of_steps(target):
    proto, feeds = node_model("GRU", layer(lengths=LENGTHS), outputs=2, dynamic=True)
    program = graphkiln.compile(proto, target=target)
    for steps in 0, STEPS:
        y, last = program.run(feeds | {"x0": feeds["x0"][:steps], "x4": LENGTHS * 0}).values()
        assert_same([y, last], [np.zeros((steps, 1, BATCH, HIDDEN), np.float32), feeds["x5"]])
    for length in -1, STEPS + 1:
        with pytest.raises(InputError, match=f"sequence_lens is {length}"):
            program.run(feeds | {"x4": np.int32([1, length, 1])})


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"direction": "backward"}, "direction"),
        ({"direction": "bidirectional"}, "direction"),
        ({"hidden_size": HIDDEN + 1}, "hidden_size"),
        ({"activations": ["Sigmoid", "Tanh", "Tangent"]}, "Tangent"),
        ({"clip": -1.0}, "clip"),
        ({"layout": 2}, "layout"),
    ],
)
def test_bad_attributes_are_named(attributes, cause):
    with pytest.raises(ModelError, match=cause):
        run_node("ref", "GRU", layer(), **attributes)
