"""Links one ELF object into a flat image, so that loading it needs neither LLVM nor the system's linker."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

from graphkiln.runtime.image import Image

_X86_64, _AARCH64 = 62, 183
_SYMBOL_TABLE, _RELOCATIONS, _IN_MEMORY, _GLOBAL = 2, 4, 2, 1

# Each jumps to the address in the eight bytes that follow it.
_STUBS = {_X86_64: bytes.fromhex("ff2502000000cccc"), _AARCH64: bytes.fromhex("5000005800021fd6")}

_RELATIVE_32 = {2, 4, 261}  # x86's PC32 and PLT32, and Arm's PREL32
_ARM_PAGE, _ARM_BRANCHES = 275, {282, 283}
_ARM_PAGE_OFFSET_SHIFTS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


def link(elf: bytes) -> Image:
    (architecture,), (table,) = struct.unpack_from("<H", elf, 18), struct.unpack_from("<Q", elf, 40)
    (count,) = struct.unpack_from("<H", elf, 60)
    sections = [
        _Section(*fields) for fields in struct.iter_unpack("<IIQQQQIIQQ", elf[table : table + 64 * count])
    ]
    code = bytearray()

    def contents(section: _Section) -> bytes:
        return elf[section.offset : section.offset + section.size]

    def append(data: bytes, alignment: int) -> int:
        code.extend(bytes(-len(code) % max(alignment, 1)) + data)
        return len(code) - len(data)

    def entries(section: _Section, layout: str) -> Iterator[tuple[int, ...]]:
        return struct.iter_unpack(layout, contents(section))

    starts = {i: append(contents(s), s.alignment) for i, s in enumerate(sections) if s.flags & _IN_MEMORY}
    symbol_table = next(section for section in sections if section.type == _SYMBOL_TABLE)
    names = contents(sections[symbol_table.link])
    addresses, exports, imports = [], {}, {}
    for name_start, kind, _, home, value, _ in entries(symbol_table, "<IBBHQQ"):
        name = names[name_start : names.index(0, name_start)].decode()
        if home == 0 and name:
            addresses.append(append(_STUBS[architecture] + bytes(8), 16))
            imports[name] = addresses[-1] + 8
        else:
            addresses.append(starts.get(home, 0) + value)
            if kind >> 4 == _GLOBAL:
                exports[name] = addresses[-1]
    for section in sections:
        if section.type == _RELOCATIONS and section.info in starts:
            for offset, kind, symbol, addend in entries(section, "<QIIq"):
                _relocate(code, kind, starts[section.info] + offset, addresses[symbol] + addend)
    return Image(bytes(code), exports, imports)


def _relocate(code: bytearray, kind: int, place: int, target: int) -> None:
    (word,) = struct.unpack_from("<I", code, place)
    if kind in _RELATIVE_32:
        word = target - place
    elif kind in _ARM_BRANCHES:
        word |= (target - place) >> 2 & 0x3FFFFFF
    elif kind == _ARM_PAGE:
        pages = (target >> 12) - (place >> 12)
        word |= (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    else:
        word |= (target & 0xFFF) >> _ARM_PAGE_OFFSET_SHIFTS[kind] << 10
    struct.pack_into("<I", code, place, word & 0xFFFFFFFF)
