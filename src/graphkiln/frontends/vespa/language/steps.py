"""Recursion on the heap, since expressions and chains of functions nest deeper than Python's stack."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from typing import Any, TypeAlias, TypeVar

from graphkiln.errors import ModelError

MAX_DEPTH = 400_000  # a level of an expression takes up to six of these

T = TypeVar("T")
Steps: TypeAlias = Generator[Any, Any, T]  # in place of a recursive call, it yields the callee's steps


def finish(steps: Steps[T]) -> T:
    """Run them, and give their result. An error passes up through each caller, as it would on the stack."""
    stack: list[Steps[Any]] = [steps]
    result: Any = None
    failure: ModelError | None = None
    while stack:
        try:
            callee = stack[-1].throw(failure) if failure else stack[-1].send(result)
        except StopIteration as done:
            stack.pop()
            result, failure = done.value, None
        except ModelError as error:
            stack.pop()
            failure = error.with_traceback(None)
        else:
            stack.append(callee)
            result, failure = None, None
            if len(stack) > MAX_DEPTH:
                failure = ModelError("expressions and functions are nested past the limit of their depth")
    if failure:
        raise failure
    return result


def each(calls: Iterable[Steps[T]]) -> Steps[list[T]]:
    results = []
    for call in calls:
        results.append((yield call))
    return results
