"""Lets several importers share a set of attributes, declared once as a dataclass."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def grouping(name: str, group: type) -> Callable[[F], F]:
    """Make each field of `group` an attribute of the importer, which gets them together as `name`."""
    fields = inspect.signature(group, eval_str=True).parameters

    def decorate(function: F) -> F:
        @wraps(function)
        def gather(*inputs: Any, **attributes: Any) -> Any:
            members = {key: attributes.pop(key) for key in fields if key in attributes}
            return function(*inputs, **{name: group(**members), **attributes})

        own = inspect.signature(function, eval_str=True).parameters
        parameters = [parameter for key, parameter in (own | fields).items() if key != name]
        vars(gather)["__signature__"] = inspect.Signature(parameters)
        return cast(F, gather)

    return decorate
