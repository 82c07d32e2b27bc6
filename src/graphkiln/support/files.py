"""Opens the files that a user names, and finds those that a model names."""

from __future__ import annotations

import mmap
import os
import stat
from contextlib import suppress
from typing import Any

import numpy as np

from graphkiln.errors import InputError, ModelError
from graphkiln.support.foreign_formats import foreign_folder


def unreadable(path: object, error: Exception) -> ModelError:
    return ModelError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}")


def map_file(path: str | os.PathLike[str]) -> memoryview:
    """A file's contents. A pipe cannot be mapped, so it is read to its end."""
    try:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            if stat.S_ISFIFO(status.st_mode):
                return memoryview(file.read())
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if status.st_size else b"")
    except (OSError, ValueError) as error:
        if refusal := foreign_folder(path):
            raise ModelError(refusal) from None
        raise unreadable(path, error) from None


def drop_pages(contents: memoryview) -> None:
    """If it is part of a mapped file, that file leaves this process's memory until it is read again."""
    if isinstance(contents.obj, mmap.mmap) and contents.readonly and hasattr(mmap, "MADV_DONTNEED"):
        with suppress(OSError):  # the pages are locked
            contents.obj.madvise(mmap.MADV_DONTNEED)


def is_inside(path: str | os.PathLike[str], folder: str | os.PathLike[str]) -> bool:
    """Whether it is, once all links are followed."""
    return os.path.join(os.path.realpath(path), "").startswith(os.path.join(os.path.realpath(folder), ""))


def external_file(model: str | os.PathLike[str], location: str) -> str:
    """The file of an ONNX model's external data, which must lie in the model's folder.

    A model that is a link has two folders. The Hugging Face cache links a model and its data into one store.
    """
    folders = os.path.dirname(model), os.path.dirname(os.path.realpath(model))
    places = [os.path.join(folder, location) for folder in folders]
    path = next(filter(os.path.lexists, places), places[0])
    if os.path.isabs(location) or not any(is_inside(path, folder) for folder in folders):
        raise ModelError(f"its data file {location!r} is outside the model's folder")
    if not os.path.isfile(path):
        raise ModelError(f"its data file {path!r} is missing")
    return path


def read_arrays(path: str) -> Any:
    """The array in a `.npy` file, or a dict of those in an `.npz` file."""
    try:
        with open(path, "rb") as file:
            loaded = np.load(file)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise InputError(str(unreadable(path, error))) from None
    except Exception as error:  # NumPy passes on whatever zipfile, zlib and Python's parser raise
        raise InputError(f"{path} is not a .npy or .npz file of plain arrays, or is damaged") from error
