"""One piece of code serves every size of a kernel that is an input."""

import numpy as np
import pytest

import graphkiln
from tests.onnx_models import assert_same, model, node, random, tensor


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        ("Conv", {}),
        ("Conv", {"group": 2, "strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 2, 3]}),
        ("Conv", {"auto_pad": "SAME_LOWER", "strides": [3, 2]}),
        ("ConvInteger", {"pads": [1, 2, 0, 1]}),
        ("ConvTranspose", {"group": 2, "strides": [2, 3], "dilations": [2, 1], "pads": [1, 0, 2, 3]}),
        ("ConvTranspose", {"auto_pad": "SAME_UPPER", "strides": [2, 2], "output_padding": [1, 0]}),
    ],
)
def test_no_size_of_kernel_needs_a_variant(target, operator, attributes):
    is_integer = operator == "ConvInteger"
    dtype, constants = (np.uint8, {"zero": np.uint8(7)}) if is_integer else (np.float32, {})
    depth = 4 // attributes.get("group", 1)

    def compiled(kernel, target):
        inputs = {"x": tensor(dtype, ["n", 4, "h", 11]), "w": tensor(dtype, [4, depth, *kernel])}
        layer = node(operator, " ".join(["x w", *constants]), "y", **attributes)
        return graphkiln.compile(model([layer], inputs, ["y"], constants), target)

    program = compiled(["rows", "columns"], target)
    for kernel in (1, 1), (3, 2), (2, 5):
        arrays = random(2, 4, 9, 11), random(4, depth, *kernel)
        inputs = {
            name: (abs(x) * 40 if is_integer else x).astype(dtype)
            for name, x in zip("xw", arrays, strict=True)
        }
        assert_same(program.run(inputs)["y"], compiled(kernel, "ref").run(inputs)["y"])
    assert not program._variants and (target == "ref" or not program.fallbacks)
    with pytest.raises(graphkiln.InputError, match="kernel has a size of 0"):
        program.run(inputs | {"w": inputs["w"][:, :, :0]})


def test_a_kernel_may_overhang_its_input_by_one_place_and_no_more(target):
    inputs = {"x": tensor(np.float32, [1, 1, "n"]), "w": tensor(np.float32, [1, 1, "k"])}
    program = graphkiln.compile(model([node("Conv", "x w", "y")], inputs, ["y"]), target)
    assert program.run({"x": random(1, 1, 4), "w": random(1, 1, 5)})["y"].shape == (1, 1, 0)
    with pytest.raises(graphkiln.InputError, match="negative"):
        program.run({"x": random(1, 1, 4), "w": random(1, 1, 6)})
