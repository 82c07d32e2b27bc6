import shutil
import subprocess

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.cli import main
from tests.onnx_models import model, node, random, tensor

PROGRAM = r"""
#include <stdio.h>
#include "net.h"
#include "other.h"

int run(void) { return 0; } /* the object's own `run` must not clash with it */

int main(void) {
    if (net_create("absent", 1) || net_create("other.weights", 1)) return 1;
    other_destroy(other_create("other.weights", 0));
    static float x[200][64];
    for (int i = 0; i < 200 * 64; i++) x[i / 64][i % 64] = i % 7 - 3;
    int64_t picks[] = {1, 199};
    net_model *model = net_create("net.weights", 3);
    net_tensor in[NET_INPUTS] = {{x, {200, 64}}, {picks, {2}}}, out[NET_OUTPUTS];
    for (int step = 0; step < 3; step++) {
        if (net_run(model, in, out)) return 2;
        in[NET_INPUT_X] = out[NET_OUTPUT_Y];
    }
    net_tensor y = out[NET_OUTPUT_Y], found = out[NET_OUTPUT_FOUND____S];
    fwrite(y.data, sizeof(float), y.shape[0] * y.shape[1], stdout);
    fwrite(found.data, sizeof(int64_t), found.shape[0] * found.shape[1], stdout);
    picks[1] = 200;
    if (!net_run(model, in, out)) return 3;
    fprintf(stderr, "%s\n", net_error(model));
    in[NET_INPUT_X].shape[1] = 5;
    if (!net_run(model, in, out)) return 4;
    fprintf(stderr, "%s\n", net_error(model));
    net_destroy(model);
    return run();
}
"""


def emit(seed, name, *options):
    found = "found*/ %s"
    nodes = [
        *(node("MatMul", "x w", "t"), node("Relu", "t", "y")),
        *(node("Gather", "y picks", "rows", name="100%s"), node("NonZero", "rows", [found])),
    ]
    inputs = {"x": tensor("f", ["n", 64]), "picks": tensor("q", ["k"])}
    onnx.save(model(nodes, inputs, ["y", found], {"w": random(64, 64, seed=seed)}), f"{name}.onnx")
    with pytest.raises(SystemExit, match="0"):
        main(["compile", f"{name}.onnx", "--emit", "c-library", *options])


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_c_program_gets_the_same_bits_and_the_same_errors(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    emit(0, "net")
    emit(1, "other")
    (tmp_path / "main.c").write_text(PROGRAM)
    subprocess.run(["cc", "-Wall", "-Werror", "main.c", "net.o", "other.o", "-lm", "-pthread"], check=True)
    done = subprocess.run(["./a.out"], capture_output=True, check=True, timeout=60)

    program, x = graphkiln.compile("net.onnx"), (np.arange(200 * 64) % 7 - 3).astype("f").reshape(200, 64)
    for _ in range(3):
        x, found = program.run({"x": x, "picks": [1, 199]}).values()
    assert done.stdout == x.tobytes() + found.tobytes()
    with pytest.raises(graphkiln.InputError, match="100%s") as refusal:
        program.run({"x": x, "picks": [1, 200]})
    assert done.stderr.decode().splitlines() == [
        str(refusal.value).partition(", given ")[0],  # Python goes on to list the inputs
        "the inputs' shapes do not suit the model",
    ]


@pytest.mark.parametrize(("cpu", "elf_machine"), [("armv8-a", 183), ("x86-64-v4", 62)])
def test_an_object_for_another_cpu(tmp_path, monkeypatch, cpu, elf_machine):
    monkeypatch.chdir(tmp_path)
    emit(0, "net", "--cpu", cpu)
    assert (tmp_path / "net.o").read_bytes()[18] == elf_machine
