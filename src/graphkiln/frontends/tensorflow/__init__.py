"""From TensorFlow's formats to ONNX, through tf2onnx.

    __main__.py    the converter
    handlers.py    operators that tf2onnx lacks
    screening.py   keeps it from running what a model's graph would do to the machine

It runs in a process of its own, because TensorFlow aborts on some damaged files, prints much, and sets global
state. So this process never imports TensorFlow.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence

from graphkiln.errors import ModelError
from graphkiln.support.foreign_formats import TensorFlowModel

REFUSED = 3  # the converter's exit status when it has written a reason in the place of the model


def convert(model: TensorFlowModel, outputs: Sequence[str], channels_first: bool) -> bytes:
    """`outputs` are nodes of a frozen graph. `channels_first` makes inputs and outputs of rank 4 NCHW."""
    import subprocess
    import tempfile
    from importlib.util import find_spec
    from pathlib import Path

    if not (find_spec("tensorflow") and find_spec("tf2onnx")):
        raise ModelError(f"{model.path} is {model.format}; to read it, pip install 'graphkiln[tensorflow]'")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "KERAS_BACKEND": "tensorflow",
        "CUDA_VISIBLE_DEVICES": "-1",
    }
    with tempfile.TemporaryDirectory(prefix="graphkiln-") as folder:
        result = Path(folder, "result")
        job = [model.format, os.path.abspath(model.path), list(outputs), channels_first, str(result)]
        command = [sys.executable, "-P", "-m", __name__]
        child = subprocess.run(command, input=json.dumps(job).encode(), capture_output=True, env=environment)
        if child.returncode == 0:
            return result.read_bytes()
        if child.returncode == REFUSED:
            reason = result.read_text("utf-8")
        else:
            last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            reason = f"TensorFlow stopped with status {child.returncode}: {last_line}"
    raise ModelError(f"cannot convert {model.path}, {model.format}: {reason}")
