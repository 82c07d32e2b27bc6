"""Vespa ranking expressions, both ways: compile them to native code, and export ONNX models as them."""

from graphkiln.frontends.vespa.language.syntax import string_value
from graphkiln.vespa._programs import compile, format, load, type_of
from graphkiln.vespa.exporter.api import Export, export

__all__ = ["Export", "compile", "export", "format", "load", "string_value", "type_of"]
