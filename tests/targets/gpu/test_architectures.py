"""Compiles for GPUs that are not there. GPU_ARCHITECTURES=all does so for five, and for every tiling."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from graphkiln.targets.gpu.machine import ARCHITECTURES
from tests.onnx_models import parse
from tests.targets.gpu.cases import CASES, SPLIT_CASES

ROOT = Path(__file__).parents[3]
IS_THOROUGH = os.environ.get("GPU_ARCHITECTURES") == "all"


def run_compiler(*arguments):
    """Triton cannot compile in a process that imported it to interpret."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run([sys.executable, *arguments], capture_output=True, env=environment, cwd=ROOT)
    assert result.returncode == 0, result.stderr.decode().split("@triton.jit")[-1][:5000]
    return result.stdout


def resources(architecture, names):
    """Of each kernel of these cases, with its case's name."""
    return pickle.loads(run_compiler("-m", "tests.targets.gpu.compile_cases", architecture, *names))


@pytest.mark.parametrize("architecture", ARCHITECTURES if IS_THOROUGH else ["sm_90", "gfx942"])
def test_every_kernel_compiles_within_the_registers_and_the_shared_memory(architecture):
    machine, taken = ARCHITECTURES[architecture], resources(architecture, CASES | SPLIT_CASES)
    assert max(x.shared_bytes for _, x in taken) <= machine.shared_bytes
    assert not {name for name, x in taken if x.spills}
    with_matrix_units = {name for name, x in taken if x.matrix_instruction}
    assert {"float16 layer", "bfloat16 layer", "float16 attention"} <= with_matrix_units
    assert {"int8 layer", "int8 convolution", "float16 layer of int4 weights"} <= with_matrix_units
    assert {name for name in CASES if "float8" in name} <= with_matrix_units
    assert "convolution by uneven bytes" in with_matrix_units
    if machine.backend == "cuda":  # whose matrix units would round float32
        assert not {"float32 layer", "float32 attention", "convolution"} & with_matrix_units
    if architecture == "sm_90":
        widest = {"bfloat16 attention", "widest float16 attention"}
        assert widest <= {name for name, x in taken if x.matrix_instruction == "wgmma"}


def test_the_widest_attention_fits_the_registers_of_a_graphics_card():
    taken = resources("gfx1100", ["widest attention", "widest float16 attention"])
    assert {x.spills for _, x in taken} == {0}


def test_the_first_gpus_with_float8_round_to_it_once():
    assert "mma" in {x.matrix_instruction for _, x in resources("sm_89", ["float8 layer"])}


def test_the_script_reports_each_kernel(tmp_path):
    model = parse("(float16[n, 4096] x, float16[4096, 256] w) => (float16[n, 256] y) { y = MatMul(x, w) }")
    onnx.save(model, tmp_path / "layer.onnx")
    script = ROOT / "scripts" / "compile_for_gpus.py"
    lines = run_compiler(script, tmp_path / "layer.onnx", "--arch", "sm_90").decode().splitlines()
    _, product, join, summary = map(str.split, lines)
    assert product[2] == "product" and int(product[4]) >= 132
    assert (product[6], product[8], join[2]) == ("0", "wgmma", "join_parts")
    assert " ".join(summary) == "sm_90: 2 kernels, 2 compiled, 0 fall short"
