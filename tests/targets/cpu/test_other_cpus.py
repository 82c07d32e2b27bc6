"""Code for CPUs and systems other than this one."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from graphkiln.ir import DType, run_graph
from graphkiln.ops import Normalize, Pool, recur
from graphkiln.runtime.abi import Context
from graphkiln.runtime.options import Options
from graphkiln.targets import cpu as cpu_target
from graphkiln.targets.cpu.emit import Unit
from graphkiln.targets.cpu.isa.machine import MACHINES
from graphkiln.targets.cpu.isa.microkernel import Microkernel
from graphkiln.targets.cpu.kernels.matmul import tile
from graphkiln.targets.cpu.native.support import support_image
from graphkiln.targets.cpu.toolchain.linker import link
from graphkiln.targets.cpu.toolchain.llvm import compile_assembly, compile_object
from tests.graphs import assert_close, module_of, normal
from tests.targets.cpu.test_attention import attend
from tests.targets.cpu.test_products import conv, window

C_LIBRARY = {"malloc", "calloc", "free", "memcpy", "memset", "memmove"}


def every_kind_of_kernel(g, x):
    x = g.apply("gelu", conv(g, x, normal(35, 3, 3, 3) / 5, stride=2, pad=1))
    x = g.apply("sigmoid", conv(g, x, normal(35, 35, 3, 3) / 17, pad=1))
    x = g.apply("atan", conv(g, x, normal(35, 1, 3, 3), 35, pad=1))
    x = g.emit(Pool("max", window(x, (2, 2), stride=2)), x)
    tokens = g.transpose(g.reshape(x, (1, 35, x.shape[2] * x.shape[3])), (0, 2, 1))
    tokens = g.emit(Normalize((2,), 1e-5), tokens)
    tokens = attend(g, tokens, tokens, tokens, lambda scores: scores / 6)

    def cell(state, row):
        return [g.apply("tanh", state @ g.constant(normal(35, 35) / 9) + row)] * 2

    _, states = recur(g, cell, [g.mean(tokens, [1])[0]], [g.transpose(tokens, (1, 0, 2))])
    return g.cast(states, DType.FLOAT16)


@pytest.fixture(scope="module")
def module():
    return module_of(every_kind_of_kernel, (1, 3, "h", "w"))


@pytest.mark.parametrize(
    ("name", "system"), [("armv8-a", "darwin"), ("x86-64-v3", "win32"), ("x86-64", "win32")]
)
def test_code_for_other_systems_needs_only_the_c_library_and_python(module, name, system):
    unit = cpu_target.write_program(cpu_target.prepare(module.graph), Options(cpu=name)).unit
    assert link(compile_object(unit, system)).imports.keys() <= C_LIBRARY | {"_fltused"}
    imports = support_image(MACHINES[name].architecture, system).imports
    assert {symbol for symbol in imports if not symbol.startswith("Py")} <= C_LIBRARY


def test_arm_code_leaves_the_platform_register_alone(module):
    unit = cpu_target.write_program(cpu_target.prepare(module.graph), Options(cpu="armv8-a")).unit
    assert not re.search(r"\b[wx]18\b", compile_assembly(unit, "darwin"))


@pytest.mark.parametrize("machine", MACHINES.values(), ids=MACHINES)
def test_the_register_tile_spills_no_vector(machine):
    unit, shape = Unit(machine), Microkernel.on(machine, DType.FLOAT32)
    unit.shared(tile._tile, shape, True)
    blocks = re.split(r"\n\.LBB\w+:", compile_assembly(unit, "linux"))
    loops = [block for block in blocks if len(re.findall("fmadd|fmla|mulps", block)) >= 12]
    assert loops
    for loop in loops:
        assert not re.search(r"[xyz]mm\d+.*%rsp|%rsp.*[xyz]mm\d|\bq\d+, \[sp", loop)


needs_qemu = pytest.mark.skipif(
    not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-gcc")),
    reason="needs qemu-user and a C compiler for Arm",
)


@needs_qemu
def test_neon_code_gives_the_right_answer_under_emulation(module, tmp_path):
    x = normal(1, 3, 37, 50)
    (expected,) = run_graph(module.graph, [x])
    assert_close(run_on_arm(module, "armv8-a", x, expected, tmp_path), expected, 1e-3)


def run_on_arm(module, cpu, x, expected, tmp_path):
    """The one output for the one input. `expected` gives its type and shape."""
    prepared = type(module)(cpu_target.prepare(module.graph), module.output_names)
    artifact = cpu_target.build_artifact(prepared, Options(cpu=cpu))
    macros = {field.name: int(field) for field in (Context.WEIGHTS, Context.THREADS, Context.RESERVE)}
    for name, image in (("CODE", artifact.program), ("SUPPORT", artifact.support)):
        macros[f"{name}_IMPORTS"] = "".join(f'{{"{symbol}",{at}}},' for symbol, at in image.imports.items())
        macros |= {f"{symbol.upper()}_OFFSET": at for symbol, at in image.exports.items()}
    macros |= {
        "CONTEXT_WORDS": artifact.context_words,
        "OUTPUT_BYTES": expected.nbytes,
        "INPUT_SHAPE": ",".join(map(str, x.shape)),
    }
    files = {
        "code": artifact.program.code,
        "support": artifact.support.code,
        "weights": artifact.weights,
        "x": x,
    }
    for name, contents in files.items():
        (tmp_path / name).write_bytes(bytes(contents.data if isinstance(contents, np.ndarray) else contents))

    source, options = (
        Path(__file__).with_name("run_image.c"),
        [f"-D{name}={text}" for name, text in macros.items()],
    )
    subprocess.run(["aarch64-linux-gnu-gcc", *options, source, "-o", "harness"], cwd=tmp_path, check=True)
    subprocess.run(
        ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "harness", *files, "y"], cwd=tmp_path, check=True
    )
    return np.fromfile(tmp_path / "y", expected.dtype).reshape(expected.shape)
