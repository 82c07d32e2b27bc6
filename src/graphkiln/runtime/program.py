"""A compiled model, with the variants that unusual inputs have called for."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from graphkiln.errors import GraphkilnError, GuardFailed, InputError
from graphkiln.runtime.inputs import conflict, conform
from graphkiln.signature import Spec

if TYPE_CHECKING:
    from graphkiln.runtime.profile import Profile

MAX_VARIANTS = 16

Tensors = dict[str, Any]


class Executable:
    """What a target makes of one graph."""

    inputs: dict[str, Spec]
    outputs: dict[str, Spec]
    fallbacks: tuple[str, ...] = ()

    def run(self, inputs: Tensors) -> Tensors:
        """Takes conformed inputs that match `self.inputs`. Raises `GuardFailed` if a variant is needed."""
        raise NotImplementedError

    def profile(self, inputs: Tensors, runs: int) -> Profile:
        raise GraphkilnError(
            f"only compiled code has a profile, and NumPy interprets {sorted(self.fallbacks)}"
        )

    def attempt(self, inputs: Any) -> Tensors | None:
        """A short cut for unchecked inputs, which gives None unless they are exactly right."""
        return None


class Program:
    """A compiled model. `run` may be called from several threads at once."""

    def __init__(
        self,
        inputs: Mapping[str, Spec],
        outputs: Mapping[str, Spec],
        usual: Executable | None,
        compile_variant: Callable[[Tensors], Executable],
    ) -> None:
        self._inputs, self._outputs = dict(inputs), dict(outputs)
        self._usual = usual
        self._variants: list[Executable] = []
        self._compile_variant = compile_variant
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

    def run(self, inputs: Mapping[str, Any]) -> Tensors:
        """Compute the outputs, as fresh arrays in the model's order."""
        return self._attempt(inputs) or self._dispatch(inputs, lambda code, arrays: code.run(arrays))

    def profile(self, inputs: Mapping[str, Any], runs: int = 10) -> Profile:
        """Each kernel's mean time over some runs, with its ONNX nodes and its share of the peak."""
        if runs < 1:
            raise GraphkilnError(f"a profile needs at least one run, not {runs}")
        return self._dispatch(inputs, lambda code, arrays: code.profile(arrays, runs))

    def _all_code(self) -> list[Executable]:
        return [self._usual, *self._variants] if self._usual else self._variants

    def _dispatch(self, given: Mapping[str, Any], call: Callable[[Executable, Tensors], Any]) -> Any:
        inputs = conform(self._inputs, given)
        reasons = []
        for code in self._all_code():
            try:
                if (reason := conflict(code.inputs, inputs)) is None:
                    return call(code, inputs)
            except GuardFailed as failure:
                reason = str(failure)
            reasons.append(reason)
        try:
            code = self._new_variant(inputs, reasons[0] if reasons else "the code depends on the inputs")
            return call(code, inputs)
        except GraphkilnError as error:
            if mismatch := conflict({name: self._inputs[name] for name in inputs}, inputs):
                raise InputError(f"{mismatch} ({error})") from None
            raise

    def _new_variant(self, inputs: Tensors, reason: str) -> Executable:
        import logging  # slow to import, and a cached start has no other use for it

        logging.getLogger("graphkiln").info("compiling a variant: %s", reason)
        code = self._compile_variant(inputs)
        self._variants = [code, *self._variants][:MAX_VARIANTS]
        return code

    def __repr__(self) -> str:
        return f"<Program {self.inputs} -> {self.outputs}>"
