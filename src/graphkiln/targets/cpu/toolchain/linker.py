"""Links one ELF object into a flat image, so that loading it needs neither LLVM nor the system's linker."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from graphkiln.runtime.image import Image

_X86_64, _AARCH64 = 62, 183
_SYMBOL_TABLE, _RELOCATIONS, _IN_MEMORY, _GLOBAL = 2, 4, 2, 1

# Each jumps to the address in the eight bytes that follow it.
_STUBS = {_X86_64: bytes.fromhex("ff2502000000cccc"), _AARCH64: bytes.fromhex("5000005800021fd6")}


class _Relocation(IntEnum):
    """The kinds that LLVM writes for our code, by their names in each architecture's ELF specification."""

    X86_64_PC32 = 2
    X86_64_PLT32 = 4
    AARCH64_PREL32 = 261
    AARCH64_ADR_PREL_PG_HI21 = 275
    AARCH64_ADD_ABS_LO12_NC = 277
    AARCH64_LDST8_ABS_LO12_NC = 278
    AARCH64_JUMP26 = 282
    AARCH64_CALL26 = 283
    AARCH64_LDST16_ABS_LO12_NC = 284
    AARCH64_LDST32_ABS_LO12_NC = 285
    AARCH64_LDST64_ABS_LO12_NC = 286
    AARCH64_LDST128_ABS_LO12_NC = 299


# Arm reaches data in two instructions: one finds its 4 KiB page, and the other holds its offset in the page,
# counted in units of this many bytes.
_PAGE_OFFSET_UNITS = {
    _Relocation.AARCH64_ADD_ABS_LO12_NC: 1,
    _Relocation.AARCH64_LDST8_ABS_LO12_NC: 1,
    _Relocation.AARCH64_LDST16_ABS_LO12_NC: 2,
    _Relocation.AARCH64_LDST32_ABS_LO12_NC: 4,
    _Relocation.AARCH64_LDST64_ABS_LO12_NC: 8,
    _Relocation.AARCH64_LDST128_ABS_LO12_NC: 16,
}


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
                _relocate(code, _Relocation(kind), starts[section.info] + offset, addresses[symbol] + addend)
    return Image(bytes(code), exports, imports)


def _relocate(code: bytearray, kind: _Relocation, place: int, target: int) -> None:
    (word,) = struct.unpack_from("<I", code, place)
    if kind in (_Relocation.X86_64_PC32, _Relocation.X86_64_PLT32, _Relocation.AARCH64_PREL32):
        word = target - place
    elif kind in (_Relocation.AARCH64_JUMP26, _Relocation.AARCH64_CALL26):
        word |= (target - place) >> 2 & 0x3FFFFFF
    elif kind is _Relocation.AARCH64_ADR_PREL_PG_HI21:
        pages = (target >> 12) - (place >> 12)
        word |= (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    else:
        word |= (target & 0xFFF) // _PAGE_OFFSET_UNITS[kind] << 10
    struct.pack_into("<I", code, place, word & 0xFFFFFFFF)
