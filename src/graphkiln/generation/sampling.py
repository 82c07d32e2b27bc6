"""Picks a token from a row of logits."""

from __future__ import annotations

import sys

import numpy as np

from graphkiln.errors import InputError
from graphkiln.runtime.elements import Array

_INTEGER = int, np.integer
_NUMBER = int, np.integer, float, np.floating
_FIRST_CANDIDATES = 256  # they nearly always hold `top_p`, and sorting a whole vocabulary takes milliseconds


class Sampler:
    def __init__(self, temperature: float, top_k: int | None, top_p: float | None, seed: int | None) -> None:
        if not (isinstance(temperature, _NUMBER) and 0 <= temperature <= sys.float_info.max):
            raise InputError(f"temperature must be a number that is at least 0, not {temperature!r}")
        if top_k is not None and not (isinstance(top_k, _INTEGER) and top_k > 0):
            raise InputError(f"top_k must be a positive integer or None, not {top_k!r}")
        if top_p is not None and not (isinstance(top_p, _NUMBER) and 0 < top_p <= 1):
            raise InputError(f"top_p must be above 0 and at most 1, or None, not {top_p!r}")
        if seed is not None and not (isinstance(seed, _INTEGER) and seed >= 0):
            raise InputError(f"seed must be an integer that is at least 0, or None, not {seed!r}")
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._random = np.random.default_rng(seed) if temperature else None

    def __call__(self, logits: Array) -> int:
        best = int(logits.argmax())
        if self._random is None or not np.isfinite(logits[best]):
            return best
        tokens = _largest(logits, self._top_k) if self._top_k else np.arange(len(logits))
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens].astype(np.float64) - float(logits[best])) / self._temperature)
        if self._top_p is not None and self._top_p < 1:
            kept = _nucleus(weights, self._top_p * weights.sum())
            tokens, weights = tokens[kept], weights[kept]
        totals = weights.cumsum()
        return int(tokens[totals.searchsorted(self._random.random() * totals[-1], "right")])


def _largest(values: Array, count: int) -> Array:
    """Their positions, from the very largest down."""
    found = np.argpartition(-values, min(count, len(values)) - 1)[:count]
    return found[np.argsort(-values[found], kind="stable")]


def _nucleus(weights: Array, total: float) -> Array:
    """The positions of the fewest weights that reach `total`."""
    order = _largest(weights, _FIRST_CANDIDATES)
    if weights[order].sum() < total:
        order = _largest(weights, len(weights))
    return order[: weights[order].cumsum().searchsorted(total) + 1]
