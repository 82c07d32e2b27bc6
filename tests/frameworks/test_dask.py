"""Runs the Dask example as a user would, on a local cluster that loses a worker."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.onnx_models import model, node, random, tensor

pytest.importorskip("distributed")
pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

EXAMPLE = Path(__file__).parents[2] / "examples" / "score_parquet_dask.py"
ROWS = 600

# Every process of the job starts with this. It kills the first worker that is about to publish a certain
# file, and stops and notes any use of an address that is not this machine's own.
WATCHER = """
import os, signal, sys

def watch(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("part1-00002.parquet"):
        try:
            open("{folder}/killed", "x").close()
        except FileExistsError:
            return
        os.kill(os.getpid(), signal.SIGKILL)
    if event in ("socket.bind", "socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        with open("{folder}/hosts", "a") as hosts:
            print(repr(arguments[1][0]), file=hosts)
        if arguments[1][0] != "127.0.0.1":
            raise PermissionError(arguments[1])

sys.addaudithook(watch)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGKILL")
def test_no_row_is_lost_or_doubled_when_a_worker_is_killed(tmp_path):
    x, weights = random(ROWS, 4), random(4, 3)
    layer = model([node("MatMul", "x w", "y")], {"x": tensor("f", ["batch", 4])}, ["y"], {"w": weights})
    onnx.save(layer, tmp_path / "model.onnx")
    table = pa.table({"id": np.arange(ROWS), "x": x.tolist()})
    (tmp_path / "rows").mkdir()
    for part in range(3):
        pq.write_table(table.slice(200 * part, 200), tmp_path / f"rows/part{part}.parquet", row_group_size=45)
    (tmp_path / "sitecustomize.py").write_text(WATCHER.format(folder=tmp_path))
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))

    printed = subprocess.check_output(
        [sys.executable, EXAMPLE, "model.onnx", "rows", "scored", "--workers", "2"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": paths, "DASK_TEMPORARY_DIRECTORY": str(tmp_path)},
        text=True,
        timeout=300,
    )

    assert (tmp_path / "killed").exists()
    assert printed == f"scored {ROWS} rows\n"
    scored = pq.read_table(tmp_path / "scored").sort_by("id")
    assert scored["id"].to_pylist() == list(range(ROWS))
    np.testing.assert_allclose(scored["y"].to_pylist(), x @ weights, rtol=1e-5, atol=1e-6)
    assert set((tmp_path / "hosts").read_text().split()) == {"'127.0.0.1'"}


def test_a_null_is_nan_among_floats_and_refused_among_integers():
    dense = runpy.run_path(str(EXAMPLE))["_dense"]
    np.testing.assert_array_equal(dense(pa.array([[1.0, None]])), [[1, np.nan]])
    with pytest.raises(ValueError, match="only a column of floats may have nulls"):
        dense(pa.array([[1, None]]))
