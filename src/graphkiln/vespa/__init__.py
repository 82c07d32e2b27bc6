"""Vespa ranking expressions, both ways: compile them to native code, and export ONNX models as them."""

from graphkiln.frontends.vespa.syntax import string_value
from graphkiln.vespa._export import Export, export
from graphkiln.vespa._programs import compile, format, load, type_of

__all__ = ["Export", "compile", "export", "format", "load", "string_value", "type_of"]
