"""`graphkiln exec` puts this folder first on Python's path. This module swaps itself for the adapter."""

from graphkiln.compat.onnxruntime import install

install()
