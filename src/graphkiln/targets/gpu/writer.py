"""Writes the source of one Triton kernel."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from graphkiln.ir import Dim, DType, Origin, Symbol, dims
from graphkiln.schedule.expressions import Buffer
from graphkiln.targets.gpu.machine import Machine

NARROW_LIMIT = 1 << 30  # below this, no sum of two sizes or offsets overflows 32 bits
# A long sum may be shared out: each of `PARTS` programs takes every `PARTS`-th block, starting at its `PART`.
PARTS, PART = Symbol("parts", 1), Symbol("part")

_SMALL = 4  # a number up to this is written as it stands, even as an offset or among 64-bit sizes
_ALIGNMENT = 16  # all that Triton needs to know of a pointer or a size to use its widest loads
_NAME = re.compile(r"(?<![.\w])[a-z_]\w*")


class Fault(NamedTuple):
    """Two words in which a kernel reports bad data: 1 + the message's second number, and its first."""

    origin: Origin
    message: str


class Listed(NamedTuple):
    """Numbers that a kernel reads from memory, so that they can change between replays of a graph."""

    numbers: tuple[Dim, ...]


Argument: TypeAlias = "Buffer | Fault | Listed | Dim"


class Parameter(NamedTuple):
    name: str
    dtype: DType
    is_pointer: bool
    divisor: int


class KernelSource(NamedTuple):
    """All that decides a kernel's machine code."""

    name: str
    text: str
    parameters: tuple[Parameter, ...]
    warps: int
    contracts: bool  # whether a product and a sum may be rounded once


class Written(NamedTuple):
    source: KernelSource
    arguments: tuple[Argument, ...]
    programs: Dim


@dataclass
class _Scope:
    lines: list[str] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)  # by the expression that each stands for


class Writer:
    """Values are pieces of source text. Offsets are 64 bits wide if `wide`, and otherwise 32.

    With `is_split`, the grid has `PARTS` programs in place of each one, and they share its `sweep`.
    """

    def __init__(self, machine: Machine, *, wide: bool, is_split: bool = False) -> None:
        self.machine, self.index_type = machine, DType.INT64 if wide else DType.INT32
        self.is_split = is_split
        self.warps, self.contracts = 4, False
        self.counters: dict[Symbol, str] = {}  # symbols that the kernel's own loops set
        self.private: dict[Buffer, str] = {}  # buffers of which each program has its own
        self._programs: Dim | None = None
        self._scopes = [_Scope()]
        self._depths: dict[str, int] = {}
        self._variables: set[str] = set()
        self._uses: Counter[str] = Counter()
        self._parameters: dict[tuple[Argument, str, Hashable], Parameter] = {}
        self._functions: dict[str, str] = {}

    def line(self, text: str) -> None:
        self._scopes[-1].lines.append(text)

    def let(self, hint: str, text: str, *, reads_memory: bool = False) -> str:
        """Name an expression, once, and outside every loop that it does not depend on."""
        if text.isidentifier() or text.lstrip("-").isdigit():
            return text
        for scope in self._scopes:
            if text in scope.names:
                return scope.names[text]
        depth = len(self._scopes) - 1 if reads_memory else self.depth_of(text)
        name = self._new_name(hint, depth)
        self._scopes[depth].lines.append(f"{name} = {text}")
        if self._variables.isdisjoint(_NAME.findall(text)):
            self._scopes[depth].names[text] = name
        return name

    def depth_of(self, text: str) -> int:
        """How many blocks deep an expression must be computed."""
        names = _NAME.findall(text)
        if not self._variables.isdisjoint(names):
            return len(self._scopes) - 1
        return max((self._depths.get(name, 0) for name in names), default=0)

    def variable(self, hint: str, initial: str) -> str:
        """A name that later lines assign to. Its type and shape must stay the same."""
        name = self._new_name(hint, len(self._scopes) - 1)
        self._variables.add(name)
        self.line(f"{name} = {initial}")
        return name

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self._scopes.append(_Scope())
        yield
        body = self._scopes.pop().lines or ["pass"]
        self._scopes[-1].lines += [f"{header}:", *(f"    {line}" for line in body)]

    @contextmanager
    def loop(self, hint: str, *bounds: str) -> Iterator[str]:
        """`bounds` are those of `range`."""
        name = self._new_name(hint, len(self._scopes))
        with self.block(f"for {name} in range({', '.join(bounds)})"):
            yield name

    @contextmanager
    def sweep(self, size: Dim, length: int) -> Iterator[str]:
        """Goes through the blocks of a sum that are this program's to add, and gives the number of each."""
        # For RDNA, LLVM unrolls a loop of constant length and starts all its loads, which then spill.
        count = (self.argument if self.machine.is_rdna else self.size)(dims.ceil_div(size, length), "rounds")
        bounds = (self.size(PART), count, self.size(PARTS, "parts")) if self.is_split else (count,)
        with self.loop("round", *bounds) as block:
            yield block

    @contextmanager
    def programs(self, *counts: Dim) -> Iterator[list[str]]:
        """Share out a grid of work, and give the position in it.

        Inside another such grid, one program does it all, and its stores are visible to it afterwards.
        """
        if self._programs is None:
            grid = (PARTS, *counts) if self.is_split else counts
            self._programs = dims.product(grid)
            position = self.unravel("block", self.let("program", self.index("tl.program_id(0)")), grid)
            if self.is_split:
                self.counters[PART] = position.pop(0)
            yield position
            return
        with self.loop("unit", self.size(dims.product(counts), "units")) as unit:
            yield self.unravel("block", unit, counts)
        self.line("tl.debug_barrier()")

    def unravel(self, hint: str, number: str, sizes: Sequence[Dim]) -> list[str]:
        """The position of an element from its number in row-major order."""
        moving = [axis for axis, size in enumerate(sizes) if size != 1] or [0]
        inner = [self.size(sizes[axis], f"{hint}_size", axis) for axis in moving[1:]]
        position = dict(zip(moving, self._split(hint, number, inner), strict=True))
        return [position.get(axis, "0") for axis in range(len(sizes))]

    def index(self, text: str) -> str:
        return f"tl.cast({text}, tl.{self.index_type})"

    def size(self, dim: Dim, hint: str = "size", owner: Hashable = None) -> str:
        """A fixed size is a constant, so that dividing by it costs only a multiplication."""
        if isinstance(dim, int) and _SMALL < abs(dim) < NARROW_LIMIT:
            return str(dim) if self.index_type is DType.INT32 else self.let(hint, self.index(str(dim)))
        return self.argument(dim, hint, owner)

    def argument(self, dim: Dim, hint: str, owner: Hashable = None) -> str:
        """A number that kernels may differ in and still share their code. Triton is told what divides it.

        Numbers that are equal by chance have different owners, and so are different arguments.
        """
        if isinstance(dim, int) and abs(dim) <= _SMALL:
            return str(dim)
        if dims.symbols_of(dim).isdisjoint(self.counters):
            divisor = math.gcd(_ALIGNMENT, *dims.terms_of(dim).values())
            return self._parameter(hint, dim, self.index_type, divisor, owner)
        return self.let(hint, self._counted(dim))

    def pointer(self, buffer: Buffer) -> str:
        return self.private.get(buffer) or self._parameter("buffer", buffer, buffer.dtype)

    def fault(self, origin: Origin, message: str) -> str:
        return self._parameter("fault", Fault(origin, message), DType.INT64)

    def function(self, hint: str, expression: str) -> str:
        """A function of `a` and `b`, as a reduction or a scan takes."""
        if expression not in self._functions:
            self._functions[expression] = self._new_name(hint, 0)
        return self._functions[expression]

    def finish(self, name: str, varying: frozenset[Symbol]) -> Written:
        """The arguments that depend on `varying` are `Listed`."""
        assert self._programs is not None
        preamble = self._listing(self._programs, varying)
        parameters = tuple(self._parameters.values())
        sizes = [x.name for x in parameters if not x.is_pointer and self.index_type is DType.INT64]
        # The interpreter gives each argument the narrowest type that holds its value.
        body = _needed(
            [*preamble, *(f"{size} = {self.index(size)}" for size in sizes), *self._scopes[0].lines]
        )
        functions = [_define(called, "a, b", [f"return {text}"]) for text, called in self._functions.items()]
        text = "\n\n".join([*functions, _define(name, ", ".join(x.name for x in parameters), body)])
        source = KernelSource(name, text, parameters, self.warps, self.contracts)
        return Written(source, tuple(key[0] for key in self._parameters), self._programs)

    def _listing(self, programs: Dim, varying: frozenset[Symbol]) -> list[str]:
        """The list starts with the number of programs that are needed, and the rest of the grid ends."""
        sizes = {key: key[0] for key in self._parameters if isinstance(key[0], dims.Expr)}
        listed = [(dim, self._parameters.pop(key)) for key, dim in sizes.items() if varying & dim.symbols]
        if not listed and not varying & dims.symbols_of(programs):
            return []
        # Multiplying the quotients back tells Triton what divides each size.
        words = self._parameter(
            "listed", Listed((programs, *(dim // x.divisor for dim, x in listed))), DType.INT64
        )
        lines = [f"if tl.program_id(0) >= tl.load({words}):", "    return"]
        for at, (_, x) in enumerate(listed, 1):
            lines.append(f"{x.name} = {self.index(f'tl.load({words} + {at})')} * {x.divisor}")
        return lines

    def _split(self, hint: str, number: str, inner_sizes: Sequence[str]) -> list[str]:
        position = []
        for size in reversed(inner_sizes):
            position.append(self.let(hint, f"{number} % {size}"))
            number = self.let(hint, f"{number} // {size}")
        return [number, *reversed(position)]

    def _new_name(self, hint: str, depth: int) -> str:
        name = f"{hint}_{self._uses[hint]}"
        self._uses[hint] += 1
        self._depths[name] = depth
        return name

    def _parameter(
        self, hint: str, argument: Argument, dtype: DType, divisor: int = _ALIGNMENT, owner: Hashable = None
    ) -> str:
        key = argument, hint, owner
        if key not in self._parameters:
            is_pointer = isinstance(argument, Buffer | Fault | Listed)
            self._parameters[key] = Parameter(self._new_name(hint, 0), dtype, is_pointer, divisor)
        return self._parameters[key].name

    def _counted(self, dim: Dim) -> str:
        """A size that depends on the kernel's own loops."""
        if isinstance(dim, Symbol):
            return self.counters[dim]
        if isinstance(dim, dims.Call):
            a, b = self.size(dim.a), self.size(dim.b)
            if dim.function is not dims.floor_div:
                return f"tl.{dim.function.__name__}({a}, {b})"
            assert dims.known_le(1, dim.b)
            return f"{a} // {b}" if dims.known_le(0, dim.a) else f"({a} - ({a} % {b} + {b}) % {b}) // {b}"
        factors: dict[tuple[Dim, ...], Dim] = {}
        for monomial, coefficient in dims.terms_of(dim).items():
            counted = tuple(atom for atom in monomial if not atom.symbols.isdisjoint(self.counters))
            rest = dims.product(atom for atom in monomial if atom not in counted)
            factors[counted] = factors.get(counted, 0) + coefficient * rest
        terms = (atoms if atoms and factor == 1 else (*atoms, factor) for atoms, factor in factors.items())
        return " + ".join(" * ".join(map(self.size, term)) for term in terms)


def _needed(lines: Sequence[str]) -> list[str]:
    """Without the values that nothing reads, whose constants would tell equal kernels apart."""
    uses = Counter(_NAME.findall("\n".join(lines)))
    kept: list[str] = []
    for line in reversed(lines):
        name, _, value = line.strip().partition(" = ")
        ends_block = line.startswith(" ") and not (kept and kept[-1].startswith(line[: line.index(name)]))
        if uses[name] == 1 and not ends_block:
            uses.subtract(_NAME.findall(value))
        else:
            kept.append(line)
    return kept[::-1]


def _define(name: str, parameters: str, body: Sequence[str]) -> str:
    return f"@triton.jit\ndef {name}({parameters}):\n" + "".join(f"    {line}\n" for line in body)
