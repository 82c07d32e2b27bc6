"""Work with few results is shared out, so that no processor of the GPU is idle."""

import numpy as np
import pytest

from graphkiln.ir import dims
from graphkiln.targets.gpu import device_schedules
from graphkiln.targets.gpu.launches import plan_launches, with_parts
from graphkiln.targets.gpu.machine import ARCHITECTURES
from tests.graphs import module_of, run
from tests.targets.gpu.cases import CASES, SPLIT_CASES, attention, open_layer
from tests.targets.gpu.harness import compiled

H100 = ARCHITECTURES["sm_90"]


def grids(module, **sizes):
    """The programs of each kernel."""

    def measure(dim):
        return dims.substitute(dim, {symbol: sizes[symbol.name] for symbol in dims.symbols_of(dim)})

    (schedule,) = device_schedules(module)
    (launch,) = plan_launches(schedule, H100).values()
    tiling = launch.choose(measure)
    return [with_parts(measure, tiling)(kernel.programs) for kernel in launch.code(tiling).kernels]


@pytest.mark.parametrize("name", SPLIT_CASES)
def test_parts_agree_with_the_interpreter(name, large_gpu, cuda):
    SPLIT_CASES[name].check()
    assert any(source.name.startswith("join") for source in cuda.sources)


def test_parts_with_wide_offsets(large_gpu, monkeypatch):
    monkeypatch.setattr("graphkiln.targets.gpu.binding.NARROW_LIMIT", 0)
    SPLIT_CASES["long float32 attention"].check()


def test_attention_in_its_lightest_tiles(cuda):
    cuda.spills = lambda source: int(", 64), 0.0" not in source.text)
    CASES["widest float16 attention"].check()
    assert not any(map(cuda.spills, cuda.sources))


def test_another_number_of_parts_compiles_nothing_and_earlier_graphs_stay_right(large_gpu, cuda):
    code = compiled(module_of(lambda g, x: g.reduce("add", x, [0]), ("n",)))
    run(code, np.ones(80_000, np.float32))
    for size in (17_000, 17_000, 80_000, 17_000):
        assert run(code, np.ones(size, np.float32))[0] == size
    assert len(cuda.sources) == 2
    assert cuda.log[-2] == "replay on first"


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(("depth", "columns"), [(3072, 768), (255, 3922), (70_000, 15), (33, 31_000)])
def test_a_million_weights_fill_the_gpu(depth, columns, dtype):
    module = open_layer(depth, columns, dtype)
    for rows in (1, 3, 5, 16, 64, 130):
        assert grids(module, n=rows)[0] >= H100.processors


def test_a_small_product_is_one_launch():
    assert len(grids(open_layer(384, 384), n=1)) == 1


def test_one_query_against_many_keys_fills_the_gpu():
    assert grids(attention(np.float16, 64).module, q=1, k=10_000)[0] >= H100.processors


def test_a_long_sum_fills_the_gpu():
    assert grids(SPLIT_CASES["long sum"].module, n=10**6)[0] >= H100.processors


def test_each_sequence_of_a_small_batch_has_its_own_programs():
    assert grids(CASES["recurrence in one kernel"].module, n=8, t=3) == [16]


@pytest.mark.parametrize("name", ["float16 layer", "softmax"])
def test_a_kernel_that_spills_gives_way_to_a_lighter_one(name, cuda):
    cuda.spills = lambda source: 9 if source.warps < 8 else 0
    CASES[name].check()
    assert min(source.warps for source in cuda.sources) == 8
