"""Tuning, profiles and the benchmark, against the stand-in's clock."""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.cli import main
from graphkiln.compat import migraphx
from tests.graphs import assert_close, normal
from tests.onnx_models import parse
from tests.targets.gpu.cases import CASES, SPLIT_CASES
from tests.targets.gpu.harness import compiled, torch

from graphkiln.targets.gpu import device, profiling, tuning  # isort: skip (they import torch)

LAYER = parse("(float[n, 32] x, float[32, 64] w) => (float[n, 64] y) { t = MatMul(x, w) y = Relu(t) }")
DEFAULT, WIDE, SMALL = "(64, 64), 0.0", "(64, 32), 0.0", "(16, 32), 0.0"  # as each tile starts its sums


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHKILN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tuning, "_REPEATS", 1)
    monkeypatch.setattr(device, "_TRIALS", 1)
    monkeypatch.setattr(profiling, "_PEAK_SIDE", 16)
    return tmp_path / "cache"


def clock(cuda, seconds):
    cuda.seconds = lambda source: next((x for tile, x in seconds.items() if tile in source.text), 9)


def feeds(rows):
    return {"x": normal(rows, 32), "w": normal(32, 64)}


def tile_used(cuda, program, rows=40):
    """By the last launch of a run, which must be right."""
    used, execute, given = [], cuda.execute, feeds(rows)
    cuda.execute = lambda source, *rest: (used.append(source), execute(source, *rest))
    assert_close(program.run(given)["y"], np.maximum(given["x"] @ given["w"], 0))
    cuda.execute = execute
    return next(tile for tile in (DEFAULT, WIDE, SMALL) if tile in used[-1].text), len(used) > 1


def tuned():
    return graphkiln.compile(LAYER, target="gpu", tune=True)


def test_the_quickest_tiling_is_kept_for_like_sizes_and_later_programs(cuda):
    clock(cuda, {DEFAULT: 3, WIDE: 2, SMALL: 1})
    assert tile_used(cuda, graphkiln.compile(LAYER, target="gpu")) == (DEFAULT, False)
    assert tile_used(cuda, program := tuned()) == (SMALL, True)
    clock(cuda, {DEFAULT: 3, WIDE: 1, SMALL: 2})
    assert tile_used(cuda, program, rows=60) == tile_used(cuda, tuned()) == (SMALL, False)
    assert tile_used(cuda, program, rows=65) == (WIDE, True)


def test_a_gain_within_the_noise_keeps_the_default(cuda):
    clock(cuda, {DEFAULT: 1, SMALL: 0.99})
    assert tile_used(cuda, tuned()) == (DEFAULT, True)


def test_a_candidate_that_does_not_fit_is_dropped(cuda, monkeypatch):
    def compile_unless_small(source, *rest):
        if SMALL in source.text:
            raise RuntimeError("out of resources")
        return cuda.compiled(source, *rest)

    clock(cuda, {DEFAULT: 3, WIDE: 2, SMALL: 1})
    monkeypatch.setattr(device, "_compiled", compile_unless_small)
    assert tile_used(cuda, tuned()) == (WIDE, True)


def test_a_candidate_that_leaves_out_a_tile_is_dropped(cuda):
    def faulty(source, kernel, grid, arguments):
        execute(source, kernel, (grid[0] - (SMALL in source.text),), arguments)

    clock(cuda, {DEFAULT: 3, WIDE: 2, SMALL: 1})
    execute, cuda.execute = cuda.execute, faulty
    assert tile_used(cuda, tuned()) == (WIDE, True)


@pytest.mark.parametrize("damaged", [[3, 32, 16, 4, 1, 256], [16, 32, 32, 4, 0, 256], [16.0], "tile"])
def test_a_damaged_choice_is_made_again(cuda, cache, damaged):
    clock(cuda, {SMALL: 1})
    tile_used(cuda, tuned())
    (file,) = cache.glob("*.tilings")
    file.write_text(json.dumps(dict.fromkeys(json.loads(file.read_text()), damaged)))
    assert tile_used(cuda, tuned()) == (SMALL, True)


@pytest.mark.parametrize("name", ["deep float16 layer", "float32 attention", "least of long columns"])
def test_every_candidate_agrees_with_the_default(name, large_gpu, cuda, monkeypatch):
    verdicts, agree = [], tuning._agree
    monkeypatch.setattr(tuning, "_agree", lambda *x: verdicts.append(agree(*x)) or verdicts[-1])
    monkeypatch.setattr(device.Device, "seconds", lambda *_: 1 / (1 + len(verdicts)))
    case = (CASES | SPLIT_CASES)[name]
    case.check(compiled(case.module, tune=True))
    assert verdicts and all(verdicts)


def test_migraphx_spells_it_otherwise(cuda, cache, tmp_path, capsys):
    onnx.save(LAYER, path := str(tmp_path / "layer.onnx"))
    with pytest.raises(SystemExit, match="0"):
        main(["perf", path, "--gpu", "--exhaustive-tune", "-n", "1", "--json"])
    assert [x["kernel"] for x in json.loads(capsys.readouterr().out)["kernels"]] == ["product"]
    (file,) = cache.glob("*.tilings")
    file.unlink()
    program = migraphx.parse_onnx(path)
    program.compile(migraphx.get_target("gpu"), exhaustive_tune=True)
    program.run(feeds(1))
    assert file.exists()


def test_a_profile_has_each_kernel_s_time_and_work(cuda):
    clock(cuda, {DEFAULT: 0.25})
    profile = graphkiln.compile(LAYER, target="gpu").profile(feeds(40), runs=2)
    (kernel,) = profile.kernels
    assert (kernel.kind, len(kernel.nodes), kernel.operations) == ("product", 2, 2 * 40 * 32 * 64)
    assert kernel.bytes == 4 * (40 * 32 + 32 * 64 + 40 * 64)
    assert profile.seconds == kernel.seconds == pytest.approx(0.25)
    assert "a stand-in with a peak of" in str(profile)


def test_repeating_a_kernel_for_a_profile_changes_no_value(cuda):
    """Were the scatter's additions to pile up, the index would be out of range."""
    model = parse("""(int64[1] at, int64[1] step, float[2] x) => (float[1] y) {
        moved = ScatterElements<reduction = "add">(at, at, step) y = Gather(x, moved) }""")
    given = {"at": np.array([0]), "step": np.array([1]), "x": normal(2)}
    assert "accumulate" in [x.kind for x in graphkiln.compile(model, target="gpu").profile(given, 2).kernels]


def test_the_benchmark_reports_each_runner_and_the_mean(cuda, monkeypatch, capsys):
    benchmark = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "gpu.py"))["main"].__globals__

    def slow_compile(model, mode):
        return lambda *inputs: setattr(cuda, "clock", cuda.clock + 0.006)

    def race_here(*arguments):
        figures = []
        benchmark["race"](*arguments[:-1], SimpleNamespace(send=figures.append))
        return dict(figures)

    class Layer(torch.nn.Linear):
        def forward(self, x):
            cuda.clock += 0.008
            return super().forward(x)

    cuda.seconds = lambda source: 0.002
    monkeypatch.setattr(torch, "compile", slow_compile)
    benchmark |= {
        "MODELS": {"layer": lambda tiny: (Layer(8, 8), [torch.ones(2, 8)])},
        "ROUNDS": 2,
        "CALLS": 2,
        "race_apart": race_here,
        "find_spec": lambda name: None,
        "can_time": lambda: True,
        "finished_at": lambda: cuda.clock,
    }
    assert benchmark["main"](["--tiny", "--dtypes", "float32"]) == 0
    report = capsys.readouterr().out
    assert "graphkiln 2.000 ms, torch eager 8.000 ms, torch.compile 6.000 ms, 3.00x" in report
    assert "3.00x the faster of torch's two" in report
