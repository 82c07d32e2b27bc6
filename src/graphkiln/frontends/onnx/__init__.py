"""Reads ONNX models into the graph IR."""

from graphkiln.frontends.onnx.source import OnnxSource, read_model

__all__ = ["OnnxSource", "read_model"]
