import numpy as np
import onnx
import pytest

import graphkiln.compat.migraphx as migraphx
from graphkiln import GraphkilnError, ModelError
from graphkiln.compat.migraphx import op, shape
from graphkiln.compat.migraphx._building import _SAME_NAMES
from tests.onnx_models import assert_same, model, node, node_model, onnxruntime_outputs, parse, random

NEGATE = parse("(float[n, 3] x) => (float[n, 3] y) { y = Neg(x) }").SerializeToString()
Range = shape.dynamic_dimension


def built(write, *arrays, target="ref"):
    program = migraphx.program()
    main = program.get_main_module()
    given = {f"p{index}": migraphx.argument(array) for index, array in enumerate(arrays)}
    main.add_return(write(main, *(main.add_parameter(name, x.get_shape()) for name, x in given.items())))
    program.compile(migraphx.get_target(target))
    results = program.run(given)
    assert program.get_output_shapes() == [result.get_shape() for result in results]
    return [np.array(result) for result in results]


def test_the_usual_script(tmp_path, target):
    onnx.save(onnx.load_from_string(NEGATE), tmp_path / "m.onnx")
    program = migraphx.parse_onnx(str(tmp_path / "m.onnx"), map_input_dims={"x": [2, 3]})
    assert program.get_parameter_names() == ["x"]
    assert program.get_output_shapes() == [shape(type="float", lens=[2, 3])]
    program.compile(migraphx.get_target(target), offload_copy=True)
    migraphx.save(program, tmp_path / "m.kiln")
    loaded = migraphx.load(tmp_path / "m.kiln")
    params = {name: migraphx.generate_argument(x) for name, x in loaded.get_parameter_shapes().items()}
    (result,) = loaded.run(params)
    assert result == program.run(params)[0]
    assert result.tolist() == [-value for value in params["x"].tolist()]
    assert (memoryview(result).shape, repr(result.get_shape())) == ((2, 3), "float_type, {2, 3}, {3, 1}")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, shape(lens=[1, 3])),
        ({"default_dim_value": 4}, shape(lens=[4, 3])),
        ({"dim_params": {"n": Range(5, 5)}}, shape(lens=[5, 3])),
        ({"default_dyn_dim_value": Range(1, 4)}, shape(dyn_dims=[Range(1, 4), Range(3, 3)])),
        (
            {"map_dyn_input_dims": {"x": [Range(2, 8), Range(3, 3)]}},
            shape(dyn_dims=[Range(2, 8), Range(3, 3)]),
        ),
    ],
)
def test_shape_arguments(arguments, expected):
    program = migraphx.parse_onnx_buffer(NEGATE, **arguments)
    assert program.get_parameter_shapes() == {"x": expected}
    x = random(*([2, 3] if expected.dynamic() else expected.lens()))
    assert_same(np.array(program.run({"x": x})[0]), -x)


@pytest.mark.parametrize(
    ("arguments", "keywords", "rows"),
    [
        (({"x": [2, 3]},), {}, 2),
        (({}, {"x": [Range(4, 4), Range(3, 3)]}, False), {}, 4),
        ((None, None, False, False, 10, 65535, {"n": Range(6, 6)}), {}, 6),
        (({"n": Range(5, 5)},), {}, 5),
        (({}, {"x": [2, 3]}), {}, 2),
        (({},), {"map_input_dims": {"x": [7, 3]}}, 7),
        (({}, {}, {"x": [Range(4, 4), Range(3, 3)]}, False, False, 10, 65535, False), {}, 4),
    ],
)
def test_dim_params_may_come_last_or_fourth(arguments, keywords, rows):
    program = migraphx.parse_onnx(NEGATE, 0, Range(1, 1), *arguments, **keywords)
    assert program.get_parameter_shapes() == {"x": shape(lens=[rows, 3])}


def test_external_data_in_another_folder(tmp_path):
    x, w = random(300), random(300, seed=1)
    scaling = model([node("Mul", "x w", "y")], {"x": x}, ["y"], {"w": w})
    onnx.save(scaling, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    (tmp_path / "elsewhere").mkdir()
    moved = (tmp_path / "m.onnx").rename(tmp_path / "elsewhere/m.onnx")
    for program in (
        migraphx.parse_onnx(moved, external_data_path=str(tmp_path)),
        migraphx.parse_onnx_buffer(moved.read_bytes(), external_data_path=str(tmp_path)),
        migraphx.parse_onnx_buffer(moved.read_bytes(), 0, Range(1, 1), {}, {}, False, False, str(tmp_path)),
    ):
        assert_same(np.array(program.run({"x": x})[0]), x * w)
    with pytest.raises(ModelError, match=r"w\.bin.* is missing"):
        migraphx.parse_onnx(moved, external_data_path=str(moved.parent))


def test_a_program_goes_through_a_buffer_and_prints(capsys):
    (program := migraphx.parse_onnx_buffer(NEGATE)).print()
    assert "neg" in capsys.readouterr().out
    contents = migraphx.save_buffer(program)
    (loaded := migraphx.load_buffer(contents)).print()
    assert "float_type, {1, 3}" in capsys.readouterr().out
    assert loaded.run({"x": np.float32([[1, 2, 3]])})[0].tolist() == [-1, -2, -3]
    with pytest.raises(ModelError):
        migraphx.load_buffer(contents[:100])


def test_an_argument_over_an_address_shares_its_memory():
    memory = np.arange(24, dtype="f").reshape(3, 4, 2)
    permuted = shape(type="float", lens=[2, 3, 4], permutation=[1, 2, 0])
    assert (permuted.strides(), permuted.packed(), permuted.standard()) == ([1, 8, 2], True, False)
    x = migraphx.argument_from_pointer(permuted, memory.ctypes.data)
    memory[0, 0, 1] = -1
    assert_same(np.array(x), memory.transpose(2, 0, 1))
    assert x.get_shape() == permuted


def test_the_operators_are_listed():
    names = migraphx.get_onnx_operators()
    assert names == sorted(set(names)) and {"Conv", "GRU", "RoiAlign"} <= set(names)


def test_a_scalar_parameter_has_one_element():
    program = migraphx.parse_onnx_buffer(parse("(float x) => (float y) { y = Neg(x) }").SerializeToString())
    assert (scalar := program.get_parameter_shapes()["x"]).scalar()
    assert program.run({"x": migraphx.fill_argument(scalar, 2)})[0].tolist() == [-2]


def test_gru_and_its_last_state(target):
    x, w, r, h = random(3, 2, 4), random(2, 15, 4), random(2, 15, 5), random(2, 2, 5)

    def write(main, x, h):
        functions = [op("sigmoid"), op("leaky_relu", alpha=0.2)]
        gru = op(
            "gru",
            hidden_size=5,
            actv_func=functions,
            direction=op.rnn_direction.bidirectional,
            linear_before_reset=1,
        )
        skipped = main.add_instruction(op("undefined"), [])
        states = main.add_instruction(gru, [x, main.add_literal(w), main.add_literal(r), skipped, skipped, h])
        assert states.shape().lens() == [3, 2, 2, 5]
        return [states, main.add_instruction(op("rnn_last_hs_output"), [states])]

    attributes = {
        "activations": ["Sigmoid", "LeakyRelu"] * 2,
        "activation_alpha": [0.2, 0.2],
        "linear_before_reset": 1,
    }
    same = node_model(
        "GRU", [x, w, r, None, None, h], outputs=2, hidden_size=5, direction="bidirectional", **attributes
    )
    assert_same(built(write, x, h, target=target), onnxruntime_outputs(*same))


def test_roialign():
    arrays = random(2, 1, 6, 6), np.array([[0.5, 1, 4, 5]], "f"), np.array([1], np.int32)
    pool = op("roialign", mode=op.pooling_mode.average, output_height=2, sampling_ratio=2, spatial_scale=1)
    same = node_model("RoiAlign", [*arrays[:2], [1]], output_height=2, sampling_ratio=2)
    assert_same(
        built(lambda main, *xs: [main.add_instruction(pool, xs)], *arrays), onnxruntime_outputs(*same)
    )


@pytest.mark.parametrize(
    ("operator", "meaning"),
    [
        (op("dot"), np.matmul),
        (op("concat", axis=-1), lambda a, b: np.hstack([a, b])),
        (op("sqdiff"), lambda a, b: (a - b) ** 2),
        (op("mod"), np.mod),
        (op("fmod"), np.fmod),
        (op("greater"), lambda a, b: (a > b).astype("f")),
        (op("logical_xor"), lambda a, b: 0 * a),
    ],
)
def test_binary_operators(operator, meaning):
    a, b = random(3, 3), random(3, 3, seed=1)
    assert_same(built(lambda main, *xs: [main.add_instruction(operator, xs)], a, b), [meaning(a, b)])


def test_every_plain_name_is_an_onnx_operator():
    assert all(onnx.defs.has(name.title()) for name in _SAME_NAMES.split())


def test_refusals_name_the_cause():
    with pytest.raises(ModelError, match=r"a\.mxr"):
        migraphx.load("a.mxr")
    with pytest.raises(ModelError, match="'quant_dot'"):
        op("quant_dot")
    with pytest.raises(ModelError, match=r"concat: .*'axes'"):
        migraphx.program().get_main_module().add_instruction(op("concat", axes=1), [])


@pytest.mark.parametrize("spelling", ["half", "half_type", shape.type_t.half_type, np.float16, np.dtype("e")])
def test_an_element_type_has_several_spellings(spelling):
    assert shape(type=spelling).type_string() == "half_type"


def test_a_scalar_may_come_as_one_element():
    program = migraphx.parse_onnx(parse("(float x) => (float y) { y = Neg(x) }"))
    for x in (migraphx.fill_argument(program.get_parameter_shapes()["x"], 2), np.float32(2), [2.0]):
        assert program.run({"x": x})[0].tolist() == [-2]


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda: shape(type=99), "no element type 99"),
        (lambda: shape(lens=[2, 3], strides=[1]), "do not match"),
        (lambda: shape(lens=[2, 3], permutation=[1, 1]), "not a permutation"),
        (lambda: migraphx.argument_from_pointer(shape(lens=[2]), 0), "not the address of 8 bytes"),
        (lambda: migraphx.parse_onnx(NEGATE, map_input_dims={"x": [-1, 3]}), "map_dyn_input_dims"),
        (lambda: migraphx.module().add_instruction(op("neg"), [np.ones(2)]), "add_literal"),
    ],
)
def test_common_slips_are_explained(slip, message):
    with pytest.raises(GraphkilnError, match=message):
        slip()
