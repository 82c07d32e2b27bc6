"""`IOBinding`: inputs that are read where they are, and outputs that are written where they are wanted."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from graphkiln.compat._pointers import array_at
from graphkiln.compat.onnxruntime._devices import require_cpu
from graphkiln.compat.onnxruntime._values import OrtValue, contents, dtype_of
from graphkiln.errors import InputError
from graphkiln.runtime.elements import Array
from graphkiln.support.text import type_of

if TYPE_CHECKING:
    from graphkiln.compat.onnxruntime._session import InferenceSession
    from graphkiln.runtime.program import Tensors


class IOBinding:
    def __init__(self, session: InferenceSession) -> None:
        self._program = session._program
        self._inputs: dict[str, Any] = {}
        self._places: dict[str, Array | None] = {}  # None asks for a new array at each run
        self._results: dict[str, Any] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        _require_among(name, self._program._inputs, "input")
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, contents(ortvalue))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        require_cpu(device_type)
        self.bind_cpu_input(name, _bound_array(name, buffer_ptr, element_type, shape))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        require_cpu(device_type)
        self._place(name, None if buffer_ptr is None else _bound_array(name, buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._place(name, ortvalue.numpy() if isinstance(contents(ortvalue), np.ndarray) else None)

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were bound."""
        return [OrtValue(self._results[name]) for name in self._places]

    def get_outputs_as_ortvaluevector(self) -> list[OrtValue]:
        return self.get_outputs()

    def copy_outputs_to_cpu(self) -> list[Any]:
        results = (self._results[name] for name in self._places)
        return [None if result is None else result.copy() for result in results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._places.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """The CPU has no queue of copies to wait for."""

    def synchronize_outputs(self) -> None:
        """The CPU has no queue of copies to wait for."""

    def _place(self, name: str, array: Array | None) -> None:
        _require_among(name, self._program._outputs, "output")
        self._places[name] = self._results[name] = array

    def _run(self, inputs: Tensors) -> Tensors:
        if not self._places:
            raise InputError("no output is bound; call bind_output first")
        out = {name: array for name, array in self._places.items() if array is not None}
        late = {name: out.pop(name) for name in self._overwriting(inputs, out)}
        results = self._program.run(inputs, out or None)
        for name, array in late.items():
            _require_room(name, results[name], array)
        for name, array in late.items():
            array[...] = results[name]
        self._results = {name: late.get(name, results[name]) for name in self._places}
        return self._results

    def _overwriting(self, inputs: Tensors, out: Tensors) -> list[str]:
        """The outputs that are bound to an input's memory, and so must be copied there after the run.

        A cache that is bound as both past and present is not among them: the code adds its rows in place.
        """
        arrays = {name: x for name, x in inputs.items() if isinstance(x, np.ndarray)} if out else {}
        readers: dict[int, list[str]] = {}
        for name, array in arrays.items():
            readers.setdefault(array.ctypes.data, []).append(name)
        sources = {x.output: x.input for code in self._program._all_code() for x in code.growths}
        return [
            name
            for name, array in out.items()
            if (rivals := readers.get(array.ctypes.data))
            and not (rivals == [sources.get(name)] and arrays[rivals[0]].shape == array.shape)
        ]


def _require_among(name: str, known: dict[str, Any], what: str) -> None:
    if name not in known:
        raise InputError(f"unknown {what} {name!r}; the model has {list(known)}")


def _bound_array(name: str, address: int, element_type: Any, shape: Sequence[int] | None) -> Array:
    try:
        return array_at(address, dtype_of(element_type), shape)
    except InputError as error:
        raise InputError(f"cannot bind {name!r}: {error}") from None


def _require_room(name: str, result: Any, array: Array) -> None:
    is_alike = isinstance(result, np.ndarray) and (result.dtype, result.shape) == (array.dtype, array.shape)
    if not (is_alike and array.flags.writeable):
        bound = type_of(array)
        raise InputError(f"output {name!r} is {type_of(result)}, and cannot be written to the bound {bound}")
