"""Runs the snippets in the manual's pages, in order."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import onnx
import pytest

from graphkiln.cli import main
from graphkiln.frontends.onnx.registry import CUSTOM
from tests.onnx_models import model, node, parse, random, tensor

DOCS = Path(__file__).parents[1] / "docs"


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layer = model([node("MatMul", "x w", "y")], {"x": tensor("f", ["batch", 4])}, ["y"], {"w": random(4, 3)})
    onnx.save(layer, "model.onnx")
    cell = "(float[n, 4] x, float[n, 4] state) => (float[n, 4] next_state) { next_state = Add(x, state) }"
    onnx.save(parse(cell), "cell.onnx")
    yield
    CUSTOM.pop(("com.example", "Cube"), None)


@pytest.mark.parametrize(
    "page", ["python-api", "command-line", "migration", "deployment", "extending", "quantization"]
)
def test_snippets_run(page):
    snippets = re.findall(r"^```(\w+)\n(.*?)^```", (DOCS / f"{page}.md").read_text("utf-8"), re.M | re.S)
    assert snippets
    names = {}
    for language, text in snippets:
        if language == "python":
            exec(text, names)
        elif language == "sh":
            for line in text.splitlines():
                with pytest.raises(SystemExit, match=r"^0$"):
                    main(shlex.split(line, comments=True)[1:])
        elif language == "c" and shutil.which("cc"):
            Path("main.c").write_text(text)
            subprocess.run("cc main.c net.o -lm -pthread && ./a.out", shell=True, check=True)
