"""A Python function as an operator, for work that no target compiles: text, images and containers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.ir import Dim, DType, Op, Symbol, TensorType, Type, Value
from graphkiln.ir.op import as_tuple
from graphkiln.ops.builder import Builder


@dataclass(frozen=True)
class Opaque(Op):
    """`function(*inputs)` gives the result, or a tuple of them."""

    function: Callable[..., Any]
    results: tuple[Type, ...]
    fresh: tuple[Symbol, ...]  # the sizes in `results` that only running can tell

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return self.fresh

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        return self.results

    def evaluate(self, *inputs: Any) -> tuple[Any, ...]:
        results = as_tuple(self.function(*inputs))
        if len(results) != len(self.results):
            raise ModelError(f"{self} gave {len(results)} results, not {len(self.results)}")
        for result, type in zip(results, self.results, strict=True):
            # Compiled code trusts these shapes, and would read past the end of a smaller array.
            if isinstance(type, TensorType) and not _has_shape(np.shape(result), type.shape):
                raise ModelError(f"{self} gave the shape {list(np.shape(result))}, not {list(type.shape)}")
        return results

    def __str__(self) -> str:
        return f"{type(self).__name__}({getattr(self.function, '__name__', 'function')})"


@dataclass(frozen=True)
class Stateful(Opaque):
    """A function that may keep state, such as a user's, so it is called on every run."""

    pure = False


class OpenTensor:
    """The type of a result, with None for each size that only running can tell."""

    def __init__(self, dtype: DType, shape: Sequence[Dim | None]) -> None:
        self.type = TensorType(dtype, tuple(Symbol("size", late=True) if d is None else d for d in shape))
        self.fresh = [new for new, old in zip(self.type.shape, shape, strict=True) if old is None]


def interpret(
    g: Builder,
    function: Callable[..., Any],
    inputs: Sequence[Value],
    *results: Type | OpenTensor,
    kind: type[Opaque] = Opaque,
) -> tuple[Value, ...]:
    """Add a call of `function`, whose results have the given types."""
    types = tuple(result.type if isinstance(result, OpenTensor) else result for result in results)
    fresh: Any = tuple(size for result in results if isinstance(result, OpenTensor) for size in result.fresh)
    return g.emit_all(kind(function, types, fresh), *inputs)


def _has_shape(actual: tuple[int, ...], promised: tuple[Dim, ...]) -> bool:
    pairs = zip(actual, promised, strict=False)
    return len(actual) == len(promised) and all(isinstance(dim, Symbol) or dim == size for size, dim in pairs)
