import re

import numpy as np
import pytest

from graphkiln.errors import InputError
from graphkiln.ir import run_graph
from graphkiln.ops import RoiAlign, Scatter
from graphkiln.targets.gpu import device_schedules
from graphkiln.targets.gpu.launches import plan_launches
from graphkiln.targets.gpu.machine import ARCHITECTURES, Machine
from tests.graphs import assert_close, module_of, normal, run
from tests.targets.gpu.cases import CASES, banded_attention, convolution
from tests.targets.gpu.harness import compiled, torch


def sources(module, machine=ARCHITECTURES["sm_90"]):
    (schedule,) = device_schedules(module)
    return [
        launch.code(launch.tilings[0]).kernels[0].source
        for launch in plan_launches(schedule, machine).values()
    ]


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_agrees_with_the_interpreter(name):
    CASES[name].check()


@pytest.mark.parametrize(
    "name",
    [
        "gather",
        "convolution",
        "banded attention",
        "recurrence in one kernel",
        "mean of regions",
        "suppression",
        "scatter",
        "ascending sort",
    ],
)
def test_wide_offsets_give_the_same_results(name, monkeypatch):
    monkeypatch.setattr("graphkiln.targets.gpu.binding.NARROW_LIMIT", 0)
    CASES[name].check()


def test_an_offset_past_31_bits_reaches_its_element(monkeypatch):
    """Only the last row is written, so the rest of the arena takes no memory."""
    rows, last = 3 << 20, np.arange(1024).astype(np.uint8)

    def fill(tensor, value):
        tensor[-1] = torch.from_numpy(last) if value.ndim == 2 else -1

    monkeypatch.setattr("graphkiln.targets.gpu.runner.fill", fill)
    inputs = np.broadcast_to(np.uint8(0), (rows, 1024)), np.array([-1])
    (result,) = run(compiled(module_of(lambda g, x, i: g.gather(x, 0, i), *inputs)), *inputs)
    np.testing.assert_array_equal(result, last[None])


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("float32 layer", ["product"]),
        ("float32 attention", ["flash_attention"]),
        ("recurrence in one kernel", ["recurrence"]),
    ],
)
def test_neighbouring_work_is_fused(name, kernels):
    assert [source.name for source in sources(CASES[name].module)] == kernels


def test_attention_reads_no_block_of_keys_that_the_mask_hides():
    case = CASES["banded attention"]
    q, k, v, first = case.arrays({"k": 300})
    (expected,) = run_graph(case.module.graph, [q, k, v, first])
    v[:, :128] = v[:, 256:] = np.nan
    assert_close(run(compiled(case.module), q, k, v, first)[0], expected)


@pytest.mark.parametrize("first", [-75, 290, 400])
def test_a_query_that_sees_no_key_weighs_them_all(first):
    case = banded_attention(-1e30)
    case.inputs[-1] = np.array(first)
    case.check()


def test_weights_of_four_bits_take_four_bits_and_are_never_written_out():
    (schedule,) = device_schedules(CASES["float16 layer of int4 weights"].module)
    (product,) = schedule.steps
    assert max(x.contents.nbytes for x in product.reads if x.contents is not None) == 128 * 40 // 2


def test_layers_of_one_form_share_a_kernel():
    def build(g, x):
        return x @ g.constant(normal(32, 32)) @ g.constant(normal(32, 32, seed=1))

    first, second = sources(module_of(build, ("n", 32)))
    assert first == second


def test_a_convolution_divides_only_by_constants_in_its_loop():
    (source,) = (x for x in sources(convolution(64, 64, 1).module) if x.name == "product")
    divisors = re.findall(r" (?://|%) (\w+)", source.text.partition("    for ")[2])
    assert divisors and all(map(str.isdigit, divisors))
    assert {x.divisor for x in source.parameters if x.name.startswith(("stride", "buffer"))} == {16}


@pytest.mark.parametrize(
    ("architecture", "allowed", "precision"),
    [("sm_90", False, "ieee"), ("sm_90", True, "tf32"), ("gfx942", True, "tf32"), ("gfx1100", True, "ieee")],
)
def test_float32_is_rounded_only_on_request(architecture, allowed, precision):
    (source,) = sources(CASES["float32 layer"].module, ARCHITECTURES[architecture].allowing_tf32(allowed))
    assert f'input_precision="{precision}"' in source.text


@pytest.mark.parametrize(
    "build",
    [lambda g, x, i: g.gather(x, 0, i), lambda g, x, i: g.emit(Scatter(0), x, x[:2], i)],
    ids=["gather", "scatter"],
)
@pytest.mark.parametrize("index", [4, -5, 1 << 40])
def test_an_index_out_of_range_is_an_error_that_leaves_the_program_usable(build, index):
    x, good = normal(4, 3), np.array([1, -4])
    code = compiled(module_of(build, x, good))
    (expected,) = run(code, x, good)
    with pytest.raises(InputError, match=f"index {index} is out of range for an axis of size 4"):
        run(code, x, np.array([0, index]))
    np.testing.assert_array_equal(run(code, x, good)[0], expected)


@pytest.mark.parametrize(
    ("height", "image", "message"),
    [(2, 3, "batch index 3 .* batch of 1"), (np.nan, 0, "box 1 is not finite")],
)
def test_a_bad_region_is_an_error(height, image, message):
    inputs = normal(1, 2, 4, 4), np.array([[0, 0, 1, 1], [0, 0, height, 2]], np.float32), np.array([0, image])
    code = compiled(module_of(lambda g, *x: g.emit(RoiAlign("avg", (2, 2), 0), *x), *inputs))
    with pytest.raises(InputError, match=message):
        run(code, *inputs)


@pytest.mark.parametrize("channels", [1, 2])
def test_a_bad_batch_index_reads_nothing_even_from_an_image_of_one_pixel(channels):
    inputs = normal(2, channels, 1, 1), np.array([[0, 0, 1, 1]], np.float32), np.array([1 << 40])
    code = compiled(module_of(lambda g, *x: g.emit(RoiAlign("avg", (2, 2), 0), *x), *inputs))
    with pytest.raises(InputError, match=f"batch index {1 << 40}"):
        run(code, *inputs)


def test_a_grid_past_the_limit_of_the_gpu_is_an_error(monkeypatch):
    assert ARCHITECTURES["gfx942"].most_programs(warps=4) == (1 << 24) - 1
    monkeypatch.setattr(Machine, "most_programs", lambda machine, warps: 2)
    code = compiled(module_of(lambda g, x: -x, ("n",)))
    with pytest.raises(InputError, match="would need 3 programs, and this GPU allows 2"):
        run(code, normal(3000))
    np.testing.assert_array_equal(run(code, normal(5))[0], -normal(5))
