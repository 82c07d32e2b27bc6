"""What commands print and write."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.full_disk import contents, full_disk
from tests.onnx_models import assert_same, model, node, parse, tensor

NAME = '[bold]a"\n\x1b[2J*/*\\'
SHOWN = '[bold]a"\\n\\x1b[2J*/*\\'


@pytest.fixture
def awkward(kiln):
    """The model's file, quoted for a command line."""
    onnx.save(
        model([node("Neg", [NAME], [f"{NAME}y"])], {NAME: tensor("f", [NAME])}, [f"{NAME}y"]), "a\tb.onnx"
    )
    return "'a\tb.onnx'"


@pytest.mark.parametrize("command", ["inspect", "run", "verify", "perf -n 1"])
def test_a_name_is_printed_as_text_on_one_line(kiln, awkward, command):
    printed = kiln(f"{command} {awkward}")
    assert SHOWN in printed
    assert printed.replace("\n", "").isprintable()


def test_a_path_is_printed_as_text(kiln, awkward):
    assert kiln(f"compile {awkward}").startswith("Wrote a\\tb.kiln")
    assert "cannot read \\x07.onnx" in kiln("run \x07.onnx", status=1)


def test_a_name_stays_text_in_a_drawing(kiln, awkward):
    kiln(f"inspect {awkward} --draw a.dot")
    assert r'input0 [label="[bold]a\"\\n\\x1b[2J*/*\\\nfloat32' in Path("a.dot").read_text()


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_name_stays_text_in_a_header(kiln, awkward):
    kiln(f"compile {awkward} --emit c-library -o '2 nets'")
    Path("main.c").write_text('#include "2 nets.h"\n_Static_assert(MODEL_2_NETS_INPUTS == 1, "");\n')
    subprocess.run(["cc", "-Wall", "-Werror", "-fsyntax-only", "main.c"], check=True)


@pytest.mark.parametrize(
    "line",
    [
        "compile net.onnx --emit c-library",
        "compile net.onnx -o net.weights",
        "run net.onnx -o net.weights",
        "quantize net.onnx float16 -o net.weights",
    ],
)
def test_no_output_takes_the_place_of_the_models_data(kiln, tmp_path, line):
    onnx.save(
        onnx.load("m.onnx"), "net.onnx", save_as_external_data=True, location="net.weights", size_threshold=0
    )
    before = contents(tmp_path)
    assert "net.weights is the model's external data" in kiln(line, status=1)
    assert contents(tmp_path) == before


def test_a_type_that_numpy_lacks_is_written_as_float32(kiln):
    onnx.save(parse("(float[2] x) => (bfloat16[2] y) { y = Cast<to = 16>(x) }"), "b.onnx")
    kiln("run b.onnx --fill1 x -o b.npz")
    assert_same(np.load("b.npz")["y"], np.ones(2, np.float32))


@pytest.mark.parametrize(
    ("line", "status", "room"),
    [
        ("run m.onnx -o y.npz", 0, 100),
        ("inspect m.onnx -o m.txt", 0, 100),
        ("inspect m.onnx --draw m.dot", 0, 100),
        ("perf m.onnx -n 1 --trace t.json", 0, 100),
        ("quantize m.onnx float16", 0, 100),
        ("compile m.onnx", 0, 100),
        ("compile m.onnx --emit c-library", 0, 2000),
        ("verify m.onnx --reduce small", 1, 400),
    ],
)
@pytest.mark.usefixtures("planted")
def test_on_a_full_disk_the_old_files_stay(kiln, tmp_path, cache_folder, line, status, room):
    kiln(line, status)
    shutil.rmtree(cache_folder, ignore_errors=True)
    for file in contents(tmp_path).keys() - {tmp_path / "m.onnx"}:
        file.write_bytes(b"old")
    before = contents(tmp_path)
    with full_disk(room):
        assert "error: cannot write" in kiln(line, status=1)
    assert contents(tmp_path) == before
