"""Operators that a user defines."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from graphkiln.frontends.onnx.registry import CUSTOM, Importer
from graphkiln.frontends.onnx.syntax import function_key
from graphkiln.ir import DType, Value
from graphkiln.ops import Builder
from graphkiln.ops.opaque import OpenTensor, Stateful, interpret

F = TypeVar("F", bound=Callable[..., Any])


def register_operator(
    domain: str, name: str, *, type_rule: Callable[..., Any] | None = None
) -> Callable[[F], F]:
    """A decorator that defines an ONNX operator for every opset, in place of any built-in one.

    The function is `f(g, *inputs, **attributes)`, and composes the operator with the builder `g`.

    With a `type_rule` it is `f(*arrays, **attributes)`, which NumPy runs. The rule gets objects with
    a `dtype` and a `shape` in place of the arrays. It returns `(dtype, shape)`, or a list of these for
    several outputs, with None for a size that depends on the data.
    """

    def register(function: F) -> F:
        CUSTOM[function_key(domain, name)[:2]] = _interpreted(function, type_rule) if type_rule else function
        return function

    return register


def _interpreted(function: Callable[..., Any], type_rule: Callable[..., Any]) -> Importer:
    def import_node(g: Builder, *inputs: Value | None, **attributes: Any) -> tuple[Value, ...]:
        inspect.signature(function).bind(*inputs, **attributes)  # refuse a wrong node now, not in a run
        ruled = type_rule(*(value and value.tensor for value in inputs), **attributes)
        results = [
            OpenTensor(dtype if isinstance(dtype, DType) else DType.of(dtype), shape)
            for dtype, shape in (ruled if isinstance(ruled, list) else [ruled])
        ]
        is_given = [value is not None for value in inputs]

        @functools.wraps(function)
        def call(*arrays: Any) -> Any:
            views = (np.broadcast_to(array, array.shape) for array in arrays)  # which are read-only
            returned = function(*(next(views) if given else None for given in is_given), **attributes)
            return tuple(returned) if isinstance(ruled, list) else returned

        return interpret(g, call, [value for value in inputs if value], *results, kind=Stateful)

    return import_node
