"""The one description of a CPU that all kernels are generated from."""

from __future__ import annotations

from dataclasses import dataclass, replace

from graphkiln.ir import DType

KIB = 1024
CACHE_LINE = 64


@dataclass(frozen=True)
class Machine:
    name: str
    architecture: str
    llvm_cpu: str
    vector_bytes: int
    registers: int  # vector registers
    l2_bytes: int  # what one core can count on; it sets block sizes, and never changes a result
    converts_float16: bool
    dot_bytes: DType | None = None  # the left operand of its four-byte dot product, if it has one
    extensions: tuple[str, ...] = ()  # LLVM's names for what it has beyond `llvm_cpu`

    def lanes(self, dtype: DType = DType.FLOAT32) -> int:
        """Narrow types get as many lanes as float32, which they are usually converted to or from."""
        return self.vector_bytes // max(dtype.itemsize, 4)

    @property
    def tile_vectors(self) -> int:
        """How many vectors wide a register tile can be."""
        return self.registers // 8

    @property
    def has_pmaddubsw(self) -> bool:
        """A byte dot product that is exact only for some operands."""
        return self.architecture == "x86_64" and self.vector_bytes >= 32

    def triple(self, system: str) -> str:
        """Code is ELF on every system, since graphkiln loads it. Only the calling convention varies."""
        is_windows_x64 = (system, self.architecture) == ("win32", "x86_64")
        return f"{self.architecture}-{'pc-windows-msvc-elf' if is_windows_x64 else 'unknown-linux-gnu'}"

    @property
    def features(self) -> str:
        reserved = ["reserve-x18"] if self.architecture == "aarch64" else []  # macOS and Windows own x18
        return ",".join(f"+{name}" for name in (*reserved, *self.extensions))


MACHINES = {
    machine.name: machine
    for machine in (
        Machine("x86-64", "x86_64", "x86-64", 16, 16, 256 * KIB, converts_float16=False),
        Machine("x86-64-v2", "x86_64", "x86-64-v2", 16, 16, 256 * KIB, converts_float16=False),
        Machine("x86-64-v3", "x86_64", "x86-64-v3", 32, 16, 512 * KIB, converts_float16=True),
        Machine("x86-64-v4", "x86_64", "x86-64-v4", 64, 32, 1024 * KIB, converts_float16=True),
        Machine("armv8-a", "aarch64", "generic", 16, 32, 1024 * KIB, converts_float16=True),
    )
}
MACHINES |= {
    name: replace(MACHINES[base], name=name, dot_bytes=dot_bytes, extensions=(extension,))
    for name, base, extension, dot_bytes in (
        ("x86-64-v4-vnni", "x86-64-v4", "avx512vnni", DType.UINT8),
        ("armv8.2-a-dotprod", "armv8-a", "dotprod", DType.INT8),
    )
}
