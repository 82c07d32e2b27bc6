"""Carries state from one run of a program to the next. State that only grows is appended to in place."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from graphkiln.errors import InputError
from graphkiln.runtime.device_tensors import is_foreign
from graphkiln.runtime.inputs import conflict, conform
from graphkiln.runtime.memory import Array, reserved

if TYPE_CHECKING:
    from graphkiln.runtime.program import Executable, Program, Tensors

# Rows that are never written cost only addresses, so a stream takes enough not to move for a long while.
# The number is not a power of two, which would put the same row of every head in one set of the cache.
_AMPLE_ROWS = 8200
_AMPLE_BYTES = 64 << 20  # of one array
_LEAST_AMPLE_ROW_BYTES = 64  # with shorter rows, the partly filled pages would be much of the memory
_LEAST_DEVICE_ROWS = 256
_MAX_REFUSALS = 2  # a first step may need a copy; a model that needs one again will at every step


class Stream:
    """`state` has an array for each input in `feedback`. A step that fails leaves it as it was.

    Users only call it. `state` and `rewind` are for `Decoder`, which hands out no cache.
    """

    def __init__(self, program: Program, feedback: Mapping[str, str]) -> None:
        try:
            self._program, self._feedback = program, (feedback := dict(feedback))
        except (TypeError, ValueError):
            raise InputError(f"feedback maps inputs to outputs, and {feedback!r} does not") from None
        self._specs, self._outputs = program._inputs, program.outputs
        for names, known in ((feedback.keys(), self._specs), (feedback.values(), self._outputs)):
            if unknown := [name for name in names if name not in known]:
                raise InputError(
                    f"feedback maps inputs to outputs, and {unknown[0]!r} is not in {list(known)}"
                )
        self.state: Tensors = {}
        self._code: Executable | None = None
        self._axes: dict[str, int] = {}  # of the inputs that the code extends
        self._latest: dict[str, Array] = {}  # for some of those, the view that ends where appending may start
        self._room = 0
        self._refusals: dict[Executable, int] = {}
        self._choose_code()

    def __call__(self, inputs: Mapping[str, Any]) -> Tensors:
        try:
            given = {**self.state, **inputs}
        except TypeError:
            raise InputError(
                f"inputs must be a dict of arrays by name, not a {type(inputs).__name__}"
            ) from None
        if self._axes and not self._axes.keys().isdisjoint(inputs):
            self._refusals.clear()
        may_append = self._code is not None and self._refusals.get(self._code, 0) < _MAX_REFUSALS
        results = self._appending(given) if may_append else None
        if results is None:
            results = self._program.run(given)
            self._latest = {}
            if self._code:
                self._refusals[self._code] = self._refusals.get(self._code, 0) + 1
            self._choose_code()
        for name, source in self._feedback.items():
            is_left_out = name not in self._latest and self._is_placeholder(name, results[source], given)
            self.state[name] = given[name] if is_left_out else results[source]
        return results

    def rewind(self, rows: int) -> bool:
        """Forgets all but the first rows, if all the state grows. Later steps overwrite earlier results."""
        if not self.state or self._feedback.keys() != self._latest.keys():
            return False
        for name, view in self._latest.items():
            self.state[name] = self._latest[name] = _first_rows(view, self._axes[name], rows)
        return True

    def _choose_code(self) -> None:
        """They take turns until one fits, since a variant may have been made for another caller."""
        for code in self._program._all_code():
            is_next = not self._code or self._refusals.get(code, 0) < self._refusals.get(self._code, 0)
            if is_next and code.growths and any(self._is_fed_back(*x[:2]) for x in code.growths):
                self._code, self._axes = code, {x.input: x.axis for x in code.growths}

    def _is_fed_back(self, input: str, output: str) -> bool:
        return self._feedback.get(input) == output

    def _appending(self, given: Tensors) -> Tensors | None:
        """None if the step needs a plain run, which also explains any error."""
        assert self._code
        results: Tensors | int | None = None
        own = {name: view for name, view in self._latest.items() if given[name] is view}
        if len(own) == len(self._axes):
            results = self._code.run_in_place(given, self._room)
        room = self._room
        try:
            if results is None:
                others = {name: x for name, x in given.items() if name not in own}
                specs = {name: x for name, x in self._specs.items() if name not in own}
                given = conform(specs, others, on_device=self._program._on_device) | own
                results = max(given[name].shape[axis] for name, axis in self._axes.items())
            while isinstance(results, int):
                if results > room or not own:
                    room, own = min(_room_for(given[x], axis, results) for x, axis in self._axes.items()), {}
                for name in self._axes.keys() - own.keys():
                    given[name] = own[name] = _with_room(given[name], self._axes[name], room)
                results = self._code.run_in_place(given, room)
        except (InputError, KeyError, OSError, OverflowError):  # wrong inputs, or no memory
            return None
        if results is not None:
            for view in (x for x in own.values() if not is_foreign(x)):
                view.setflags(write=False)  # a change to an earlier result would now change the state
            self._room = room
            self._latest = {x: results[y] for x, y, _ in self._code.growths if self._is_fed_back(x, y)}
        return results

    def _is_placeholder(self, name: str, result: Any, given: Tensors) -> bool:
        """Merged encoder-decoders give an empty tensor for state that has not changed."""
        if 0 not in getattr(result, "shape", ()) or name not in given:
            return False
        if not self._outputs[self._feedback[name]].required and name not in self._axes:
            return True
        arrays = {x: value for x, value in given.items() if hasattr(value, "shape")} | {name: result}
        return result.shape[0] == 0 and conflict({x: self._specs[x] for x in arrays}, arrays) is not None


def _room_for(array: Array, axis: int, rows: int) -> int:
    if is_foreign(array):  # a GPU's memory is taken whether it is written or not
        return max(1 << rows.bit_length(), _LEAST_DEVICE_ROWS)
    row_bytes = math.prod(array.shape[axis + 1 :]) * array.itemsize
    if row_bytes < _LEAST_AMPLE_ROW_BYTES:
        return rows + rows // 4 + 1
    affordable = _AMPLE_BYTES // (row_bytes * max(math.prod(array.shape[:axis]), 1))
    return max(2 * rows + 1, min(_AMPLE_ROWS, affordable))


def _with_room(array: Any, axis: int, room: int) -> Array:
    """A copy, as the first rows of a new array."""
    shape = (*array.shape[:axis], room, *array.shape[axis + 1 :])
    whole = array.new_empty(shape) if is_foreign(array) else reserved(shape, array.dtype)
    view = _first_rows(whole, axis, array.shape[axis])
    view[...] = array
    return view


def _first_rows(array: Array, axis: int, rows: int) -> Array:
    return array[(*[slice(None)] * axis, slice(rows))]
