"""MurmurHash3, in its form for x86 and 32 bits. Numbers are compiled, and strings interpreted."""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.microsoft import microsoft
from graphkiln.frontends.onnx.operators.strings import utf8
from graphkiln.ir import DType, TensorType, Value
from graphkiln.ops import Bitcast, Builder
from graphkiln.ops.opaque import interpret

_WORD = 2**32 - 1


@microsoft("MurmurHash3")
def murmur_hash(g: Builder, x: Value, *, seed: int = 0, positive: int = 1) -> Value:
    seed &= _WORD
    if x.dtype is DType.STRING:
        hash_each = np.frompyfunc(partial(_hash_text, seed), 1, 1)
        (hashes,) = interpret(g, hash_each, [x], TensorType(DType.UINT32, x.shape))
    else:
        words = _words(g, x)
        hashes = _hash(words, 4 * len(words), seed, partial(g.apply, "shr"))
    return hashes if positive else g.cast(hashes, DType.INT32)


def _words(g: Builder, x: Value) -> list[Value]:
    if x.dtype.bits not in (32, 64) or x.dtype.kind == "complex":
        raise ModelError(f"expected strings, or numbers of 32 or 64 bits, not {x.dtype}")
    unsigned = DType.UINT32 if x.dtype.bits == 32 else DType.UINT64
    bits = g.emit(Bitcast(unsigned), x) if x.dtype.is_float else g.cast(x, unsigned)
    halves = [bits] if x.dtype.bits == 32 else [bits, g.apply("shr", bits, 32)]
    return [g.cast(half, DType.UINT32) for half in halves]


def _hash_text(seed: int, text: str) -> int:
    encoded = utf8(text)
    words = struct.unpack_from(f"<{-(-len(encoded) // 4)}I", encoded + bytes(3))
    return _hash(words, len(encoded), seed, operator.rshift)


def _hash(words: Sequence[Any], length: int, seed: int, shift_right: Callable[[Any, int], Any]) -> Any:
    """Of `length` bytes, in words that are uint32 tensors or Python's integers. The last may be part full."""

    def rotated(word: Any, bits: int) -> Any:
        return word * 2**bits & _WORD | shift_right(word, 32 - bits)

    state: Any = seed
    for position, word in enumerate(words):
        state = (rotated(word * 0xCC9E2D51 & _WORD, 15) * 0x1B873593 & _WORD) ^ state
        if position < length // 4:
            state = rotated(state, 13) * 5 + 0xE6546B64 & _WORD
    state = state ^ length & _WORD
    for bits, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        state = (state ^ shift_right(state, bits)) * factor & _WORD
    return state ^ shift_right(state, 16)
