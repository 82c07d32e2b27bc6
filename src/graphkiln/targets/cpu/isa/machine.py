"""The one description of a CPU that all kernels are generated from."""

from __future__ import annotations

from dataclasses import dataclass, replace

from graphkiln.ir import DType
from graphkiln.runtime.options import Options
from graphkiln.runtime.processor import LEVELS

KIB = 1024
CACHE_LINE = 64


@dataclass(frozen=True)
class Machine:
    name: str
    features: frozenset[str]  # by LLVM's names, such as "avx512vnni"
    architecture: str
    llvm_cpu: str
    vector_bytes: int
    registers: int  # vector registers
    converts_float16: bool
    dot_bytes: DType | None  # the left operand of its four-byte dot product, if it has one
    l2_bytes: int  # what one core can count on; cache sizes set block sizes, and never change a result
    vendor: str = ""  # "amd" or "intel", if the code is for this very machine
    has_addition_pipes: bool = False  # AMD's Zen adds vectors without taking a turn from its multipliers

    def lanes(self, dtype: DType = DType.FLOAT32) -> int:
        """Narrow types get as many lanes as float32, which they are usually converted to or from."""
        return self.vector_bytes // max(dtype.itemsize, 4)

    @property
    def tile_vectors(self) -> int:
        """How many vectors wide a register tile can be."""
        return self.registers // 8

    @property
    def has_slow_masked_stores(self) -> bool:
        """Without AVX-512 they take AMD's cores 20 cycles, and other cores do them a lane at a time."""
        return self.vector_bytes < 64 and self.vendor != "intel"

    def triple(self, system: str) -> str:
        """Code is ELF on every system, since graphkiln loads it. Only the calling convention varies."""
        is_windows_x64 = (system, self.architecture) == ("win32", "x86_64")
        return f"{self.architecture}-{'pc-windows-msvc-elf' if is_windows_x64 else 'unknown-linux-gnu'}"

    @property
    def llvm_features(self) -> str:
        reserved = ["reserve-x18"] if self.architecture == "aarch64" else []  # macOS and Windows own x18
        # Without this, LLVM splits `vpdpwssd` into two instructions to shorten chains that we have hidden.
        whole = ["fast-dpwssd"] if self.dot_bytes and self.architecture == "x86_64" else []
        return ",".join(f"+{name}" for name in (*reserved, *whole, *sorted(self.features)))


def _typical(name: str, features: frozenset[str]) -> Machine:
    """The caches are those of the commoner CPUs at that level."""
    if "neon" in features:
        dot_bytes = DType.INT8 if "dotprod" in features else None
        return Machine(name, features, "aarch64", "generic", 16, 32, True, dot_bytes, 1024 * KIB)
    width = 64 if "avx512f" in features else 32 if "avx2" in features else 16
    base, registers = "-".join(name.split("-")[:3]), 32 if width == 64 else 16
    dot_bytes = DType.UINT8 if features & {"avx512vnni", "avxvnni"} else None
    return Machine(
        name, features, "x86_64", base, width, registers, "f16c" in features, dot_bytes, 16 * KIB * width
    )


MACHINES = {name: _typical(name, features) for name, features in LEVELS.items()}


def machine_for(options: Options) -> Machine:
    known = {field: value for field, value in options.tuning._asdict().items() if value}
    return replace(MACHINES[options.chosen_cpu], **known)
