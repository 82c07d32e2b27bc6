"""Input files, as people bring them."""

import json
import zipfile

import numpy as np
import onnx
import pytest

from graphkiln import InputError
from graphkiln.cli import main
from graphkiln.diagnostics import datasets
from graphkiln.signature import Spec
from graphkiln.support.files import read_arrays
from tests.onnx_models import model, node, tensor

IDS = np.array([[1, 2, 3], [4, 5, 6]])


@pytest.fixture
def negate(tmp_path, capsys):
    """Runs a model that negates an input of this name, in a folder with an awkward one."""
    folder = tmp_path / "mes modèles = [1] {x} %s"
    folder.mkdir()

    def run(array, name="ids"):
        onnx.save(model([node("Neg", [name], "y")], {name: tensor("q", ["n", 3])}, ["y"]), folder / "m.onnx")
        np.save(folder / "a.npy", array)
        with pytest.raises(SystemExit) as stop:
            main(["run", str(folder / "m.onnx"), "-i", f"{name}={folder / 'a.npy'}", "--json"])
        assert stop.value.code == 0
        return json.loads(capsys.readouterr().out)["y"]["first"]

    return run


@pytest.mark.parametrize(
    "array",
    [np.asfortranarray(IDS), IDS.astype(">i8"), IDS.astype(np.int32), np.asfortranarray(IDS, ">u2")],
    ids=["Fortran order", "big-endian", "int32", "all three"],
)
def test_any_layout_of_an_npy_file(negate, array):
    assert negate(array) == [-1, -2, -3, -4, -5, -6]


@pytest.mark.parametrize("name", ["a=b", "in\nput", "[red]{0} %s '\"é"])
def test_any_name_of_an_input(negate, name):
    assert negate(IDS, name) == [-1, -2, -3, -4, -5, -6]


def test_a_damaged_file_of_arrays_is_named(tmp_path):
    np.save(tmp_path / "a.npy", IDS)
    np.savez_compressed(tmp_path / "a.npz", ids=np.arange(1000))
    plain, packed = (tmp_path / "a.npy").read_bytes(), (tmp_path / "a.npz").read_bytes()
    assert zipfile.is_zipfile(tmp_path / "a.npz")
    for contents in b"", plain[:-1], plain.replace(b"3)", b"3("), packed[:60] + bytes(40) + packed[100:]:
        (tmp_path / "bad").write_bytes(contents)
        with pytest.raises(InputError, match=r"bad is not a \.npy or \.npz file"):
            read_arrays(str(tmp_path / "bad"))


def test_a_test_data_set_cannot_lead_out_of_its_folder(tmp_path):
    stored = onnx.TensorProto(dims=[1], data_type=onnx.TensorProto.UINT8, data_location="EXTERNAL")
    stored.external_data.add(key="location", value="../other")
    (tmp_path / "other").write_bytes(b"1")
    (tmp_path / "set").mkdir()
    (tmp_path / "set/output_0.pb").write_bytes(stored.SerializeToString())
    with pytest.raises(InputError, match=r"output_0\.pb.*outside"):
        datasets.read(tmp_path / "set", {}, {"y": Spec("uint8", (1,))})
