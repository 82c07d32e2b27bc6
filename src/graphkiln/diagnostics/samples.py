"""Makes up inputs that a model accepts, going by the names that exporters give to inputs and axes."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from graphkiln.compilation.recipe import source_of
from graphkiln.errors import InputError, ModelError
from graphkiln.runtime.inputs import conform
from graphkiln.runtime.program import Program, Tensors
from graphkiln.signature import Spec

_LENGTH, _IMAGE_SIDE, _CHANNELS = 32, 224, 3
_INDEX_LIMITS = (1000, 100, 10, 2, 1)  # integers are usually indices, into tables of unknown size
_FRAME_LENGTHS = (_LENGTH, 1, 64, 128, 256, 512, 1024, 2048, 4096)  # streams come in powers of two
_SAMPLE_RATE = 16000  # what nearly all models of speech take
_MAX_ELEMENTS = 1 << 31


class Wishes(NamedTuple):
    """What the user has said about generated inputs."""

    axes: Mapping[str, int]
    batch: int
    fills: Mapping[str, int]
    seed: int


def suitable_inputs(program: Program, given: Tensors, wishes: Wishes) -> Tensors:
    """`given` and generated values for the other inputs: the first guess that the program can run."""
    specs = program.inputs
    named_axes = {axis for spec in specs.values() for axis in spec.shape or () if isinstance(axis, str)}
    for kind, asked, offered in (("axis", wishes.axes, named_axes), ("input", wishes.fills, specs)):
        if unknown := [name for name in asked if name not in offered]:
            raise InputError(f"the model has no {kind} {unknown[0]!r}; it has {sorted(offered)}")
    missing = {name: spec for name, spec in specs.items() if name not in given and spec.required}
    if not missing:
        return given

    def generated(sizes: Mapping[str, int], limit: int = 1) -> Tensors:
        random = np.random.default_rng(wishes.seed)
        return given | {
            name: _generate(name, spec, sizes, limit, wishes.fills.get(name), random)
            for name, spec in missing.items()
        }

    known, refusals = dict(wishes.axes), []
    for name in given.keys() & specs.keys():
        axes = zip(specs[name].shape or (), np.shape(given[name]), strict=False)
        known |= {axis: size for axis, size in axes if isinstance(axis, str)}
    guesses = [*_guess_sizes(specs, known, wishes.batch)]
    # --batch is kept to. Without it, a batch of 1 is the last size to change.
    open_axes = sorted(
        (x for x in guesses[-1] if x not in known), key=lambda x: guesses[-1][x] == wishes.batch
    )
    free = [x for x in open_axes if wishes.batch == 1 or guesses[-1][x] != wishes.batch]
    demanded = _demanded_sizes(program, guesses[-1], free, generated)
    alike = dict.fromkeys(open_axes, _LENGTH) | known
    for sizes in chain(guesses, demanded, [alike]):
        for limit in _INDEX_LIMITS:
            inputs = generated(sizes, limit)
            try:
                program.run(inputs)
            except (InputError, ModelError) as error:  # the second, if code is compiled for these inputs
                refusals.append(error)
            else:
                return inputs
    advice = "steer them with --input, --dim, --fill0, --fill1"
    if open_axes:
        advice += f"; --dim AXIS=SIZE sets {', '.join(map(repr, open_axes))}"
    raise InputError(f"{refusals[0]} (with generated inputs: {advice})")


def _demanded_sizes(
    program: Program, guess: dict[str, int], free: list[str], generated: Callable[[dict[str, int]], Tensors]
) -> Iterator[dict[str, int]]:
    """Sizes that pass the model's own checks. It is read only if the plain guesses have been refused."""
    from graphkiln.diagnostics.size_checks import passing_sizes  # it imports the compiler

    if not free:
        return
    source = source_of(program)
    with suppress(ModelError):
        yield passing_sizes(source.lower(), guess, free)
        return
    # Its very graph depends on the sizes, as when an If tests one. So find some for which it has a graph.
    for length in _FRAME_LENGTHS:
        longer = guess | {axis: length for axis in free if guess[axis] == _LENGTH}
        with suppress(ModelError, InputError):
            yield passing_sizes(source.lower(conform(source.inputs, generated(longer))), longer, free)


def _guess_sizes(specs: Mapping[str, Spec], known: dict[str, int], batch: int) -> Iterator[dict[str, int]]:
    sizes: dict[str, int] = {}
    for spec in specs.values():
        for position, axis in enumerate(spec.shape or ()):
            if isinstance(axis, str):
                sizes.setdefault(axis, _usual_size(spec, position, axis.lower(), batch))
    totals = [axis for axis in sizes if re.search(r"total|\+", axis)]
    if past := next((axis for axis in sizes if "past" in axis and axis not in totals), None):
        # A decoder's step: one new token, and a mask over the cache and that token.
        new = [axis for axis in sizes if re.search("seq|len|token", axis) and axis not in (past, *totals)]
        step = sizes | dict.fromkeys(new, 1) | known
        yield step | dict.fromkeys(totals, step[past] + (step[new[0]] if new else 1)) | known
    yield sizes | known


def _usual_size(spec: Spec, position: int, axis: str, batch: int) -> int:
    if "batch" in axis or (position == 0 and not re.search("seq|time|step|len", axis)):
        return batch
    if "channel" in axis:
        return _CHANNELS
    shape = spec.shape or ()
    is_image = len(shape) == 4 and "float" in spec.type_name and {shape[1], shape[3]} & {1, _CHANNELS}
    return _IMAGE_SIDE if is_image or axis in ("height", "width") else _LENGTH


def _generate(
    name: str, spec: Spec, sizes: Mapping[str, int], limit: int, fill: int | None, random: np.random.Generator
) -> Any:
    if spec.kind != "tensor" or spec.shape is None:
        raise InputError(f"cannot generate input {name!r}, which is {spec}; use --input or --shape")
    shape = tuple(sizes[axis] if isinstance(axis, str) else axis for axis in spec.shape)
    if math.prod(size or 1 for size in shape) > _MAX_ELEMENTS:
        raise InputError(f"input {name!r} would be {list(shape)}, over the limit of {_MAX_ELEMENTS} elements")
    words, dtype = name.lower(), spec.dtype
    if dtype.kind == "O":
        return random.choice(["red", "green", "blue"], shape).astype(object)
    if fill is not None or "mask" in words or dtype.kind == "b":
        return np.full(shape, 1 if fill is None else fill, dtype)
    if "int" not in dtype.name:
        return np.asarray(random.random(shape)).astype(dtype)
    if re.fullmatch(r"sr|sampl(e|ing)_?rate", words) and dtype.itemsize > 1:
        return np.full(shape, _SAMPLE_RATE, dtype)
    if re.search("type|segment", words):
        return np.zeros(shape, dtype)
    if "position" in words and shape:
        return np.broadcast_to(np.arange(shape[-1]) % limit, shape).astype(dtype)
    if re.search(r"(^|_)(len|lens|length|lengths)$", words):
        return np.full(shape, min(limit, max(sizes.values(), default=1)), dtype)
    return np.asarray(random.integers(0, limit, shape)).astype(dtype)
