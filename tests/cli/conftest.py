import shlex
from json import loads

import onnx
import pytest

from graphkiln.cli import main
from graphkiln.ops import MatMul
from graphkiln.passes import rewrite
from graphkiln.passes.pipeline import Stage
from graphkiln.targets import cpu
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
            main(shlex.split(line))
        printed = capsys.readouterr()
        assert stop.value.code == status, printed
        return loads(printed.out) if "--json" in line else printed.out + printed.err

    return call


@rewrite("tanh")
def forget_tanh_of_a_product(g, node):
    return node.inputs[0] if isinstance(node.inputs[0].producer.op, MatMul) else None


@pytest.fixture
def planted(monkeypatch):
    monkeypatch.setitem(cpu.PIPELINE.stages, "planted", Stage([[forget_tanh_of_a_product]]))
