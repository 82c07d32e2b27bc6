"""Tells whether a weight has changed, without reading it on every call.

A tensor's version counter misses writes through `.data`. So its memory is marked copy-on-write, with no
second owner: torch clears that mark before anything gets to write, and copies nothing. Only then is the
memory hashed again. What can be written behind torch's back, by NumPy or another process, gets no seal.
"""

from __future__ import annotations

import threading
import weakref
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
import xxhash

from graphkiln.frontends.pytorch.weights import memory_at

_is_marked = torch._C._is_cow_tensor
_OWN_REFERENCES = 2  # to a storage: its tensor's, and Python's


class Seal:
    """Stands for the contents of one storage, until they change or it is freed."""

    def __init__(self, address: int, size: int, digest: str) -> None:
        self.address, self.size, self.digest = address, size, digest


class Sealed(NamedTuple):
    """A tensor's place in sealed memory, which stays valid while a caller holds a tensor with that seal."""

    seal: Seal
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    width: int

    @property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(repr((self.seal.digest, self[1:])).encode())

    def contents(self) -> bytes:
        memory, strides = memory_at(self.seal.address, self.seal.size), [x * self.width for x in self.strides]
        return np.ndarray(self.shape, f"V{self.width}", memory, self.offset * self.width, strides).tobytes()


_seals: weakref.WeakKeyDictionary[torch.UntypedStorage, Seal] = weakref.WeakKeyDictionary()
_foreign: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
_sealing = threading.Lock()


def seal_of(tensor: torch.Tensor) -> Seal | None:
    """The same object for as long as the contents are the same. None if there is no telling."""
    storage = tensor.untyped_storage()
    if _is_marked(tensor) and (seal := _seals.get(storage)):
        return seal
    with _sealing:
        if storage in _foreign or storage.is_shared() or _may_be_lent(tensor, storage):
            return None
        seal = _seals.pop(storage, None)  # or another thread would trust it as soon as the mark is back
        if not _mark(tensor, storage):
            _foreign.add(storage)
            return None
        address, size = torch._C._data_address(tensor), storage.nbytes()
        found = Seal(address, size, xxhash.xxh3_128_hexdigest(memory_at(address, size)))
        return _seals.setdefault(storage, seal if seal and vars(seal) == vars(found) else found)


def current_seals() -> set[Seal | None]:
    with _sealing:
        return set(_seals.values())


def _may_be_lent(tensor: torch.Tensor, storage: torch.UntypedStorage) -> bool:
    """`numpy()` fixes a storage's size, and its array holds a further tensor."""
    has_base = tensor._base is not None and tensor._base.untyped_storage() is storage
    return (
        not storage.resizable() and torch._C._storage_Use_Count(storage._cdata) > _OWN_REFERENCES + has_base
    )


def _mark(tensor: torch.Tensor, storage: torch.UntypedStorage) -> bool:
    """torch can mark only memory of its own. A checkpoint that it has mapped is first read into some."""
    with suppress(RuntimeError):
        torch._lazy_clone(tensor.detach())
        return True
    if not _is_in_private_file_mapping(torch._C._data_address(tensor)):
        return False
    storage._swap_data_ptr_(storage.clone())
    torch._lazy_clone(tensor.detach())
    return True


def _is_in_private_file_mapping(address: int) -> bool:
    with suppress(OSError), open("/proc/self/maps", "rb") as mappings:
        for span, access, _, _, inode, *_ in map(bytes.split, mappings):
            start, end = (int(x, 16) for x in span.split(b"-"))
            if start <= address < end:
                return access.endswith(b"p") and inode != b"0"
    return False
