"""`torch.compile(model, backend="graphkiln")`."""

import copy
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import graphkiln
from graphkiln import Program

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
nn = torch.nn

from graphkiln.compat.pytorch import graphs, seals  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:graphkiln leaves")


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    torch.compiler.reset()
    graphs.warn_of_eager.cache_clear()
    with torch.no_grad():
        yield


@pytest.fixture
def compilations(monkeypatch):
    """For each program that is made, how many weights are fixed in it."""
    counts, original = [], graphs.compile_with_weights

    def counting(translation, digests, *rest):
        counts.append(len(digests))
        return original(translation, digests, *rest)

    monkeypatch.setattr(graphs, "compile_with_weights", counting)
    return counts


def compiled(model, **arguments):
    return torch.compile(model, backend="graphkiln", **arguments)


def assert_same(fast, eager, *inputs):
    torch.testing.assert_close(fast(*inputs), eager(*inputs), rtol=1e-4, atol=1e-5, check_stride=True)


def test_open_sizes_need_one_program_and_no_more_hashing(compilations, monkeypatch):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.LeakyReLU(0.2)).eval()
    fast = compiled(model.to(memory_format=torch.channels_last), dynamic=True)
    with torch.inference_mode():
        for batch, side in (2, 8), (5, 11):
            assert_same(fast, model, torch.randn(batch, 3, side, side + 1))
        fast(x := torch.randn(4, 3, 7, 9))
        monkeypatch.delattr(seals, "xxhash")
        fast(x)
    assert compilations == [6]


@pytest.mark.parametrize(("norm_first", "activation"), [(False, "relu"), (True, "gelu")])
def test_torchs_fused_transformer_layers_are_compiled(norm_first, activation):
    layer = nn.TransformerEncoderLayer(
        8, 2, 16, 0, activation, batch_first=True, norm_first=norm_first
    ).eval()
    for weight in layer.parameters():
        weight.normal_(std=0.5)
    padding, future = torch.arange(5) >= torch.tensor([[5], [3]]), torch.ones(5, 5, dtype=torch.bool).triu(1)

    def function(x):
        encoded = layer(x), layer(x, future), layer(x, src_key_padding_mask=padding)
        return *encoded, *layer.self_attn(x, x, x, padding, average_attn_weights=norm_first)

    assert_same(compiled(function), function, torch.randn(2, 5, 8))


def test_a_literal_tensor_is_compiled_in():
    def function(x):
        return x * torch.tensor([1.0, 2.0, 3.0])

    assert_same(compiled(function), function, torch.randn(2, 3))


def test_numbers_views_and_writes_cross_a_graph_break():
    def function(x, total, count, scale):
        y, rows = x.sin() * scale, x.shape[0] + count
        total += y.sum(0)
        first, (_, rest) = y[0], y.split([1, len(x) - 1])
        torch._dynamo.graph_break()
        first.mul_(2)
        rest.add_(1)
        return y, torch.arange(rows), None, x.bfloat16().neg()

    fast = compiled(function, dynamic=True)
    for rows, count, scale in (3, 2, 0.5), (5, 7, 1.5):
        x, totals = torch.randn(rows, 4), torch.ones(2, 4)
        torch.testing.assert_close(fast(x, totals[0], count, scale), function(x, totals[1], count, scale))
        torch.testing.assert_close(*totals)


class Attention(nn.Module):
    def forward(self, query, pairs, mask):
        attend = partial(nn.functional.scaled_dot_product_attention, query, pairs, pairs, enable_gqa=True)
        return attend(mask), attend(torch.where(mask, 0.5, -torch.inf), scale=0.3), attend(is_causal=True)


def test_both_routes_attend_as_torch_does_with_shared_heads_and_hidden_rows():
    mask = torch.ones(2, 1, 5, 5).tril().bool()
    mask[0, ..., :2] = False
    inputs = {"query": torch.randn(2, 6, 5, 8), "pairs": torch.randn(2, 2, 5, 8), "mask": mask}
    assert_same(compiled(model := Attention()), model, *inputs.values())
    outputs = graphkiln.compile(model, example_inputs=inputs).run(inputs).values()
    torch.testing.assert_close(tuple(map(torch.from_numpy, outputs)), model(**inputs))


CHANGES = {
    "in place": lambda model: model.weight.mul_(2),
    "through data": lambda model: model.weight.data[1].add_(1),
    "new data": lambda model: setattr(model.weight, "data", torch.randn(3, 4)),
    "new parameter": lambda model: setattr(model, "bias", nn.Parameter(torch.randn(3))),
    "checkpoint": lambda model: model.load_state_dict(nn.Linear(4, 3).state_dict()),
    "through NumPy": lambda model: model.weight.detach().numpy().fill(3),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_weight_is_noticed(change, compilations):
    fast, x = compiled(model := nn.Linear(4, 3)), torch.randn(2, 4)
    assert_same(fast, model, x)
    CHANGES[change](model)
    assert_same(fast, model, x)
    assert compilations == [2, 2]


@pytest.mark.parametrize("lender", ["torch", "NumPy", "shared memory"])
def test_memory_that_others_can_write_is_read_on_every_call(lender, compilations):
    fast, x = compiled(model := nn.Linear(4, 3)), torch.randn(2, 4)
    array = np.ones((3, 4), np.float32)
    if lender == "torch":
        array = model.weight.detach().numpy()
    elif lender == "NumPy":
        model.weight.data = torch.from_numpy(array)
    else:
        array = np.from_dlpack(model.weight.share_memory_().detach())
    for _ in range(2):
        array += 1
        assert_same(fast, model, x)
    assert compilations == [1]


@pytest.mark.skipif(sys.platform != "linux", reason="only there can a mapped file be told from an array")
def test_a_mapped_checkpoint_is_fixed_and_watched(tmp_path, compilations):
    fast, x = compiled(model := nn.Linear(4, 3)), torch.randn(2, 4)
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    model.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), assign=True)
    bias = model._parameters.pop("bias").detach()
    model.register_buffer("bias", bias.view(3))  # a view, as safetensors gives
    for _ in range(2):
        assert_same(fast, model, x)
        model.weight.data += 1
    assert compilations == [2, 2]


def test_a_weight_that_keeps_changing_becomes_an_input(compilations):
    fast, x = compiled(model := nn.Linear(4, 3)), torch.randn(2, 4)
    for _ in range(8):
        model.bias.data += 1
        assert_same(fast, model, x)
    assert compilations == [2] * (graphs.MOST_CHANGES + 1) + [1]


def test_modules_of_one_class_keep_their_own_weights(compilations):
    models, x = [nn.Linear(4, 3) for _ in range(4)], torch.randn(2, 4)
    for model in models * 2:
        assert_same(compiled(model), model, x)
    assert compilations == [2] * 4


def test_a_change_reaches_every_graph_that_has_the_weight():
    fast = compiled(model := nn.Linear(4, 3), dynamic=False)
    for _ in range(2):
        for batch in 2, 3:
            assert_same(fast, model, torch.randn(batch, 4))
        model.weight.data.neg_()


def test_gradients_come_from_eager_torch_with_one_warning():
    model, x = nn.Linear(4, 3), torch.randn(2, 4)
    fast, twin = compiled(model), copy.deepcopy(model)
    with torch.enable_grad(), pytest.warns(match="needs gradients") as warnings:
        for rows in 1, 2:
            fast(x[:rows]).sum().backward()
            twin(x[:rows]).sum().backward()
    assert sum("graphkiln" in str(warning.message) for warning in warnings) == 1
    torch.testing.assert_close(model.weight.grad, twin.weight.grad)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: torch.special.bessel_j0(x) + 1, "cannot export it to ONNX: .*bessel_j0"),
        (lambda x: nn.functional.dropout(x, 0.5), "random numbers"),
        (lambda x: torch.fft.fft(x), "complex64"),
    ],
)
def test_what_cannot_be_exported_runs_eagerly_with_one_warning(function, reason):
    def seeded(call):
        torch.manual_seed(1)
        return call(torch.arange(8.0))

    fast = compiled(function)
    with pytest.warns(match=reason) as warnings:
        for _ in range(2):
            torch.testing.assert_close(seeded(fast), seeded(function))
    assert sum("graphkiln" in str(warning.message) for warning in warnings) == 1


def test_a_bad_index_gets_torchs_own_error(monkeypatch):
    fast = compiled(model := nn.Embedding(5, 3), options={"threads": 1})
    with pytest.raises(IndexError):
        fast(torch.tensor([1, 5]))
    runs, run = [], Program.run
    monkeypatch.setattr(Program, "run", lambda *arguments: runs.append(1) or run(*arguments))
    assert_same(fast, model, torch.tensor([1, 4]))
    assert runs == [1]


def test_a_graph_that_torch_cannot_make_pure_runs_eagerly():
    def function(integers, floats):
        integers.add_(1)
        floats.mul_(2)
        return floats + 1

    def on_aliases(call):
        memory = torch.ones(4)
        return call(memory[1:].view(torch.int32), memory[:3]), memory

    with pytest.warns(match="cannot make it a pure function"):
        torch.testing.assert_close(on_aliases(compiled(function)), on_aliases(function))


def test_empty_scalar_and_transposed_weights_are_fixed(compilations):
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.nothing, self.scale = nn.Parameter(torch.ones(0, 3)), nn.Parameter(torch.tensor(2.0))
            self.weight = nn.Parameter(torch.randn(5, 6)[1:4, 2:].t().detach())

        def forward(self, x):
            return torch.cat([x @ self.weight, self.nothing]) * self.scale

    assert_same(compiled(model := Odd()), model, torch.randn(2, 4))
    assert compilations == [3]


def test_the_manuals_snippets_run():
    page = (Path(__file__).parents[2] / "docs/pytorch.md").read_text("utf-8")
    names = {}
    for snippet in re.findall(r"^```python\n(.*?)^```", page, re.M | re.S):
        exec(snippet, names)
        torch.testing.assert_close(torch.as_tensor(names["y"]), names["module"](torch.ones(8, 4)))
    assert "fast" in names


def test_an_unknown_option_is_refused():
    with pytest.raises(Exception, match="unknown option 'thread'"):
        compiled(nn.ReLU(), options={"thread": 1})(torch.ones(2))


def test_a_second_process_neither_exports_nor_compiles():
    torch.manual_seed(0)
    assert_same(compiled(model := nn.Linear(4, 3)), model, torch.ones(2, 4))
    script = """
import sys, torch
torch.manual_seed(0)
model, x = torch.nn.Linear(4, 3), torch.ones(2, 4)
with torch.no_grad():
    torch.testing.assert_close(torch.compile(model, backend="graphkiln")(x), model(x))
assert not {"onnxscript", "llvmlite"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-W", "error:graphkiln leaves", "-c", script], check=True)
