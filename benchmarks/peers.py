"""Opens ONNX Runtime. Importing this turns telemetry off, so it comes before any other library."""

import os

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")


def onnxruntime_session(model, threads=None, *, exact_int8=False, optimised=True):
    """Without `exact_int8`, its sums of bytes saturate on AVX2."""
    import onnxruntime  # only now, so that a race counts it, and only against this engine

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or 0, 3
    if exact_int8:
        options.add_session_config_entry("session.x64quantprecision", "1")
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
