"""Machine code that runs at any address, and how it gets into memory."""

from __future__ import annotations

import sys
from typing import NamedTuple

from graphkiln.runtime import system


class Image(NamedTuple):
    code: bytes
    exports: dict[str, int]  # offsets of entry points
    imports: dict[str, int]  # offsets of the words that take the addresses of library functions


class LoadedImage:
    """The code stays mapped for as long as this object lives."""

    def __init__(self, image: Image) -> None:
        code = bytearray(image.code)
        for name, offset in image.imports.items():
            code[offset : offset + 8] = system.address_of(name).to_bytes(8, sys.byteorder)
        self._memory = system.executable_copy(bytes(code))
        self.exports = {name: self._memory.ctypes.data + offset for name, offset in image.exports.items()}
