"""What the generated kernels depend on in a GPU."""

from __future__ import annotations

from typing import NamedTuple

from graphkiln.ir import DType


class Machine(NamedTuple):
    backend: str  # Triton's name for the vendor
    architecture: int | str
    warp_size: int
    shared_bytes: int  # the most that one program may use
    processors: int
    tf32: bool = False  # whether float32 products may round their operands

    @property
    def has_tf32(self) -> bool:
        return self.backend == "cuda" or self.architecture == "gfx942"

    @property
    def is_rdna(self) -> bool:
        """AMD's graphics cards, whose matrix instruction holds each operand twice in the registers."""
        return self.backend == "hip" and self.warp_size == 32

    @property
    def half_types(self) -> tuple[DType, ...]:
        """The types that `tl.dot` takes as they are. The interpreter would take bfloat16 for integers."""
        return (DType.FLOAT16,) if self.backend == "interpreter" else (DType.FLOAT16, DType.BFLOAT16)

    @property
    def float8_types(self) -> tuple[DType, ...]:
        """Those that its matrix units take."""
        if self.architecture == "gfx942":
            return DType.FLOAT8_E4M3FNUZ, DType.FLOAT8_E5M2FNUZ
        is_recent = self.backend == "cuda" and int(self.architecture) >= 89
        return (DType.FLOAT8_E4M3FN, DType.FLOAT8_E5M2) if is_recent else ()

    @property
    def rounds_to_float8(self) -> bool:
        """Whether Triton does so in one step from float32. For sm_89, it first truncates to float16."""
        return self.backend == "cuda" and int(self.architecture) >= 90

    @property
    def stages(self) -> int:
        """How many rounds of a loop's loads are in flight."""
        return 3 if self.backend == "cuda" else 2

    def most_programs(self, warps: int) -> int:
        """In one launch. HIP counts a grid in threads, with 32 bits."""
        return (2**32 - 1) // (warps * self.warp_size) if self.backend == "hip" else 2**31 - 1

    def allowing_tf32(self, allowed: bool) -> Machine:
        return self._replace(tf32=allowed and self.has_tf32)


INTERPRETER = Machine("interpreter", 0, 32, 0, 1)

# One GPU of each architecture, for compiling where there is none.
ARCHITECTURES = {
    "sm_80": Machine("cuda", 80, 32, 163 << 10, 108),
    "sm_90": Machine("cuda", 90, 32, 227 << 10, 132),
    "gfx90a": Machine("hip", "gfx90a", 64, 64 << 10, 104),
    "gfx942": Machine("hip", "gfx942", 64, 64 << 10, 304),
    "gfx1100": Machine("hip", "gfx1100", 32, 64 << 10, 96),
}
