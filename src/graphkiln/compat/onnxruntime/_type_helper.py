"""What optimum takes from `onnxruntime.transformers` to run a model. It serves when that is not installed."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphkiln.compat.onnxruntime._descriptions import dtype_name


class TypeHelper:
    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return np.dtype(dtype_name(ort_type)).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        import torch

        return getattr(torch, dtype_name(ort_type))
