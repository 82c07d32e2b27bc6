"""Tensors that a caller keeps on a GPU. They come in through DLPack, and are held as torch's.

Only the gpu target calls the functions that import torch.
"""

from __future__ import annotations

from typing import Any

import numpy as np


def is_foreign(value: Any) -> bool:
    return hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray | np.generic)


def adopt(value: Any, dtype: np.dtype[Any]) -> Any:
    """The same memory as a torch tensor. Its owner is told to order its work before the current stream's."""
    import torch

    tensor = value.detach() if isinstance(value, torch.Tensor) else torch.from_dlpack(value)
    if (name := str(tensor.dtype).removeprefix("torch.")) != dtype.name:
        raise TypeError(f"is {name}, and a device tensor is not converted")
    return tensor


def to_numpy(value: Any) -> Any:
    """A copy on the host, for a torch tensor. Anything else stays as it is."""
    if not is_foreign(value):
        return value
    array = np.empty(value.shape, str(value.dtype).removeprefix("torch."))
    as_torch(array, value.dtype).copy_(value)
    return array


def as_torch(array: np.ndarray[Any, Any], dtype: Any) -> Any:
    """The same bytes as a torch tensor of a type of the same width. The array is contiguous."""
    import torch

    if not array.size:
        return torch.empty(array.shape, dtype=dtype)
    raw = array.reshape(-1).view(np.uint8)
    # torch warns of arrays that are read-only, and has no such tensors.
    return torch.from_numpy(raw if raw.flags.writeable else raw.copy()).view(dtype).view(array.shape)
