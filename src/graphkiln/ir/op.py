"""What every operator provides, and what follows from its fields."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Self, TypeAlias, TypeVar

import numpy as np

from graphkiln.ir.dims import Dim, Expr, Symbol, substitute
from graphkiln.ir.types import Type

Array: TypeAlias = np.ndarray[Any, Any]
Bindings: TypeAlias = dict[Symbol, int]
T = TypeVar("T")


class Scoped:
    """A field that binds symbols of its own: a subgraph."""

    free_symbols: frozenset[Symbol]

    def substituted(self, values: Mapping[Symbol, Dim]) -> Self:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Op:
    """An operator is a frozen dataclass: its fields, a type rule and a NumPy meaning.

    `infer(*types)` gives the result's type, or a tuple of them, and raises `ModelError` for bad operands.
    `evaluate(*arrays)` gives the result, or a tuple. It sees integers in place of its fields' dimensions.
    """

    infer: ClassVar[Callable[..., Type | tuple[Type, ...]]]
    evaluate: ClassVar[Callable[..., Any]]

    pure: ClassVar[bool] = True  # an impure operator is never folded or merged with its twin
    folds: ClassVar[bool] = True  # whether constant inputs make a constant result
    moves_data: ClassVar[bool] = False  # only rearranges elements, so `evaluate` works on symbolic ones

    @property
    def defines(self) -> tuple[Symbol, ...]:
        """Symbols that get their values here. By default they are read from the results' shapes."""
        return ()

    @cached_property
    def uses(self) -> frozenset[Symbol]:
        return frozenset(symbols_in(self)).difference(self.defines)

    def result_types(self, *types: Type) -> tuple[Type, ...]:
        return as_tuple(self.infer(*types))

    def run(self, sizes: Bindings, inputs: Sequence[Any]) -> Any:
        """Override this in place of `evaluate` to read or bind symbols."""
        return self.with_sizes(sizes).evaluate(*inputs)

    def with_sizes(self, sizes: Bindings) -> Self:
        return self.substituted({symbol: sizes[symbol] for symbol in self.uses})

    def evaluate_symbolic(self, *inputs: Array) -> Array | None:
        """The result for integer arrays that may hold dimensions, if dimensions can express it."""
        return self.evaluate(*inputs) if self.moves_data else None

    def substituted(self, values: Mapping[Symbol, Dim]) -> Self:
        return substitute_in(self, values) if values else self

    def __str__(self) -> str:
        fields = (f"{field.name}={getattr(self, field.name)}" for field in dataclasses.fields(self))
        return f"{type(self).__name__}({', '.join(fields)})".removesuffix("()")


def as_tuple(results: T | tuple[T, ...]) -> tuple[T, ...]:
    """A function with one result gives it bare."""
    return results if isinstance(results, tuple) else (results,)


def symbols_in(thing: object) -> Iterator[Symbol]:
    """The symbols in a dimension, or in tuples and dataclasses that hold dimensions."""
    if isinstance(thing, Expr):
        yield from thing.symbols
    elif isinstance(thing, Scoped):
        yield from thing.free_symbols
    elif isinstance(thing, tuple):
        for item in thing:
            if not isinstance(item, int):
                yield from symbols_in(item)
    else:
        for name in _field_names(thing):
            yield from symbols_in(getattr(thing, name))


def substitute_in(thing: T, values: Mapping[Symbol, Dim]) -> T:
    result: Any = thing
    if isinstance(thing, Expr):
        result = substitute(thing, values)
    elif isinstance(thing, Scoped):
        result = thing.substituted(values)
    elif isinstance(thing, tuple):
        result = tuple(substitute_in(item, values) for item in thing)
    elif names := _field_names(thing):
        result = type(thing)(**{name: substitute_in(getattr(thing, name), values) for name in names})
    return result


def _field_names(thing: object) -> list[str]:
    return [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
