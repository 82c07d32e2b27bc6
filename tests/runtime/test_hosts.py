"""Processes that are set up in unusual ways."""

import ctypes
import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.cli import main
from tests.onnx_models import model, node, parse, random, tensor

on_x86_linux = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="knows this system's numbers"
)


def run_script(script, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.fixture(scope="module")
def product(tmp_path_factory):
    """A saved program with enough work for the pool. Its weights are all one."""
    path, weights = tmp_path_factory.mktemp("product") / "product.kiln", np.ones((256, 256), "f")
    proto = model([node("MatMul", "x w", "y")], {"x": tensor("f", ["n", 256])}, ["y"], {"w": weights})
    graphkiln.compile(proto).save(path)
    return path


WITH_GREENLETS = """
import sys
if sys.argv[1] == "late":
    import filelock, graphkiln
    graphkiln.load(sys.argv[2], threads=2)
from gevent import monkey
monkey.patch_all()
import gevent, graphkiln, numpy
from graphkiln.runtime import spool

def write_entry(*arguments, write=spool.write_after_weights):
    gevent.sleep(0.2)  # with the cache locked
    write(*arguments)

def serve(rows):
    product = graphkiln.load(sys.argv[2], threads=3)
    for _ in range(5):
        y = product.run({"x": numpy.ones((500, 256), "f")})["y"]
        gevent.sleep(0.01)
    return graphkiln.compile(sys.argv[3]).run({"a": y[:rows, 0], "b": y[:2, 0]})["y"].tolist()

spool.write_after_weights = write_entry
print([task.get() for task in [gevent.spawn(serve, rows) for rows in (2, 1, 1)]])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="gevent needs a network there")
@pytest.mark.parametrize("patching", ["early", "late"])
def test_greenlets_compile_and_run(product, tmp_path, patching):
    onnx.save(parse("(float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }"), tmp_path / "m.onnx")
    assert run_script(WITH_GREENLETS, patching, product, tmp_path / "m.onnx") == str([[512.0] * 2] * 3)


def flush_subnormals(library):
    environment = (ctypes.c_uint32 * 8)()
    library.fegetenv(environment)
    environment[7] |= 0x8040  # MXCSR's flush-to-zero and denormals-are-zero
    library.fesetenv(environment)


def round_upward(library):
    library.fesetround(0x800)


@on_x86_linux
@pytest.mark.parametrize(("change", "scale"), [(flush_subnormals, 1e-41), (round_upward, 1)])
def test_workers_take_on_the_callers_floating_point_mode_and_give_it_up(product, change, scale):
    alone, together = (graphkiln.load(product, threads) for threads in (1, 3))
    feeds, library = {"x": random(200, 256) * np.float32(scale)}, ctypes.CDLL("libm.so.6")
    usual = together.run(feeds)["y"].tobytes()
    library.fegetenv(environment := (ctypes.c_uint32 * 8)())
    try:
        change(library)
        expected = alone.run(feeds)["y"].tobytes()
        results = {together.run(feeds)["y"].tobytes() for _ in range(300)}
    finally:
        library.fesetenv(environment)
    assert expected != usual
    assert results == {expected}
    assert {together.run(feeds)["y"].tobytes() for _ in range(5)} == {usual}


FLUSHES_ON_ARM = r"""
#include <stdio.h>
#include "net.h"

int main(void) {
    static float x[64][64];
    for (int i = 0; i < 64 * 64; i++) x[i / 64][i % 64] = 1e-41f;
    net_model *model = net_create("net.weights", 3);
    net_tensor in[] = {{x, {64, 64}}}, out[1];
    for (int flushes = 1; flushes >= 0; flushes--) {
        long zeros = 0;
        __builtin_aarch64_set_fpcr(flushes << 24);
        for (int run = 0; run < 10; run++) {
            if (net_run(model, in, out)) return 1;
            for (int i = 0; i < 64 * 512; i++) zeros += ((const int *)out[0].data)[i] == 0;
        }
        printf("%ld\n", zeros);
    }
}
"""


@pytest.mark.skipif(
    not all(map(shutil.which, ["qemu-aarch64", "aarch64-linux-gnu-gcc"])), reason="needs QEMU and Arm's GCC"
)
def test_workers_take_on_the_callers_floating_point_mode_on_arm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = {"w": np.ones((64, 512), "f")}
    onnx.save(model([node("MatMul", "x w", "y")], {"x": tensor("f", ["n", 64])}, ["y"], weights), "net.onnx")
    with pytest.raises(SystemExit, match="0"):
        main(["compile", "net.onnx", "--emit", "c-library", "--cpu", "armv8-a"])
    (tmp_path / "main.c").write_text(FLUSHES_ON_ARM)
    subprocess.run(["aarch64-linux-gnu-gcc", "-O1", "main.c", "net.o", "-lm", "-pthread"], check=True)
    zeros = subprocess.check_output(["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "a.out"], timeout=300)
    assert list(map(int, zeros.split())) == [10 * 64 * 512, 0]


RESTRICTED = """
import ctypes, struct, sys
import numpy, graphkiln

def prctl(*arguments):
    return ctypes.CDLL(None).prctl(*map(ctypes.c_ulong, (*arguments, 0, 0, 0, 0)))

def refuse(call, protection=0):
    "A seccomp filter: this system call fails if its third argument has all these bits."
    load, keep_bits, skip_unless, give = 0x20, 0x54, 0x15, 0x06
    steps = [(load, 0, 0, 0), (skip_unless, 0, 4, call), (load, 0, 0, 32), (keep_bits, 0, 0, protection)]
    steps += [(skip_unless, 0, 1, protection), (give, 0, 0, 0x50001), (give, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = (ctypes.c_uint64 * 2)(len(steps), ctypes.addressof(code))
    assert prctl(NO_NEW_PRIVS, 1) == prctl(SECCOMP, 2, ctypes.addressof(program)) == 0

NO_NEW_PRIVS, SECCOMP, MDWE = 38, 22, 65
MMAP, MPROTECT, MEMFD_CREATE, WRITE, EXECUTE = 9, 10, 319, 2, 4
if sys.argv[1] == "prctl":
    if prctl(MDWE, 1):
        print("unsupported")
        sys.exit()
else:  # as systemd does on older kernels
    refuse(MPROTECT, EXECUTE)
    refuse(MMAP, WRITE | EXECUTE)
if sys.argv[1] == "no memfd":
    refuse(MEMFD_CREATE)
if sys.argv[1] == "no code":
    import tempfile  # these load libraries, which will soon be impossible
    graphkiln.load(sys.argv[2])
    refuse(MMAP, EXECUTE)
try:
    program = graphkiln.load(sys.argv[2], threads=2, recompile=sys.argv[1] == "prctl")
    print(program.run({"x": numpy.ones((500, 256), "f")})["y"].min())
except graphkiln.GraphkilnError as error:
    print(error)
"""


@on_x86_linux
@pytest.mark.parametrize("restriction", ["prctl", "seccomp", "no memfd"])
def test_code_runs_where_written_memory_may_not_be_executed(product, restriction):
    if (printed := run_script(RESTRICTED, restriction, product)) == "unsupported":
        pytest.skip("needs Linux 6.3")
    assert printed == "256.0"


@on_x86_linux
def test_where_no_code_may_run_the_error_says_so(product):
    assert "does not let this process run generated code" in run_script(RESTRICTED, "no code", product)
