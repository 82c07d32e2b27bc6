"""Compiled code compares labels as int64 ids, which need no table that programs and tensors must share.

An integer in its usual spelling is its own id, so a computed label needs no text. Any other label's id is a
62-bit hash, placed above all those integers.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import lru_cache

import xxhash

INTEGER_LIMIT = 10**18
FIRST_HASH = 1 << 62

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


@lru_cache(1 << 16)  # documents draw on one vocabulary
def label_id(label: str) -> int:
    if _INTEGER.fullmatch(label):
        return int(label)
    return FIRST_HASH | xxhash.xxh3_64_intdigest(label.encode(errors="surrogatepass")) >> 2


def label_text(id: int, hashed: Mapping[int, str]) -> str:
    return hashed[id] if id >= FIRST_HASH else str(id)
