"""Links ELF objects into a flat image, so that loading it needs neither LLVM nor the system's linker."""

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


class _Symbol(NamedTuple):
    name: str
    address: int | None  # in the image, if this object defines it
    is_global: bool


class _Object:
    """One ELF object, whose sections are added to `code`."""

    def __init__(self, elf: bytes, code: bytearray) -> None:
        self._elf = elf
        (self.architecture,), (table,) = struct.unpack_from("<H", elf, 18), struct.unpack_from("<Q", elf, 40)
        (count,) = struct.unpack_from("<H", elf, 60)
        headers = struct.iter_unpack("<IIQQQQIIQQ", elf[table : table + 64 * count])
        self._sections = [_Section(*fields) for fields in headers]
        self._starts = {
            index: _append(code, self._contents(section), section.alignment)
            for index, section in enumerate(self._sections)
            if section.flags & _IN_MEMORY
        }
        self.symbols = list(self._symbols())

    def relocations(self) -> Iterator[tuple[_Relocation, int, _Symbol, int]]:
        """The kind, place, symbol and addend of each."""
        for section in self._sections:
            if section.type == _RELOCATIONS and section.info in self._starts:
                for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", self._contents(section)):
                    yield _Relocation(kind), self._starts[section.info] + offset, self.symbols[symbol], addend

    def _symbols(self) -> Iterator[_Symbol]:
        table = next(section for section in self._sections if section.type == _SYMBOL_TABLE)
        names = self._contents(self._sections[table.link])
        for start, kind, _, home, value, _ in struct.iter_unpack("<IBBHQQ", self._contents(table)):
            name = names[start : names.index(0, start)].decode()
            address = None if home == 0 and name else self._starts.get(home, 0) + value
            yield _Symbol(name, address, kind >> 4 == _GLOBAL)

    def _contents(self, section: _Section) -> bytes:
        return self._elf[section.offset : section.offset + section.size]


def link(*files: bytes) -> Image:
    """What no object defines is imported. A name with a dot in it is not exported."""
    code, imports = bytearray(), {}
    objects = [_Object(elf, code) for elf in files]
    symbols = [symbol for part in objects for symbol in part.symbols]
    addresses = {name: address for name, address, is_global in symbols if is_global and address is not None}
    exports = {name: address for name, address in addresses.items() if "." not in name}
    for name, address, _ in symbols:
        if address is None and name not in addresses:
            addresses[name] = _append(code, _STUBS[objects[0].architecture] + bytes(8), 16)
            imports[name] = addresses[name] + 8
    for part in objects:
        for kind, place, (name, address, _), addend in part.relocations():
            _relocate(code, kind, place, (addresses[name] if address is None else address) + addend)
    return Image(bytes(code), exports, imports)


def _append(code: bytearray, data: bytes, alignment: int) -> int:
    code.extend(bytes(-len(code) % max(alignment, 1)) + data)
    return len(code) - len(data)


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
