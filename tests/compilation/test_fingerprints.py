"""Files that a program needs again may be touched in any way that leaves their contents."""

import os
import pickle
import shutil

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln import ModelError
from tests.onnx_models import model, node, tensor

TABLE = np.arange(300_000, dtype=np.float32)  # too large for the program to keep a copy of its file
BROADCASTING = {"i": np.array([1, 2]), "j": np.array([3])}  # which calls for a variant


def leave_the_contents(path):
    os.chmod(path, 0o400)
    os.link(path, f"{path}.link")
    os.utime(path, (1, 1))
    os.replace(shutil.copy(path, f"{path}.copy"), path)


@pytest.fixture(params=["m.onnx", "m.data"])
def large_file(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nodes = [node("Add", "i j", "k"), node("Gather", "table k", "y")]
    proto = model(nodes, {"i": tensor("q", ["n"]), "j": tensor("q", ["m"])}, ["y"], {"table": TABLE})
    onnx.save(proto, "m.onnx", save_as_external_data=request.param == "m.data", location="m.data")
    return tmp_path / request.param


def programs():
    """One that is compiled, one from the cache, and one that has no place there."""
    return [graphkiln.compile("m.onnx", target) for target in ("cpu", "cpu", "ref")]


def test_permissions_links_and_times_are_no_change(large_file):
    compiled = programs()
    leave_the_contents(large_file)
    for program in compiled:
        program.save("m.kiln")
        assert pickle.dumps(program)
    assert compiled[1].run(BROADCASTING)["y"].tolist() == [4, 5]


def test_other_contents_are_a_change_whatever_the_times(large_file):
    compiled, status = programs(), os.stat(large_file)
    large_file.with_name("new").write_bytes(large_file.read_bytes().replace(TABLE[4:6].tobytes(), bytes(8)))
    os.utime("new", ns=(status.st_atime_ns, status.st_mtime_ns))
    os.replace("new", large_file)
    for program in compiled:
        with pytest.raises(ModelError, match=f"{large_file.name} is needed again, but has changed"):
            program.save("m.kiln")


def test_a_rank_profile_may_be_touched_too(tmp_path):
    (path := tmp_path / "p.profile").write_text("rank-profile p { first-phase { expression: 1 + 2 } }")
    program = graphkiln.vespa.load(path, target="ref")
    leave_the_contents(path)
    assert pickle.loads(pickle.dumps(program)).run({}) == {"first-phase": 3}
