import os
import struct
import subprocess
import sys
from types import SimpleNamespace

import filelock
import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.runtime import cache, digests, processor
from tests.onnx_models import assert_same, model, node, random, tensor

X = random(3, 40)


def save(path, seed=0, **options):
    weights = random(40, 30, seed=seed)
    proto = model([node("MatMul", "x w", "y")], {"x": tensor(np.float32, ["n", 40])}, ["y"], {"w": weights})
    onnx.save(proto, path, **options)
    return X @ weights


def answer(path, **options):
    return graphkiln.compile(path, **options).run({"x": X})["y"]


def test_only_new_contents_or_options_compile_again(builds, tmp_path):
    expected = save(tmp_path / "a.onnx")
    save(tmp_path / "copy.onnx")
    for source in (tmp_path / "a.onnx", tmp_path / "copy.onnx", (tmp_path / "a.onnx").read_bytes()):
        assert_same(answer(source, threads=1 + len(builds)), expected)
    assert len(builds) == 1
    assert_same(answer(tmp_path / "a.onnx", shapes={"x": (3, 40)}), expected)
    expected = save(tmp_path / "a.onnx", seed=1)
    assert_same(answer(tmp_path / "a.onnx"), expected)
    assert len(builds) == 3


def test_external_data_is_part_of_the_key(cache_folder, builds, tmp_path):
    for seed in (0, 1, 0):
        (tmp_path / "weights").unlink(missing_ok=True)
        expected = save(tmp_path / "a.onnx", seed, save_as_external_data=True, location="weights")
        assert_same(answer(tmp_path / "a.onnx"), expected)
    assert len(builds) == 2


@pytest.mark.parametrize("damage", ["weights", "code", "footer", "cut", "empty", "notes"])
def test_a_damaged_cache_is_ignored(cache_folder, builds, tmp_path, damage):
    expected = save(tmp_path / "a.onnx")
    answer(tmp_path / "a.onnx")
    (entry,) = cache_folder.glob("*.files" if damage == "notes" else "*.entry")
    contents = bytearray(entry.read_bytes())
    if damage in ("cut", "empty"):
        del contents[len(contents) // 2 if damage == "cut" else 0 :]
    else:
        contents[{"weights": 3, "code": 6000, "footer": -30, "notes": 0}[damage]] ^= 0x40
    entry.write_bytes(contents)
    assert_same(answer(tmp_path / "a.onnx"), expected)
    assert len(builds) == 2


def test_code_is_checked_with_the_sizes_that_cut_it_up(cache_folder, builds, tmp_path):
    expected = save(tmp_path / "a.onnx")
    answer(tmp_path / "a.onnx")
    (entry,) = cache_folder.glob("*.entry")
    contents, status = bytearray(entry.read_bytes()), entry.stat()
    weight_bytes, code_bytes = struct.unpack_from("<2Q", contents, -20)
    struct.pack_into("<2Q", contents, -20, weight_bytes, code_bytes + 1)
    entry.write_bytes(contents)
    os.utime(entry, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_same(answer(tmp_path / "a.onnx"), expected)
    assert len(builds) == 2


@pytest.mark.skipif(sys.platform == "win32", reason="making a link needs a privilege")
def test_a_link_that_moves_to_the_same_graph_with_other_data_gets_that_data(cache_folder, tmp_path):
    link = tmp_path / "latest.onnx"
    for seed in 0, 1:
        (release := tmp_path / str(seed)).mkdir()
        expected = save(release / "a.onnx", seed, save_as_external_data=True, location="weights")
        link.unlink(missing_ok=True)
        link.symlink_to(release / "a.onnx")
        assert_same(answer(link), expected)


def test_on_windows_an_old_file_that_was_just_written_to_counts_as_new(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert digests.last_change(SimpleNamespace(st_ctime_ns=1, st_mtime_ns=9)) == 9


def test_a_missing_folder_is_made(cache_folder, tmp_path):
    cache_folder.rmdir()
    save(tmp_path / "a.onnx")
    answer(tmp_path / "a.onnx")
    assert len(list(cache_folder.glob("*.entry"))) == 1


def test_a_folder_that_cannot_be_written_is_skipped(tmp_path, monkeypatch):
    expected = save(tmp_path / "a.onnx")
    monkeypatch.setenv("GRAPHKILN_CACHE", str(tmp_path / "a.onnx" / "cache"))
    assert_same(answer(tmp_path / "a.onnx"), expected)


def test_the_cache_is_bounded_and_removes_only_its_own_files(cache_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 40_000)
    (cache_folder / "theirs.lock").write_bytes(bytes(50_000))
    for seed in range(6):
        save(tmp_path / "a.onnx", seed)
        answer(tmp_path / "a.onnx")
    assert 1 <= len(list(cache_folder.glob("*.entry"))) <= 3
    assert (cache_folder / "theirs.lock").exists()


START = """
import sys, numpy, graphkiln
graphkiln.compile(sys.argv[1]).run({"x": numpy.ones((1, 40), "f")})
print(sorted({"onnx", "llvmlite", "ml_dtypes", "graphkiln.ir"} & sys.modules.keys()))
"""


def test_one_process_fills_the_cache_and_the_others_import_no_compiler(tmp_path):
    save(tmp_path / "a.onnx")
    processor._newer_features.__wrapped__()  # where LLVM must be asked about the CPU, that is done once
    command = [sys.executable, "-c", START, tmp_path / "a.onnx"]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    imported = sorted(process.communicate()[0].strip() for process in processes)
    assert imported == ["['graphkiln.ir', 'llvmlite']", "[]", "[]"]
    later = [sys.executable, "-c", START + "print('filelock' in sys.modules)", tmp_path / "a.onnx"]
    assert subprocess.check_output(later, text=True).split() == ["[]", "False"]


def test_a_process_that_is_stuck_holds_up_another_only_for_a_while(cache_folder, tmp_path, monkeypatch):
    expected = save(tmp_path / "a.onnx")
    monkeypatch.setattr(cache, "_LONGEST_WAIT_SECONDS", 0.1)
    answer(tmp_path / "a.onnx")
    (note,) = cache_folder.glob("*.files")
    note.unlink()
    with filelock.FileLock(note.with_suffix(".lock")):
        assert_same(answer(tmp_path / "a.onnx"), expected)
