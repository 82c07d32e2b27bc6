from json import loads

import onnx
import pytest

from graphkiln.cli import main
from tests.onnx_models import model, node, random, tensor


@pytest.fixture
def kiln(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds `m.onnx`. Gives what it printed, parsed if it is JSON."""
    monkeypatch.chdir(tmp_path)
    nodes = [
        node("Gather", "table ids", "e", name="embed"),
        node("MatMul", "e w", "m", name="dense"),
        node("Tanh", "m", "t", name="squash"),
        node("Shape", "t", "s"),
        node("Reshape", "t s", "r"),
        node("Neg", "r", "y", name="flip"),
    ]
    constants = {"table": random(12, 4), "w": random(4, 3)}
    onnx.save(model(nodes, {"ids": tensor("q", ["batch", "length"])}, ["y"], constants), "m.onnx")

    def call(line, status=0):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        printed = capsys.readouterr()
        assert stop.value.code == status, printed
        return loads(printed.out) if "--json" in line else printed.out + printed.err

    return call
