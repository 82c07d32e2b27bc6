"""The files that commands write. One that cannot be finished leaves what was there before."""

from __future__ import annotations

import zipfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.errors import GraphkilnError
from graphkiln.runtime.saved import replacing

_ADDED_TO_NUMPY = 2  # the `isbuiltin` of bfloat16 and its kin, which a .npy file cannot name


def write_file(path: Path, contents: bytes) -> None:
    write_files({path: [contents]})


def write_files(files: Mapping[Path, Iterable[bytes | memoryview]]) -> None:
    """Each from its pieces. None takes its place until all are written."""
    with ExitStack() as unfinished:
        for path, pieces in files.items():
            file = unfinished.enter_context(replacing(path))
            file.writelines(pieces)
            file.flush()


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """As `np.savez` does, but for any names: it takes "file" and "allow_pickle" as its own arguments."""
    if others := [name for name, value in arrays.items() if not isinstance(value, np.ndarray)]:
        raise GraphkilnError(f"an .npz file holds only tensors, and {others[0]!r} is not one")
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, _storable(array))


def _storable(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    if array.dtype == object:
        return array.astype(str)
    return array.astype(np.float32) if array.dtype.isbuiltin == _ADDED_TO_NUMPY else array
