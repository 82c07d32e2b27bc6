"""Functions and their control flow. The body of a Python `for` or `with` is the body in the code."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from graphkiln.ir import DType
from graphkiln.targets.cpu.emit.pointers import Lanes, Pointer
from graphkiln.targets.cpu.emit.values import Int, Number, Val, literal_text, type_text
from graphkiln.targets.cpu.isa.machine import Machine

Argument: TypeAlias = Val | Pointer | int | str  # a string is LLVM's own text, with its type

_ATTRIBUTES = 'attributes #0 = { nounwind "probe-stack"="inline-asm" }'


class Unit:
    """A set of functions and tables that are compiled together. Identical functions are kept once."""

    def __init__(self, machine: Machine, on_define: Callable[[Unit], None] = lambda unit: None) -> None:
        self.machine, self._on_define = machine, on_define
        self.declarations: dict[str, str] = {}
        self.definitions: list[str] = []
        self._names: dict[Hashable, str] = {}

    def define(self, function: Function, name: str = "f", *, exported: bool = False) -> str:
        signature, body = function.signature, function.body
        if exported or (signature, body) not in self._names:
            name = name if exported else f"{name}.{len(self.definitions)}"
            self.definitions.append(
                f"define {'hidden' if exported else 'internal'} i64 @{name}{signature} #0 {body}"
            )
            self._names[signature, body] = name
            self._on_define(self)
        return self._names[signature, body]

    def publish(self, functions: dict[str, Function]) -> None:
        """Define these, and let a linker see nothing else, so that one program can link several units."""
        self.definitions = [x.replace("define hidden", "define internal", 1) for x in self.definitions]
        self.definitions += [f"define i64 @{name}{f.signature} #0 {f.body}" for name, f in functions.items()]

    def shared(self, write: Callable[..., None], *settings: Hashable) -> str:
        """The function that `write(f, *settings)` writes, which is called only the first time."""
        if (write, settings) not in self._names:
            function = Function(self)
            write(function, *settings)
            self._names[write, settings] = self.define(function, write.__name__.strip("_"))
        return self._names[write, settings]

    def table(self, name: str, words: Sequence[int]) -> None:
        items = ", ".join(f"i64 {literal_text(word, DType.INT64)}" for word in words)
        self.definitions.append(f"@{name} = internal constant [{len(words)} x i64] [{items}]")

    def text(self, definitions: Sequence[str]) -> str:
        return "\n".join([*self.declarations.values(), *definitions, _ATTRIBUTES])

    def __str__(self) -> str:
        return self.text(self.definitions)


class Variable:
    """A value that changes. It ends up in a register."""

    def __init__(self, f: Function, initial: Val) -> None:
        self._f, self._initial = f, initial
        self._slot = f.assign(f"alloca {initial.type}", at_entry=True)
        self.value = initial

    @property
    def value(self) -> Val:
        like = self._initial
        return self._f.value(f"load {like.type}, ptr {self._slot}", like.dtype, like.lanes)

    @value.setter
    def value(self, new: Number) -> None:
        like = self._initial
        self._f.emit(f"store {self._f.number(new, like.dtype).spread(like.lanes).typed}, ptr {self._slot}")


class Function:
    """Takes 64-bit integers and pointers, and returns an integer: 0 unless it says otherwise."""

    def __init__(self, unit: Unit) -> None:
        self.unit, self.machine = unit, unit.machine
        self._parameters: list[str] = []
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    @property
    def signature(self) -> str:
        return f"({', '.join(self._parameters)})"

    @property
    def body(self) -> str:
        return "\n".join(["{", *self._entry, *self._lines, "ret i64 0", "}"])

    @property
    def length(self) -> int:
        return len(self._lines)

    def integer_parameter(self) -> Val:
        self._parameters.append(f"i64 {self._name()}")
        return Val(self, f"%v{self._count}", DType.INT64)

    def pointer_parameter(self, dtype: DType = DType.INT64) -> Pointer:
        self._parameters.append(f"ptr {self._name()}")
        return Pointer(self, f"%v{self._count}", dtype)

    # Values

    def emit(self, instruction: str) -> None:
        self._lines.append(instruction)

    def assign(self, instruction: str, *, at_entry: bool = False) -> str:
        name = self._name()
        (self._entry if at_entry else self._lines).append(f"{name} = {instruction}")
        return name

    def value(self, instruction: str, dtype: DType, lanes: int = 1) -> Val:
        return Val(self, self.assign(instruction), dtype, lanes)

    def number(self, number: Any, dtype: DType = DType.INT64) -> Val:
        return number if isinstance(number, Val) else Val(self, literal_text(number, dtype), dtype)

    def vector(self, numbers: Sequence[Any], dtype: DType = DType.INT64) -> Val:
        element = type_text(dtype)
        items = ", ".join(f"{element} {literal_text(number, dtype)}" for number in numbers)
        return Val(self, f"<{items}>", dtype, len(numbers))

    def reloaded(self, constant: Val) -> Val:
        """A constant that is read from memory here, so that it holds no register between its uses."""
        name = f'@"constant {constant.typed}"'
        self.unit.declarations[name] = f"{name} = internal constant {constant.typed}"
        return self.value(f"load volatile {constant.type}, ptr {name}", constant.dtype, constant.lanes)

    def lane_numbers(self, width: int, dtype: DType = DType.INT64) -> Val:
        return self.vector(range(width), dtype) if width > 1 else self.number(0, dtype)

    def unified(self, *operands: Number, lanes: int = 1) -> list[Val]:
        """The operands with one type and width. Python's numbers take the type of the others."""
        values = [operand for operand in operands if isinstance(operand, Val)]
        dtype = values[0].dtype if values else DType.INT64
        assert all(value.dtype is dtype for value in values), [value.dtype for value in values]
        lanes = max([lanes, *(value.lanes for value in values)])
        return [self.number(operand, dtype).spread(lanes) for operand in operands]

    def minimum(self, a: Int, b: Int) -> Int:
        return min(a, b) if isinstance(a, int) and isinstance(b, int) else self.number(a).at_most(b)

    def maximum(self, a: Int, b: Int) -> Int:
        return max(a, b) if isinstance(a, int) and isinstance(b, int) else self.number(a).at_least(b)

    def variable(self, initial: Number, dtype: DType = DType.INT64, lanes: int = 1) -> Variable:
        value = self.number(initial, dtype)
        return Variable(self, value.spread(max(lanes, value.lanes)))

    def stack(self, count: int, dtype: DType = DType.INT64) -> Pointer:
        return Pointer(
            self, self.assign(f"alloca {type_text(dtype)}, i64 {count}, align 64", at_entry=True), dtype
        )

    def pointer(self, address: Int, dtype: DType = DType.INT64) -> Pointer:
        return Pointer(self, self.assign(f"inttoptr {self.number(address).typed} to ptr"), dtype)

    def symbol(self, name: str) -> Pointer:
        """The address of a function or table of this unit."""
        return Pointer(self, f"@{name}", DType.INT64)

    def first_lanes(self, count: Int, width: int) -> Lanes:
        """The first `count` of `width` lanes. `count` may be negative, or past `width`."""
        if isinstance(count, int) and count >= width:
            return Lanes(width)
        used = self.minimum(self.maximum(count, 0), width)
        return Lanes(width, self.lane_numbers(width, DType.INT32) < self.number(used).to(DType.INT32), used)

    # Calls

    def call(
        self, callee: str | Pointer, *arguments: Argument, returns: DType = DType.INT64, lanes: int = 1
    ) -> Val:
        return self.value(self.call_text(type_text(returns, lanes), callee, arguments), returns, lanes)

    def run(self, callee: str | Pointer, *arguments: Argument) -> None:
        """Call an intrinsic or a library function that returns nothing."""
        self.emit(self.call_text("void", callee, arguments))

    def clock(self) -> Val:
        return self.call("llvm.readcyclecounter")

    def call_text(self, result: str, callee: str | Pointer, arguments: Sequence[Argument]) -> str:
        """A name with a dot in it is an intrinsic's, or from `Unit.define`. Any other is imported."""
        typed = [
            x if isinstance(x, str) else f"i64 {x}" if isinstance(x, int) else x.typed for x in arguments
        ]
        if isinstance(callee, Pointer):
            return f"call {result} {callee.text}({', '.join(typed)})"
        if callee not in self.unit.declarations and (callee.startswith("llvm.") or "." not in callee):
            types = (x[: x.index(">") + 1] if x.startswith("<") else x.split()[0] for x in typed)
            self.unit.declarations[callee] = f"declare {result} @{callee}({', '.join(types)})"
        return f"call {result} @{callee}({', '.join(typed)})"

    # Control flow

    def return_(self, result: Int = 0) -> None:
        self.emit(f"ret {self.number(result).typed}")
        self._place(self._label())

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """Straight-line code in this block runs once, when the function starts."""
        lines, self._lines = self._lines, self._entry
        yield
        self._lines = lines

    @contextmanager
    def if_(self, condition: Val, *, rare: bool = False) -> Iterator[None]:
        if rare:
            condition = self.call("llvm.expect.i1", condition, "i1 false", returns=DType.BOOL)
        then, done = self._label(), self._label()
        self._branch(condition, then, done)
        self._place(then)
        yield
        self._jump(done)
        self._place(done)

    def either(self, condition: Val | bool) -> Iterator[bool]:
        """Yields True to write what happens if the condition holds, and False for the opposite."""
        if isinstance(condition, bool):
            yield condition
            return
        then, otherwise, done = self._label(), self._label(), self._label()
        self._branch(condition, then, otherwise)
        for label in (then, otherwise):
            self._place(label)
            yield label is then
            self._jump(done)
        self._place(done)

    def switch(self, selector: Int, cases: Sequence[int]) -> Iterator[int]:
        """Yields each case that can be taken. The last one also takes any other value."""
        if isinstance(selector, int) or len(cases) == 1:
            yield selector if isinstance(selector, int) else cases[0]
            return
        for is_first in self.either(selector.eq(cases[0])):
            yield from [cases[0]] if is_first else self.switch(selector, cases[1:])

    @contextmanager
    def while_(self, condition: Callable[[], Val]) -> Iterator[None]:
        test, body, done = self._label(), self._label(), self._label()
        self._jump(test)
        self._place(test)
        self._branch(condition(), body, done)
        self._place(body)
        yield
        self._jump(test)
        self._place(done)

    def range(self, start: Int, stop: Int | None = None, step: Int = 1) -> Iterator[Int]:
        """A loop that counts up. One that is known to run at most once leaves no trace."""
        start, stop = (0, start) if stop is None else (start, stop)
        if (
            isinstance(start, int)
            and isinstance(stop, int)
            and isinstance(step, int)
            and stop - start <= step
        ):
            yield from range(start, stop, step)
            return
        counter, body, done = self.variable(start), self._label(), self._label()
        self._branch(self.number(start) < stop, body, done)
        self._place(body)
        index = counter.value
        yield index
        counter.value = following = self.value(
            f"add nsw {index.typed}, {self.number(step).text}", DType.INT64
        )
        self._branch(following < stop, body, done)
        self._place(done)

    def sweep(self, start: Int, stop: Int, width: int, *, whole: bool = False) -> Iterator[tuple[Int, Lanes]]:
        """Full vectors, then a masked one for what is left, unless the caller knows that they are `whole`."""
        left = 0 if whole or width == 1 else (stop - start) % width
        for index in self.range(start, stop - left, width):
            yield index, Lanes(width)
        if isinstance(left, Val):
            with self.if_(left > 0):
                yield stop - left, self.first_lanes(left, width)
        elif left:
            yield stop - left, self.first_lanes(left, width)

    def _name(self) -> str:
        self._count += 1
        return f"%v{self._count}"

    def _label(self) -> str:
        self._count += 1
        return f"b{self._count}"

    def _place(self, label: str) -> None:
        self.emit(f"{label}:")

    def _jump(self, label: str) -> None:
        self.emit(f"br label %{label}")

    def _branch(self, condition: Val, then: str, otherwise: str) -> None:
        self.emit(f"br {condition.typed}, label %{then}, label %{otherwise}")
