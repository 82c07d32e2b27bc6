"""Decides whether two engines gave the same answers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from graphkiln.support.text import type_of


class Outcome(NamedTuple):
    largest_error: float
    problem: str | None


class Tolerance(NamedTuple):
    """A float may be off by `atol + rtol * |expected|`. By default, `atol` follows the tensor's scale.

    `rms` bounds a tensor's RMS error, as a share of its largest magnitude. It replaces the default `atol`.
    """

    atol: float | None = None
    rtol: float = 1e-3
    precision: str = "full"
    rms: float | None = None
    rounds_to_bytes: bool = False  # the model allows it

    def compare(self, actual: Mapping[str, Any], expected: Mapping[str, Any]) -> dict[str, Outcome]:
        outcomes = {}
        for name, value in expected.items():
            parts = list(self._parts(actual[name], value))
            problem = next((part.problem for part in parts if part.problem), None)
            outcomes[name] = Outcome(max((part.largest_error for part in parts), default=0.0), problem)
        return outcomes

    def problems(self, actual: Mapping[str, Any], expected: Mapping[str, Any]) -> dict[str, str]:
        return {name: x.problem for name, x in self.compare(actual, expected).items() if x.problem}

    def _parts(self, have: Any, want: Any) -> Iterator[Outcome]:
        if isinstance(want, dict) and isinstance(have, dict) and have.keys() == want.keys():
            yield self._tensors(np.array([have[key] for key in want]), np.array(list(want.values())))
        elif isinstance(want, list) and isinstance(have, list) and len(have) == len(want):
            for pair in zip(have, want, strict=True):
                yield from self._parts(*pair)
        elif isinstance(want, np.ndarray) and type_of(have) == type_of(want):
            yield self._tensors(have, want)
        elif have is not None or want is not None:
            yield Outcome(np.inf, f"is {type_of(have)}, and unlike the expected {type_of(want)}")

    def _tensors(self, have: Any, want: Any) -> Outcome:
        if "float" in want.dtype.name:
            share = 1e-2 if want.dtype.itemsize <= 2 else 5e-3 if self.precision == "fast" else 1e-3
            share = 5e-2 if self.rounds_to_bytes else share
            have, want = have.astype(np.float64), want.astype(np.float64)
            scale = np.abs(want[np.isfinite(want)]).max(initial=0)
            atol = share * scale + 1e-6 if self.atol is None else self.atol
            wrong = ~np.isclose(have, want, self.rtol, atol, equal_nan=True)
            if self.rms is not None:
                is_finite = np.isfinite(have) & np.isfinite(want)
                if (share := _rms_share(have[is_finite], want[is_finite])) > self.rms:
                    largest = float(np.abs(have[is_finite] - want[is_finite]).max())
                    return Outcome(largest, f"its RMS error is {share:.3g}, over {self.rms:g}")
                if self.atol is None:
                    wrong = wrong & ~is_finite
        else:
            wrong = np.asarray(have != want)
        is_real = want.dtype.kind not in "OUc"
        with np.errstate(all="ignore"):
            errors = np.abs(have.astype(float) - want.astype(float)) if is_real else wrong
        largest = float(np.max(errors, where=~np.isnan(errors), initial=0))
        if not wrong.any():
            return Outcome(largest, None)
        place = tuple(np.argwhere(wrong)[0].tolist())
        got, wanted = (f"{x:.6g}" if isinstance(x, float) else x for x in (have[place], want[place]))
        return Outcome(largest, f"{wrong.sum()} of {wrong.size} differ: {list(place)} is {got}, not {wanted}")


def _rms_share(have: Any, want: Any) -> float:
    scale = max(np.abs(have).max(initial=0), np.abs(want).max(initial=0))
    return float(np.sqrt(np.mean(np.square(have / scale - want / scale)))) if scale else 0.0
