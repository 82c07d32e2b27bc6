"""The table of operators that the cpu target has kernels for."""

from __future__ import annotations

from collections.abc import Callable

from graphkiln.ir import Op
from graphkiln.schedule.scheduler import Lowering

LOWERINGS: dict[type[Op], Lowering] = {}


def lowers(op: type[Op]) -> Callable[[Lowering], Lowering]:
    """Register how an operator becomes kernels. A composite's lowering may return `s.expand(node)`."""

    def register(lowering: Lowering) -> Lowering:
        LOWERINGS[op] = lowering
        return lowering

    return register
