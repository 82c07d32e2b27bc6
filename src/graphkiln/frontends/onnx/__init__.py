"""Reads ONNX models into the graph IR."""

from graphkiln.frontends.onnx.source import Source, read_model

__all__ = ["Source", "read_model"]
