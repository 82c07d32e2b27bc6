"""Code that is compiled in batches on several threads, and weights that are packed as they are written."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.frontends.onnx import read_model
from graphkiln.runtime.options import Options
from graphkiln.support import arrays
from graphkiln.support.threads import Crew
from graphkiln.targets import cpu
from graphkiln.targets.cpu.kernels.matmul import packing
from graphkiln.targets.cpu.toolchain import batches
from tests.guard_pages import no_cache
from tests.onnx_models import model, node, random, tensor

PICTURE = random(1, 32, 12, 12)


def mixed_layers():
    """With Winograd's method, products of floats and of bytes, and steps that run inside a kernel."""
    nodes = [
        node("Conv", "x k", "c", pads=[1] * 4),
        node("Reshape", "c rows", "r"),
        node("MatMul", "r w", "m"),
        node("DynamicQuantizeLinear", "m", "q scale zero"),
        node("MatMulInteger", "q b zero", "i"),
        node("Unsqueeze", "r one", "s"),
        node("RNN", "s wx wh", "y", hidden_size=8, direction="bidirectional"),
    ]
    constants = {
        "k": random(160, 32, 3, 3),
        "rows": np.array([-1, 288]),
        "w": random(288, 330),
        "b": (random(330, 200) * 30).astype(np.int8),
        "one": np.array([1]),
        "wx": random(2, 8, 288) / 300,
        "wh": random(2, 8, 8) / 8,
    }
    return model(nodes, {"x": tensor(np.float32, ["n", 32, 12, 12])}, ["i", "y"], constants)


def artifact(**options):
    return cpu.build_artifact(cpu.prepare_native(read_model(mixed_layers()).lower()), Options(**options))


@pytest.fixture
def tiny_batches(monkeypatch):
    monkeypatch.setattr(batches, "EARLY_BATCH", 1)


def test_functions_in_batches_of_their_own_give_the_same_bits(request):
    with no_cache():
        whole = graphkiln.compile(mixed_layers(), threads=1).run({"x": PICTURE})
        request.getfixturevalue("tiny_batches")
        np.testing.assert_equal(graphkiln.compile(mixed_layers(), threads=2).run({"x": PICTURE}), whole)


@pytest.mark.usefixtures("tiny_batches")
def test_an_image_for_arm_links_and_does_not_depend_on_the_threads():
    alone, together = (artifact(cpu="armv8-a", threads=threads).program for threads in (1, 4))
    assert alone == together and not any("." in name or name == "tables" for name in alone.imports)


@pytest.mark.parametrize("precision", ["full", "fast"])
def test_weights_are_the_same_when_packed_in_parts_and_when_written_to_the_cache(monkeypatch, precision):
    monkeypatch.setattr(packing, "_LEAST_DEFERRED_BYTES", 1 << 40)
    whole = artifact(precision=precision)
    for module, name in (
        (packing, "_LEAST_DEFERRED_BYTES"),
        (packing, "_BYTES_PACKED_AT_ONCE"),
        (arrays, "PIECE_BYTES"),
    ):
        monkeypatch.setattr(module, name, 1000)
    monkeypatch.setattr("graphkiln.targets.cpu.program.weights._CHUNK_BYTES", 4096)
    written = graphkiln.compile(mixed_layers(), precision=precision)._usual.artifact
    assert np.array_equal(written.weights, whole.weights) and written.weights_digest == whole.weights_digest


def test_a_crew_keeps_its_results_in_order_and_passes_on_an_error():
    with Crew(3) as crew:
        for number in range(50):
            crew.start(lambda number=number: number)
        assert crew.results() == list(range(50))
        crew.start(lambda: 1 // 0)
        with pytest.raises(ZeroDivisionError):
            crew.results()


PEAK = """
import sys, numpy, graphkiln
from pathlib import Path

def mebibytes(field):
    return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) >> 10

import graphkiln.targets.cpu
before = mebibytes("VmRSS:")
program = graphkiln.compile(sys.argv[1])
print(mebibytes("VmHWM:") - before, mebibytes("VmRSS:") - before)
"""


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="it reads Linux's accounts")
def test_compiling_holds_the_weights_once_and_then_lets_go_of_them(tmp_path):
    weights = random(2048, 2048)
    nodes = [node("MatMul", f"x{layer} w{layer}", f"x{layer + 1}") for layer in range(8)]
    constants = {f"w{layer}": weights + layer for layer in range(8)}  # 128 MiB
    onnx.save(model(nodes, {"x0": tensor(np.float32, ["n", 2048])}, ["x8"], constants), tmp_path / "m.onnx")
    peak, kept = map(int, subprocess.check_output([sys.executable, "-c", PEAK, tmp_path / "m.onnx"]).split())
    (tmp_path / "m.onnx").unlink()
    assert peak < 128 + 100 and kept < 100
