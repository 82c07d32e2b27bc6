"""Finds one type for a value that has two sources: the branches of an If, or a loop's start and its body."""

from __future__ import annotations

from collections.abc import Callable, Set
from dataclasses import replace

from graphkiln.errors import ModelError
from graphkiln.ir import Dim, OptionalType, SequenceType, Symbol, TensorType, Type, dims
from graphkiln.ir.scope import Scope
from graphkiln.ops.containers import common_sequence


class RanksDiffer(ModelError):
    """No one type holds both, though code for either of them alone may do."""


def local_symbols(*scopes: Scope) -> set[Symbol]:
    """The symbols that have no value outside these subgraphs."""
    defined = (symbol for scope in scopes for node in scope.nodes for symbol in node.op.defines)
    return {*defined, *(symbol for scope in scopes for symbol in scope.binds)}


def merge(a: Type, b: Type, local: Set[Symbol], unknown: Callable[[int, Dim, Dim], Dim]) -> Type:
    """A type that holds both. `unknown(axis, size in a, size in b)` stands where tensors may differ."""
    if isinstance(a, OptionalType) or isinstance(b, OptionalType):
        element = merge(_content(a), _content(b), local, unknown)
        assert isinstance(element, TensorType | SequenceType)
        return OptionalType(element)
    if isinstance(a, SequenceType) and isinstance(b, SequenceType):
        common = common_sequence(a, b)
        kept = (dim if dim is not None and _is_outer(dim, local) else None for dim in common.shape or ())
        return replace(common, shape=common.shape and tuple(kept))
    if isinstance(a, TensorType) and isinstance(b, TensorType) and a.dtype is b.dtype:
        if a.rank != b.rank:
            raise RanksDiffer(f"ranks differ: {a} and {b}")
        pairs = enumerate(zip(a.shape, b.shape, strict=True))
        sizes = (x if x == y and _is_outer(x, local) else unknown(axis, x, y) for axis, (x, y) in pairs)
        return TensorType(a.dtype, tuple(sizes))
    if a != b:
        raise ModelError(f"types differ: {a} and {b}")
    return a


class FreshSizes(dict[object, Symbol]):
    """New symbols for the sizes of a control operator's results, one for each key."""

    def __missing__(self, key: object) -> Symbol:
        return self.setdefault(key, Symbol("size", late=True))

    def for_pair(self, axis: int, a: Dim, b: Dim) -> Symbol:
        return self[a, b]

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        return tuple(self.values())


def _content(type: Type) -> Type:
    return type.element if isinstance(type, OptionalType) else type


def _is_outer(dim: Dim, local: Set[Symbol]) -> bool:
    return local.isdisjoint(dims.symbols_of(dim))
