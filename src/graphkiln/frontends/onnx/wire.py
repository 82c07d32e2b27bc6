"""Cuts the large tensors out of a model's bytes, so that protobuf neither copies nor keeps them.

A message is a run of fields, each with a number. This follows the fields that lead to a tensor's `raw_data`,
and puts a random ticket in its place. All else is left for protobuf to read, or to refuse.
"""

from __future__ import annotations

import os
from collections.abc import Iterator

LEAST_CUT_BYTES = 1 << 14
TICKET_BYTES = 16

_DATA = "data"
_PATHS = {  # by message, the numbers of the fields to follow, and what they hold
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {9: _DATA},
}
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by the other kinds of field


def without_large_data(model: memoryview) -> tuple[bytes | memoryview, dict[bytes, memoryview]]:
    """The rest of the model, and what each ticket stands for."""
    cut: dict[bytes, memoryview] = {}
    try:
        return _without_data(model.cast("B"), "model", cut), cut
    except (LookupError, TypeError, RecursionError):
        return model, {}


def _without_data(message: memoryview, kind: str, cut: dict[bytes, memoryview]) -> bytes:
    if kind == _DATA:
        cut[ticket := os.urandom(TICKET_BYTES)] = message
        return ticket
    parts: list[bytes | memoryview] = []
    done = 0
    for number, length_start, start, end in _large_fields(message):
        if inner_kind := _PATHS[kind].get(number):
            inner = _without_data(message[start:end], inner_kind, cut)
            parts += message[done:length_start], _as_varint(len(inner)), inner
            done = end
    return b"".join([*parts, message[done:]])


def _large_fields(message: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """The number of each, where its length is written, and where its contents start and end."""
    end = 0
    while end < len(message):
        tag, after_tag = _varint(message, end)
        if tag & 7 == _VARINT:
            end = _varint(message, after_tag)[1]
        elif tag & 7 == _DELIMITED:
            length, start = _varint(message, after_tag)
            if (end := start + length) > len(message):
                raise IndexError("it is cut short")
            if length >= LEAST_CUT_BYTES:
                yield tag >> 3, after_tag, start, end
        else:
            end = after_tag + _FIXED_BYTES[tag & 7]


def _varint(message: memoryview, start: int) -> tuple[int, int]:
    """Its value, and where it ends. Each byte holds seven bits, and a flag that more follow."""
    value = 0
    for index in range(10):
        byte = message[start + index]
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise IndexError("it is too long")


def _as_varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _as_varint(value >> 7)
