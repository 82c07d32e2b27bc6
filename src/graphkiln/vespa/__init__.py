"""Vespa ranking expressions, both ways: compile them to native code, and export ONNX models as them."""

from graphkiln.frontends.vespa.language.syntax import string_value
from graphkiln.vespa._programs import compile, format, load, type_of
from graphkiln.vespa._tensor import Tensor
from graphkiln.vespa.exporter.api import Export, export
from graphkiln.vespa.reranking.phases import Hit, rerank

__all__ = [
    "Export",
    "Hit",
    "Tensor",
    "compile",
    "export",
    "format",
    "load",
    "rerank",
    "string_value",
    "type_of",
]
