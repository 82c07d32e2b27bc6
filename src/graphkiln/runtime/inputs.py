"""Turns what a caller passes into the arrays that compiled code reads, or says what is wrong with it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from graphkiln.errors import InputError
from graphkiln.runtime.device_tensors import adopt, is_foreign
from graphkiln.runtime.elements import as_array, convert
from graphkiln.signature import Spec
from graphkiln.support.text import first_few

_NAMES_SHOWN = 4
_CACHE_RANK = 4


def conform(
    specs: Mapping[str, Spec], given: Mapping[str, Any], *, on_device: bool = False
) -> dict[str, Any]:
    """Tensors come back aligned, contiguous and in native byte order. Those that are so are not copied.

    With `on_device`, another library's tensors stay where they are.
    """
    if not isinstance(given, Mapping):
        raise InputError(f"inputs go in a dict, not a {type(given).__name__}; {_expected(specs)}")
    if unknown := [name for name in given if name not in specs]:
        raise InputError(f"unknown input {', '.join(map(repr, unknown))}; {_expected(specs)}")
    if missing := [name for name, spec in specs.items() if spec.required and name not in given]:
        raise InputError(f"missing input {', '.join(map(repr, missing))}; {_expected(specs)}")
    inputs = {}
    for name, spec in specs.items():
        if name in given or spec.kind.startswith("optional"):
            try:
                inputs[name] = (
                    _adopt(spec, given[name])
                    if on_device and spec.kind == "tensor" and is_foreign(given[name])
                    else _convert(spec, spec.kind, given.get(name))
                )
            except (ValueError, TypeError, OverflowError, BufferError, RuntimeError) as error:
                raise InputError(f"input {name!r} must be {spec}, but {error}") from None
            except MemoryError as error:  # a view can be far larger than the memory behind it
                raise InputError(
                    f"out of memory: input {name!r} must be copied as {spec} ({error})"
                ) from None
    return inputs


def conflict(specs: Mapping[str, Spec], inputs: Mapping[str, Any]) -> str | None:
    """Why code built for `specs` cannot take these conformed inputs, or None if it can."""
    if specs.keys() != inputs.keys():
        return f"it takes other inputs than {', '.join(inputs)}"
    seen: dict[str, tuple[str, int]] = {}
    for name, spec in specs.items():
        if not spec.kind.endswith("tensor") or inputs[name] is None or spec.shape is None:
            continue
        shape = inputs[name].shape
        if not _has_shape(spec, shape):
            return f"input {name!r} must be {spec}, but has shape {list(shape)}"
        for dim, size in zip(spec.shape, shape, strict=True):
            if isinstance(dim, str) and (first := seen.setdefault(dim, (name, size)))[1] != size:
                return (
                    f"input {name!r} must be {spec}, where {dim} is {first[1]} as in input {first[0]!r}, "
                    f"but has shape {list(shape)}"
                )
    return None


def describe(specs: Mapping[str, Spec], inputs: Mapping[str, Any]) -> str:
    """The tensors of a run that failed. Many alike, such as a decoder's cache, are counted."""
    alike: dict[str, list[str]] = {}
    for name, value in inputs.items():
        if hasattr(value, "shape"):
            declared, shape = specs[name], tuple(value.shape)
            form = f"{declared}" + ("" if shape == declared.shape else f" with shape {list(shape)}")
            alike.setdefault(form, []).append(repr(name))
    return "; ".join(f"{first_few(names, _NAMES_SHOWN)}: {form}" for form, names in alike.items())


def check_destinations(
    specs: Mapping[str, Spec], out: Mapping[str, Any], inputs: Mapping[str, Any], sources: Mapping[str, str]
) -> dict[str, Any]:
    """Refuses arrays that compiled code could not safely write its results to.

    An output may go to the very input that `sources` gives for it. So may a cache that the code cannot update
    in place, which is known only by its rank. Returns those that do.
    """
    if not isinstance(out, Mapping):
        raise InputError(f"`out` is a dict of arrays by output name, not a {type(out).__name__}")
    for name, array in out.items():
        if name not in specs or specs[name].kind != "tensor":
            raise InputError(f"`out` names {name!r}, which is not a tensor among the outputs {list(specs)}")
        if not (isinstance(array, np.ndarray) and array.dtype == specs[name].dtype and array.flags.carray):
            raise InputError(f"`out` must give a writable, contiguous array of {specs[name]} for {name!r}")
    read = {name: x for name, x in inputs.items() if isinstance(x, np.ndarray)}
    growing, shared = set(sources.values()), {}
    caches = {
        x.ctypes.data: name for name, x in read.items() if name not in growing and x.ndim == _CACHE_RANK
    }
    for name, array in out.items():
        source = sources.get(name) or caches.get(array.ctypes.data)
        if source in read and _is_same(array, read[source]):
            shared[name] = array
            del read[source]
    _require_apart(out, read)
    return shared


def _require_apart(out: Mapping[str, Any], inputs: Mapping[str, Any]) -> None:
    """In the order of their addresses, since a decoder has too many arrays to try each pair."""
    groups = ("output", out), ("input", inputs)
    spans = [(*byte_bounds(x), kind, name) for kind, group in groups for name, x in group.items() if x.size]
    furthest = dict.fromkeys(["input", "output"], (0, ""))  # where the earlier ones end, and the last to end
    for start, end, kind, name in sorted(spans):
        if start < furthest["output"][0]:
            raise InputError(
                f"the array that `out` gives for {furthest['output'][1]!r} overlaps {kind} {name!r}"
            )
        if kind == "output" and start < furthest["input"][0]:
            raise InputError(
                f"the array that `out` gives for {name!r} overlaps input {furthest['input'][1]!r}"
            )
        furthest[kind] = max(furthest[kind], (end, name))


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, np.ndarray) and (a.shape, a.ctypes.data) == (b.shape, b.ctypes.data))


def _expected(specs: Mapping[str, Spec]) -> str:
    required = [f"{name!r}: {spec}" for name, spec in specs.items() if spec.required]
    return f"the model takes {', '.join(required) or 'no inputs'}"


def _has_shape(spec: Spec, shape: tuple[int, ...]) -> bool:
    return spec.shape is None or (
        len(shape) == len(spec.shape)
        and all(isinstance(dim, str) or dim == size for dim, size in zip(spec.shape, shape, strict=True))
    )


def _adopt(spec: Spec, value: Any) -> Any:
    tensor = adopt(value, spec.dtype)
    if not _has_shape(spec, tensor.shape):
        raise ValueError(f"has shape {list(tensor.shape)}")
    return tensor


def _convert(spec: Spec, kind: str, value: Any) -> Any:
    if kind.startswith("optional "):
        return None if value is None else _convert(spec, kind.removeprefix("optional "), value)
    if kind.startswith("sequence"):
        if not isinstance(value, list | tuple):
            raise TypeError(f"is a {type(value).__name__}, not a list")
        return [_convert(spec, "map" if kind.endswith("map") else "tensor", item) for item in value]
    if kind == "map":
        if not isinstance(value, Mapping):
            raise TypeError(f"is a {type(value).__name__}, not a dict")
        return {key: convert(item, as_array(item), spec.dtype)[()] for key, item in value.items()}
    array = as_array(value)
    if not _has_shape(spec, array.shape):
        raise ValueError(f"has shape {list(array.shape)}")
    return np.require(convert(value, array, spec.dtype), requirements=["C", "ALIGNED"])
