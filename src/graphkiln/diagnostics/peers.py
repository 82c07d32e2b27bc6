"""Other engines, to check against and to race. Their telemetry is turned off."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from graphkiln.errors import GraphkilnError
from graphkiln.support.extras import require

Runner = Callable[[], dict[str, Any]]


def open_peer(
    name: str, model: str | bytes, inputs: dict[str, Any], threads: int, *, plain: bool = False
) -> Runner:
    """A function that runs the model on these inputs. A `plain` peer rewrites as little as it can."""
    if name not in PEERS:
        raise GraphkilnError(f"unknown engine {name!r}; choose from {', '.join(PEERS)}")
    try:
        run = PEERS[name](model, inputs, threads, plain)
        run()
    except GraphkilnError:
        raise
    except Exception as error:  # their errors share no narrower base
        raise GraphkilnError(f"{name} cannot run this model: {error}") from None
    return run


def _onnxruntime(model: str | bytes, inputs: dict[str, Any], threads: int, plain: bool) -> Runner:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    onnxruntime = require("onnxruntime", "--against onnxruntime", "onnxruntime")
    if onnxruntime.__name__ != "onnxruntime":
        raise GraphkilnError("--against onnxruntime needs the real one, and graphkiln is standing in for it")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.x64quantprecision", "1")  # or int8 sums saturate on AVX2
    if plain:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda: dict(zip(names, session.run(None, inputs), strict=True))


def _openvino(model: str | bytes, inputs: dict[str, Any], threads: int, plain: bool) -> Runner:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    core = require("openvino", "--against openvino", "openvino").Core()
    network = core.read_model(model)
    network.reshape({name: list(array.shape) for name, array in inputs.items()})
    compiled = core.compile_model(
        network, "CPU", {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    )
    request, names = compiled.create_infer_request(), [port.get_names() for port in compiled.outputs]

    def run() -> dict[str, Any]:
        results = request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()
        return {name: array for aliases, array in zip(names, results, strict=True) for name in aliases}

    return run


PEERS = {"onnxruntime": _onnxruntime, "openvino": _openvino}
