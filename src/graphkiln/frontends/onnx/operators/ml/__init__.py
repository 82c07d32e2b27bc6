"""The `ai.onnx.ml` domain: classical models, and the steps that prepare their features."""

from functools import partial

from graphkiln.frontends.onnx.registry import importer

ml_importer = partial(importer, domain="ai.onnx.ml")
