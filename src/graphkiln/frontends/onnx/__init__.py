"""Reads ONNX models into the graph IR."""

from graphkiln.frontends.onnx.source import OnnxSource, parse_model, read_model

__all__ = ["OnnxSource", "parse_model", "read_model"]
