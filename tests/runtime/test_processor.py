"""What is found out about the CPU, and what it changes."""

import os
import sys

import numpy as np
import pytest

import graphkiln
from graphkiln.runtime import options, processor, system, topology
from graphkiln.runtime.options import Options
from graphkiln.runtime.processor import LEVELS, Tuning
from graphkiln.targets.cpu.isa.machine import MACHINES, machine_for
from tests.onnx_models import model, node, random

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="stands in for Linux's files")


@pytest.fixture
def afresh():
    """Forgets what was found, before and after the test."""
    found = processor.best_cpu, processor.host_tuning, processor._newer_features, topology._core_of

    def forget():
        for function in found:
            function.cache_clear()

    forget()
    yield forget
    forget()


def test_the_levels_found_are_those_that_llvm_finds():
    if not (features := set(processor._features_from_llvm().split())) >= {"sse2"}:
        pytest.skip("LLVM's list is complete only on x86")
    assert processor.runnable_cpus() == tuple(name for name in LEVELS if LEVELS[name] <= features)


@on_linux
@pytest.mark.parametrize(
    ("numpy_has", "listed", "best"),
    [
        ("x86-64-v3", "flags : avx2 avx_vnni", "x86-64-v3-vnni"),
        ("x86-64-v3", "flags : avx2 avx512_vnni", "x86-64-v3"),
        ("x86-64-v4-vnni", "flags : avx512_vnni", "x86-64-v4-vnni"),
        ("armv8.2-a-dotprod", "Features : asimddp i8mm", "armv8.6-a-i8mm"),
        ("armv8.2-a-dotprod", "Features : asimddp svei8mm", "armv8.2-a-dotprod"),
    ],
)
def test_features_that_numpy_lacks_are_found(afresh, monkeypatch, numpy_has, listed, best):
    table = dict.fromkeys(system.NUMPY_CORE.__cpu_features__, False)
    table |= {processor._NUMPY_NAMES.get(name, name.upper()): True for name in LEVELS[numpy_has]}
    monkeypatch.setattr(system.NUMPY_CORE, "__cpu_features__", table)
    monkeypatch.setattr(topology, "processor_description", lambda: listed)
    assert processor.runnable_cpus()[-1] == processor.best_cpu() == best
    assert ("x86-64-v3-vnni" in processor.runnable_cpus()) == ("avx_vnni" in listed)


def test_llvm_is_asked_once_for_each_kind_of_cpu(afresh, monkeypatch):
    answers = iter(["avxvnni amx-int8", "avx2"])
    monkeypatch.setattr(processor, "_features_from_llvm", lambda: next(answers))
    monkeypatch.setattr(processor, "__file__", os.__file__)  # a file that was just edited is not remembered
    monkeypatch.setattr(sys, "platform", "win32")
    for name, expected in [("new", True), ("old", False)] * 2:
        afresh()
        monkeypatch.setattr(topology, "processor_description", lambda name=name: name)
        assert ({"avxvnni", "amxint8"} <= set(processor._newer_features())) == expected


def test_a_level_that_numpy_knows_needs_no_other_answer(monkeypatch):
    plainest = processor.runnable_cpus()[0]
    monkeypatch.delattr(processor, "_newer_features")
    assert processor.can_run(plainest)
    assert not processor.can_run("armv8.6-a-i8mm" if plainest == "x86-64" else "x86-64-v3-vnni")


def test_this_machines_cores_and_caches_are_plausible():
    size = topology.second_cache_bytes()
    assert 1 <= topology.usable_cores() <= os.cpu_count()
    assert size == 0 or 64 << 10 <= size <= 64 << 20


@pytest.mark.parametrize(
    ("description", "expected"),
    [
        ("vendor_id\t: AuthenticAMD\ncpu family\t: 25\n", ("amd", True)),
        ("vendor_id\t: AuthenticAMD\ncpu family\t: 21\n", ("amd", False)),
        ("AMD64 Family 23 Model 49 Stepping 0, AuthenticAMD", ("amd", True)),
        ("Intel64 Family 6 Model 85 Stepping 4, GenuineIntel", ("intel", False)),
        ("", ("", False)),
    ],
)
def test_only_a_known_zen_has_addition_pipes(afresh, monkeypatch, description, expected):
    monkeypatch.setattr(topology, "processor_description", lambda: description)
    machine = machine_for(Options())
    assert (machine.vendor, machine.has_addition_pipes) == expected
    assert machine_for(Options(cpu=machine.name)) == MACHINES[machine.name]


@on_linux
def test_hyperthreads_count_once_and_a_shared_cache_is_divided(afresh, monkeypatch, tmp_path):
    files = {f"cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)}
    caches = ["1 Data 48K 00,00000011", "1 Instruction 32K 00,00000011", "2 Unified 4096K 00,00000033"]
    for index, values in enumerate(caches):
        for name, value in zip(["level", "type", "size", "shared_cpu_map"], values.split(), strict=True):
            files[f"cpu0/cache/index{index}/{name}"] = value
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(topology, "_CPUS", str(tmp_path))
    assert topology.second_cache_bytes() == 2 << 20
    for cpus, quota, cores in [(range(8), 9, 4), ({0, 4}, 9, 1), ({0, 1, 5}, 9, 2), (range(8), 2.5, 3)]:
        monkeypatch.setattr(os, "sched_getaffinity", lambda _, cpus=cpus: cpus)
        monkeypatch.setattr(topology, "cgroup_quota", lambda quota=quota: quota)
        assert topology.usable_cores() == cores


def test_the_tightest_quota_of_a_control_group_counts(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "a/cpu.max").write_text("150000 100000\n")
    (tmp_path / "a/b/cpu.max").write_text("max 100000\n")
    (tmp_path / "membership").write_text("0::/a/b\n")
    assert topology.cgroup_quota(str(tmp_path), str(tmp_path / "membership")) == 1.5


def test_cache_sizes_change_the_code_but_not_the_bits(monkeypatch, tmp_path):
    nodes = [
        node("Conv", "x k", "a", pads=[1] * 4),
        node("Flatten", "a", "b", axis=2),
        node("MatMul", "b w", "y"),
    ]
    x, constants = random(1, 40, 30, 30), {"k": random(40, 40, 3, 3), "w": random(900, 70)}
    source, programs = model(nodes, {"x": x}, ["y"], constants).SerializeToString(), []
    for l2_bytes in (64 << 10, 4 << 20):
        monkeypatch.setattr(options, "host_tuning", lambda size=l2_bytes: Tuning(l2_bytes=size))
        programs.append(graphkiln.compile(source))
    small, large = programs
    assert small._usual.artifact.program.code != large._usual.artifact.program.code
    small.save(tmp_path / "small.kiln")
    for program in (small, graphkiln.load(tmp_path / "small.kiln", recompile=False)):
        np.testing.assert_array_equal(program.run({"x": x})["y"], large.run({"x": x})["y"])
