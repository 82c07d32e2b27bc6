"""A full disk, or a process that is killed, loses nothing that was there before."""

import subprocess
import sys

import onnx
import pytest

import graphkiln
from tests.full_disk import contents, full_disk
from tests.onnx_models import assert_same, model, node, random

X = random(3, 40)

STOPS_HALFWAY = """
import sys, time, graphkiln
from graphkiln.runtime import spool

def write_half(file, entry):
    file.write(b"half")
    file.flush()
    print("halfway", flush=True)
    time.sleep(120)

spool.write_entry = spool.write_after_weights = write_half
graphkiln.compile(sys.argv[1])
"""

SERVES = """
import sys, numpy, graphkiln
print("starting", flush=True)
y = graphkiln.compile(sys.argv[1]).run({"x": numpy.ones((3, 40), "f")})["y"]
print(y.sum(), "llvmlite" in sys.modules)
"""


def write_model(path, seed=0):
    """Gives its weights."""
    weights = random(40, 30, seed=seed)
    onnx.save(model([node("MatMul", "x w", "y")], {"x": X}, ["y"], {"w": weights}), path)
    return weights


def test_a_process_killed_while_it_fills_the_cache_holds_up_no_other(cache_folder, tmp_path):
    weights = write_model(path := tmp_path / "m.onnx")

    def start(script):
        return subprocess.Popen([sys.executable, "-c", script, path], stdout=subprocess.PIPE, text=True)

    with start(STOPS_HALFWAY) as victim:
        assert victim.stdout.readline() == "halfway\n"
        waiting = [start(SERVES) for _ in range(2)]
        assert [process.stdout.readline() for process in waiting] == ["starting\n"] * 2
        victim.kill()
    totals, compiled = zip(*(process.communicate(timeout=300)[0].split() for process in waiting), strict=True)
    assert list(map(float, totals)) == pytest.approx([3 * weights.sum()] * 2, rel=1e-4)
    assert sorted(compiled) == ["False", "True"]
    assert len(list(cache_folder.glob("*.entry"))) == 1


@pytest.mark.parametrize("room", [0, 1000])
def test_on_a_full_disk_the_cache_is_skipped_and_keeps_what_it_has(cache_folder, tmp_path, room):
    old, new = (write_model(tmp_path / f"{seed}.onnx", seed) for seed in range(2))
    graphkiln.compile(tmp_path / "0.onnx")
    before = contents(cache_folder)
    with full_disk(room):
        programs = [graphkiln.compile(tmp_path / f"{seed}.onnx") for seed in (1, 0)]
    programs.append(graphkiln.compile(tmp_path / "1.onnx"))
    assert_same([program.run({"x": X})["y"] for program in programs], [X @ new, X @ old, X @ new])
    assert before.items() <= contents(cache_folder).items()
    assert not list(cache_folder.glob("*.partial"))


def test_on_a_full_disk_saving_is_an_error_and_keeps_the_old_file(tmp_path):
    write_model(tmp_path / "m.onnx")
    program = graphkiln.compile(tmp_path / "m.onnx")
    program.save(tmp_path / "m.kiln")
    before = contents(tmp_path)
    with pytest.raises(graphkiln.GraphkilnError, match=r"cannot write .*m\.kiln"), full_disk():
        program.save(tmp_path / "m.kiln")
    assert contents(tmp_path) == before
