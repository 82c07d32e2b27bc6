"""Tells from a compiled decoder's names and shapes what to give it at each step."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from pathlib import Path

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.generation import names
from graphkiln.runtime.elements import Array
from graphkiln.runtime.program import Program, Tensors
from graphkiln.signature import Spec

# The kernels are at full speed with this many rows, and a layer's activations still stay in the cache.
_PIECE = 512

_Maker = Callable[[Sequence[int], int, Spec], Array]  # from the new tokens and the number before them


def _tokens(new: Sequence[int], seen: int, spec: Spec) -> Array:
    return np.array([new], spec.dtype)


def _mask(new: Sequence[int], seen: int, spec: Spec) -> Array:
    return np.ones((1, seen + len(new)), spec.dtype)


def _positions(new: Sequence[int], seen: int, spec: Spec) -> Array:
    """Models that also read images have a row for time, height and width, which are alike for text."""
    outer = [size if isinstance(size, int) else 1 for size in (spec.shape or (1, 1))[:-1]]
    return np.full((*outer, len(new)), np.arange(seen, seen + len(new)), spec.dtype)


def _one(new: Sequence[int], seen: int, spec: Spec) -> Array:
    return np.ones([1] * len(spec.shape or ()), spec.dtype)


_MAKERS: dict[str, _Maker] = {
    **dict.fromkeys(names.TOKENS, _tokens),
    **dict.fromkeys(["attention_mask", "decoder_attention_mask"], _mask),
    **dict.fromkeys(["position_ids", "cache_position"], _positions),
    **dict.fromkeys(["logits_to_keep", "num_logits_to_keep"], _one),
}


class Step:
    def __init__(self, program: Program, path: Path) -> None:
        self.program, self.path = program, path
        inputs, outputs = program.inputs, program.outputs
        self.logits = names.logits_output(outputs) or ""
        self.feedback = names.feedback_between(inputs.keys() - _MAKERS.keys(), outputs)
        self._made = [(name, _MAKERS[name], spec) for name, spec in inputs.items() if name in _MAKERS]
        self.others = [name for name in inputs if name not in _MAKERS and name not in self.feedback]
        length = (inputs[names.tokens_input(inputs) or ""].shape or [""])[-1]
        if isinstance(length, int) and length != 1:
            raise ModelError(f"{path} is fixed to {length} tokens a step; export it with that axis open")
        self.piece = 1 if length == 1 else _PIECE

    def require_others(self, available: Container[str]) -> None:
        if unknown := [name for name in self.others if name not in available]:
            cause = "no encoder is beside it" if unknown[0].startswith("encoder") else "it is not a known one"
            raise ModelError(f"{self.path} needs the input {unknown[0]!r}, and {cause}")

    def inputs(self, new: Sequence[int], seen: int) -> Tensors:
        return {name: make(new, seen, spec) for name, make, spec in self._made}

    def empty_state(self, window_rows: int | None) -> Tensors:
        """Zeros, with no rows along an axis that grows. Compiling has settled most sizes that were open."""
        inputs, outputs, state = self.program.inputs, self.program.outputs, {}
        for name, source in self.feedback.items():
            before, after = inputs[name].shape, outputs[source].shape
            if before is None or after is None or len(before) != len(after):
                raise ModelError(f"{self.path} does not declare the shape of its state {name!r}")
            shape = []
            for axis, (old, new) in enumerate(zip(before, after, strict=True)):
                if isinstance(old, int) or isinstance(new, int):
                    shape.append(int(old if isinstance(old, int) else new))
                elif axis == 0 or old != new:
                    shape.append(1 if axis == 0 else 0)
                elif window_rows:
                    shape.append(window_rows)
                else:
                    raise ModelError(f"{self.path}: no genai_config.json gives the size {old} of {name!r}")
            state[name] = np.zeros(shape, inputs[name].dtype)
        return state
