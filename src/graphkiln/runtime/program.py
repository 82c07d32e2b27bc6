"""A compiled model, with the variants that unusual inputs have called for."""

from __future__ import annotations

import _thread
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from graphkiln.errors import GraphkilnError, GuardFailed, InputError
from graphkiln.runtime import system
from graphkiln.runtime.artifact import Growing
from graphkiln.runtime.device_tensors import to_numpy
from graphkiln.runtime.inputs import check_destinations, conflict, conform, describe
from graphkiln.runtime.stream import Stream
from graphkiln.signature import Spec

if TYPE_CHECKING:
    from graphkiln.runtime.profile import Profile

MAX_VARIANTS = 16

Tensors = dict[str, Any]

# A fork waits for it, or the child would inherit the compiler's locks with no thread to release them.
_compiling = _thread.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )


class Executable:
    """What a target makes of one graph."""

    inputs: dict[str, Spec]
    outputs: dict[str, Spec]
    fallbacks: tuple[str, ...] = ()
    growths: Sequence[Growing] = ()

    def run(self, inputs: Tensors) -> Tensors:
        """Takes conformed inputs that match `self.inputs`. Raises `GuardFailed` if a variant is needed."""
        raise NotImplementedError

    def run_into(self, inputs: Tensors, out: Tensors) -> Tensors:
        """As `run`, but a result may be computed straight into the array of that name in `out`."""
        return self.run(inputs)

    def run_in_place(self, inputs: Tensors, room: int, out: Tensors | None = None) -> Tensors | int | None:
        """Each of `growths` is written to its input, which is the first rows of an array with `room` of them.

        With a room of 0 the inputs are dense. Gives the rows that are needed if they are too few, and None
        for any other failure.
        """
        return None

    def profile(self, inputs: Tensors, runs: int) -> Profile:
        raise GraphkilnError(
            f"only compiled code has a profile, and NumPy interprets {sorted(self.fallbacks)}"
        )

    def release_memory(self) -> None:
        """Frees what it keeps from one run to the next. Other threads may be running it."""

    def attempt(self, inputs: Any) -> Tensors | bytes | None:
        """A short cut for unchecked inputs, which gives None unless they are exactly right.

        A run that fails gives a record for `error_from`.
        """
        return None

    def error_from(self, record: bytes) -> InputError:
        raise NotImplementedError


class Keeper(Protocol):
    """Knows a program's source, and so can store it."""

    def stored_variants(self) -> Iterator[Executable]:
        """Those that were compiled earlier, by any process."""

    def save(self, program: Program, path: str | os.PathLike[str]) -> None: ...

    def pickled(self, program: Program) -> tuple[Any, ...]: ...


class Program:
    """A compiled model. `run` may be called from several threads at once."""

    def __init__(
        self,
        inputs: Mapping[str, Spec],
        outputs: Mapping[str, Spec],
        usual: Executable | None,
        compile_variant: Callable[[Tensors], Executable],
        keeper: Keeper | None = None,
        *,
        on_device: bool = False,
    ) -> None:
        self._inputs, self._outputs = dict(inputs), dict(outputs)
        self._usual, self._on_device = usual, on_device
        self._variants: list[Executable] = []
        self._compile_variant, self._keeper = compile_variant, keeper
        self._attempt = (usual or Executable()).attempt

    @property
    def inputs(self) -> dict[str, Spec]:
        """The element type and shape of each input that must be given."""
        return {name: spec for name, spec in self._inputs.items() if spec.required or spec.kind != "tensor"}

    @property
    def outputs(self) -> dict[str, Spec]:
        return dict(self._outputs)

    @property
    def fallbacks(self) -> list[str]:
        """The operators that NumPy interprets. Empty when everything is compiled."""
        return sorted({name for code in self._all_code() for name in code.fallbacks})

    def run(self, inputs: Mapping[str, Any], out: Mapping[str, Any] | None = None) -> Tensors:
        """Compute the outputs, in the model's order. They are fresh arrays, unless given in `out`."""
        if out is not None:
            return self._dispatch(inputs, partial(_run_into, out))
        result = self._attempt(inputs)
        if type(result) is dict:
            return result
        return self._dispatch(inputs, partial(self._run_unless_failed, result))

    def with_feedback(self, feedback: Mapping[str, str]) -> Callable[[Mapping[str, Any]], Tensors]:
        """A function like `run` that carries state, uncopied, from each call to the next.

        `feedback` maps an input to the output that gives its next value. The first call must give these
        inputs; a later one may, to reset them. State that only grows, such as a decoder's cache, is
        appended to in place.
        """
        return Stream(self, feedback)

    def release_memory(self) -> None:
        """Free the working memory, which grows to fit the largest input. Runs in progress keep theirs."""
        for code in self._all_code():
            code.release_memory()
        system.return_free_memory()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the code, the weights and the source as one `.kiln` file, for `graphkiln.load`."""
        self._require_keeper().save(self, path)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._require_keeper().pickled(self)

    def profile(self, inputs: Mapping[str, Any], runs: int = 10) -> Profile:
        """Each kernel's mean time over some runs, with its ONNX nodes and its share of the peak."""
        if not (hasattr(runs, "__index__") and runs > 0):
            raise GraphkilnError(f"a profile needs at least one run, and a whole number, not {runs!r}")
        return self._dispatch(inputs, lambda code, arrays: code.profile(arrays, runs))

    def _require_keeper(self) -> Keeper:
        if self._keeper is None:
            raise GraphkilnError("this program was built from no model or profile, so it cannot be stored")
        return self._keeper

    def _all_code(self) -> list[Executable]:
        return [self._usual, *self._variants] if self._usual else self._variants

    def _run_unless_failed(self, record: Any, code: Executable, inputs: Tensors) -> Tensors:
        """`record` is what the usual code has just given for these inputs, if it ran."""
        if record and code is self._usual:
            raise code.error_from(record)
        return code.run(inputs)

    def _dispatch(self, given: Mapping[str, Any], call: Callable[[Executable, Tensors], Any]) -> Any:
        inputs = conform(self._inputs, given, on_device=self._on_device)
        try:
            return self._with_fitting_code(inputs, call)
        except GraphkilnError as error:
            if mismatch := conflict({name: self._inputs[name] for name in inputs}, inputs):
                raise InputError(f"{mismatch} ({error})") from None
            if isinstance(error, InputError) and (given_tensors := describe(self._inputs, inputs)):
                raise InputError(f"{error}, given {given_tensors}") from None
            raise

    def _with_fitting_code(self, inputs: Tensors, call: Callable[[Executable, Tensors], Any]) -> Any:
        while True:
            tried, reasons = self._all_code(), []
            for code in tried:
                try:
                    if (reason := conflict(code.inputs, inputs)) is None:
                        return call(code, inputs)
                except GuardFailed as failure:
                    reason = str(failure)
                reasons.append(reason)
            for code in self._keeper.stored_variants() if self._keeper else ():
                with suppress(GuardFailed):
                    if conflict(code.inputs, inputs) is None:
                        result = call(code, inputs)
                        self._keep_variant(code)
                        return result
            inform = _informer()
            with _compiling:
                if self._all_code() != tried:
                    continue  # another thread has just made a variant, which may fit
                inform("compiling a variant: %s", reasons[0] if reasons else "the code depends on the inputs")
                code = self._compile_variant({name: to_numpy(value) for name, value in inputs.items()})
                self._keep_variant(code)
            return call(code, inputs)

    def _keep_variant(self, code: Executable) -> None:
        self._variants = [code, *self._variants][:MAX_VARIANTS]

    def __repr__(self) -> str:
        return f"<Program {self.inputs} -> {self.outputs}>"


def _informer() -> Callable[..., None]:
    """Takes logging's lock now, not under `_compiling`: a fork may hold the one and wait for the other."""
    import logging  # slow to import, and a cached start has no other use for it

    logger = logging.getLogger("graphkiln")
    return logger.info if logger.isEnabledFor(logging.INFO) else lambda *_: None


def _run_into(out: Mapping[str, Any], code: Executable, inputs: Tensors) -> Tensors:
    sources = {x.output: x.input for x in code.growths}
    shared = check_destinations(code.outputs, out, inputs, sources)
    apart = {name: array for name, array in out.items() if name not in shared}
    results = code.run_in_place(inputs, 0, apart) if sources and sources.keys() <= shared.keys() else None
    if isinstance(results, dict):
        results |= {name: shared[name] for name in sources}
    else:
        results = code.run_into(inputs, apart)
    for name, array in out.items():
        if (shape := results[name].shape) != array.shape:
            raise InputError(f"`out` gives shape {list(array.shape)} for {name!r}, which is {list(shape)}")
    for name, array in out.items():
        if results[name] is not array:
            array[...] = to_numpy(results[name])
    return results | dict(out)
