"""The allocator and the error record."""

from __future__ import annotations

from graphkiln.ir import DType
from graphkiln.runtime.abi import Block, Context, Status
from graphkiln.targets.cpu.emit import Function, Int, Pointer
from graphkiln.targets.cpu.isa.machine import CACHE_LINE

_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE = 14
_MAX_BYTES = 1 << 47  # all the addresses that a process has


def fail(f: Function, context: Pointer, status: Int, *details: Int) -> None:
    """Record an error, unless another thread already has, and return from the function."""
    with f.if_((context + Context.STATUS).claim(f.number(status))):
        for index, detail in enumerate(details):
            context[Context.DETAILS + index] = f.number(detail).to(DType.INT64)
    f.return_(status)


def reserve(f: Function) -> None:
    context, block, needed = f.pointer_parameter(), f.pointer_parameter(), f.integer_parameter()
    keeps_contents = f.integer_parameter().ne(0)
    capacity = block[Block.CAPACITY]
    with f.if_(~needed.is_index_below(_MAX_BYTES)):
        fail(f, context, Status.OUT_OF_MEMORY, needed)
    with f.if_(needed <= capacity):
        f.return_()
    size = needed.at_least(capacity + (capacity >> 1))  # so that growing by steps copies little
    is_huge = (size >= _HUGE_PAGE // 2) & context[Context.ADVISE].ne(0)
    alignment = is_huge.select(_HUGE_PAGE, CACHE_LINE)
    size = (size + alignment - 1) & -alignment
    allocation = f.call("malloc", size + alignment)
    with f.if_(allocation.eq(0)):
        fail(f, context, Status.OUT_OF_MEMORY, needed)
    address = (allocation + alignment - 1) & -alignment
    with f.if_(is_huge):
        f.run(context.pointer(Context.ADVISE), address, size, f"i32 {_MADV_HUGEPAGE}")
    with f.if_(keeps_contents):
        f.call("memcpy", address, block[Block.ADDRESS], capacity)
    f.run("free", block[Block.ALLOCATION])
    block[Block.ADDRESS], block[Block.CAPACITY], block[Block.ALLOCATION] = address, size, allocation
