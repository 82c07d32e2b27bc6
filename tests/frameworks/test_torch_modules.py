"""`graphkiln.compile` on torch's modules and exported programs."""

import pickle
import sys
from collections import namedtuple

import numpy as np
import pytest

import graphkiln
from graphkiln import GraphkilnError, InputError, ModelError

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
nn = torch.nn

Scores = namedtuple("Scores", "logits pooled")


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout())
        self.head = nn.Linear(8, 5)
        self.features[1].running_mean.normal_()
        self.register_buffer("shift", torch.randn(5), persistent=False)

    def forward(self, image, scale=1.0):
        pooled = self.features(image).mean((2, 3))
        return Scores(self.head(pooled) * scale + self.shift, pooled)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def assert_matches(outputs, expected):
    for actual, wanted in zip(outputs.values(), expected, strict=True):
        np.testing.assert_allclose(actual, wanted.detach().numpy(), rtol=1e-4, atol=1e-5, strict=True)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_a_module_runs_as_in_eval_mode_at_any_batch_size():
    module = Classifier()
    program = graphkiln.compile(module, example_inputs=(torch.randn(1, 3, 8, 8), 2.0))
    assert all(part.training for part in module.modules())
    assert program.inputs["image"].shape == ("batch", 3, 8, 8)
    assert list(program.outputs) == ["logits", "pooled"]
    assert program.fallbacks == []
    for batch in 1, 2, 7:
        image = torch.randn(batch, 3, 8, 8)
        assert_matches(program.run({"image": image}), module.eval()(image, 2.0))


def test_a_program_keeps_its_weights_and_new_ones_need_no_new_translation(monkeypatch):
    module, image = Classifier().eval(), torch.randn(1, 3, 8, 8)
    first, before = graphkiln.compile(module, example_inputs=(image, 2.0)), module(image, 2.0)
    module.head.weight.data.neg_()
    with monkeypatch.context() as patch:
        patch.delattr(torch.onnx, "export")
        second = graphkiln.compile(module, example_inputs=(image, 2.0))
    assert_matches(second.run({"image": image}), module(image, 2.0))
    module.shift += 1
    third = graphkiln.compile(module, "ref", example_inputs=(image, 2.0))
    assert_matches(third.run({"image": image}), module(image, 2.0))
    assert_matches(pickle.loads(pickle.dumps(first)).run({"image": image}), before)
    on_ref = graphkiln.compile(module, "ref", example_inputs=(image, 2.0))
    expected = module(image, 2.0)
    module.head.weight.data.zero_()
    assert_matches(pickle.loads(pickle.dumps(on_ref)).run({"image": image}), expected)


def test_shapes_opens_and_pins_the_axes_of_keyword_inputs():
    def attend(x, *, mask, table):
        attended = nn.functional.scaled_dot_product_attention(x, x, x, mask[:, None])
        return {"x": attended, "rest": [None, table.sum(0)]}

    def inputs(batch, length):
        mask = torch.arange(length).expand(batch, -1) % 3 != 1
        return {"x": torch.randn(batch, length, 4), "mask": mask, "table": torch.randn(6, 2)}

    shapes = {"x": (3, "length", 4), "mask": (3, "length")}
    program = graphkiln.compile(Function(attend), shapes=shapes, example_inputs=inputs(2, 5))
    assert [spec.shape for spec in program.inputs.values()] == [(3, "length", 4), (3, "length"), (6, 2)]
    assert list(program.outputs) == ["x_out", "rest_1"]
    expected = attend(**(given := inputs(3, 9)))
    assert_matches(program.run(given), [expected["x"], expected["rest"][1]])


def test_a_recurrence_takes_any_length():
    module = nn.LSTM(4, 6, batch_first=True)
    shapes = {"input": ("batch", "length", 4)}
    program = graphkiln.compile(module, shapes=shapes, example_inputs=torch.randn(2, 3, 4))
    states, last = module(x := torch.randn(3, 7, 4))
    assert_matches(program.run({"input": x}), [states, *last])


@pytest.mark.parametrize("batch", [1, 2])
def test_torchs_own_layers_take_a_batch_of_one_and_more_whatever_the_example(batch):
    encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    for module in encoder, nn.GRU(4, 3, batch_first=True):
        program = graphkiln.compile(module, example_inputs=torch.randn(batch, 3, 4))
        for x in torch.randn(1, 3, 4), torch.randn(5, 3, 4):
            expected = module(x)
            assert_matches(
                program.run(dict.fromkeys(program.inputs, x)), [expected] if module is encoder else expected
            )


@pytest.mark.parametrize(("batch", "other"), [(1, 2), (2, 1)])
def test_a_branch_on_a_batch_of_one_is_not_mistaken_for_a_choice_of_layout(batch, other):
    def branching(x):
        return x.transpose(0, 1).contiguous() * (2 if x.shape[0] == 1 else 3)

    program = graphkiln.compile(Function(branching), "ref", example_inputs=(x := torch.randn(batch, 3, 4)))
    assert_matches(program.run({"x": x}), [branching(x)])
    with pytest.raises(InputError, match="traced only for"):
        program.run({"x": torch.randn(other, 3, 4)})


def test_a_branch_on_one_axis_leaves_another_open():
    def branching(x):
        return x.transpose(0, 2).contiguous() * (2 if x.shape[1] > 1 else 3)

    shapes, example = {"x": ("batch", "length", 4)}, torch.randn(1, 3, 4)
    program = graphkiln.compile(Function(branching), "ref", shapes=shapes, example_inputs=example)
    for x in torch.randn(1, 2, 4), torch.randn(5, 6, 4):
        assert_matches(program.run({"x": x}), [branching(x)])
    with pytest.raises(InputError, match="traced only for"):
        program.run({"x": torch.randn(5, 1, 4)})


def test_a_length_may_fill_its_table_of_positions():
    positions = torch.randn(1, 6)

    def placing(x):
        return x + positions[:, : x.shape[1]].expand(x.shape)

    shapes = {"x": ("batch", "length")}
    program = graphkiln.compile(Function(placing), "ref", shapes=shapes, example_inputs=torch.ones(2, 3))
    assert_matches(program.run({"x": (x := torch.randn(3, 6))}), [placing(x)])
    with pytest.raises(InputError):
        program.run({"x": torch.ones(3, 7)})


def test_an_input_may_be_bfloat16_or_need_gradients():
    x = torch.tensor([1.5, -2], dtype=torch.bfloat16, requires_grad=True)
    program = graphkiln.compile(Function(lambda x: -x), "ref", example_inputs=x)
    assert program.run({"x": x})["output"].tolist() == [-1.5, 2]


def test_sizes_for_which_python_would_branch_otherwise_are_refused(target):
    def branching(pair):
        n = pair[0].shape[0]
        return pair[0] + pair[1] if n <= 9 and n != 3 and (n - 8) // 2 % 3 != 1 else -pair[0]

    same = torch.ones(6)
    program = graphkiln.compile(Function(branching), target, example_inputs=([same, same],))
    for size in range(1, 12):
        given = {"pair_0": torch.ones(size), "pair_1": torch.full([size], 2.0)}
        if (expected := branching(list(given.values())))[0] > 0:
            assert_matches(program.run(given), [expected])
        else:
            with pytest.raises(InputError, match=r"traced only for .*pair_0\.size"):
                program.run(given)


def test_an_exported_program_keeps_its_axes_and_their_limits(tmp_path):
    module, rows = nn.Linear(4, 3), torch.export.Dim("rows", max=5)
    exported = torch.export.export(module, (torch.randn(4, 4),), dynamic_shapes=[{0: rows}])
    torch.export.save(exported, tmp_path / "model.pt2")
    program = graphkiln.compile(torch.export.load(tmp_path / "model.pt2"))
    assert_matches(program.run({"input": (x := torch.randn(5, 4))}), [module(x)])
    with pytest.raises(InputError, match="<= 5"):
        program.run({"input": torch.randn(6, 4)})
    with pytest.raises(ModelError, match="takes no example_inputs"):
        graphkiln.compile(exported, example_inputs=(x,))


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (lambda x: x, {"example_inputs": None}, "Function is a torch module, so it needs example_inputs"),
        (lambda x, y: x, {}, "do not suit Function.forward: missing a required argument: 'y'"),
        (lambda x: x, {"shapes": {"y": (1,)}}, "names 'y', but the model's input tensors are 'x'"),
        (lambda x: x, {"shapes": {"x": (1,)}}, r"whose example is \[2, 4\]"),
        (lambda x: x @ torch.ones(4), {"shapes": {"x": (2, "n")}}, "axis 1 of 'x', .* fixes it at 4"),
        (lambda x: x if x.sum() > 0 else -x, {}, "torch cannot trace Function: .*data-dependent"),
        (lambda x: x.add_(1) * 2, {}, "writes to 'x'"),
        (lambda x: x.t().as_strided((2,), (1,)), {}, "as_strided"),
        (lambda x: torch.special.bessel_j0(x), {}, "cannot export it to ONNX: .*bessel_j0"),
    ],
)
def test_what_cannot_be_compiled_is_explained(function, arguments, message):
    with pytest.raises(GraphkilnError, match=message):
        graphkiln.compile(Function(function), **{"example_inputs": (torch.ones(2, 4),), **arguments})


def test_a_missing_exporter_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(GraphkilnError, match=r"graphkiln\[torch\]"):
        graphkiln.compile(nn.Tanhshrink(), example_inputs=torch.ones(2))
