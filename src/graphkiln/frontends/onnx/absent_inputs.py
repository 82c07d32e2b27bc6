"""Exporters stand an empty vector in for an optional input, and only a run may show that it is empty."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from graphkiln.errors import ModelError, NeedsExample
from graphkiln.ir import TensorType, Value, dims
from graphkiln.ops import Builder


def with_emptiness_decided(
    g: Builder, importing: Callable[..., Any], inputs: Sequence[Value | None], optional: Collection[int]
) -> Any:
    """`importing(inputs)`, with each optional vector guarded either to have elements or to have none.

    The usual code is for the first choice that makes sense: none of them is empty, one is, or all are.
    An empty one is first handed over as it is, and then left out.
    """
    unsure = _possibly_empty(inputs, optional)
    if not unsure:
        return importing(inputs)
    errors = []
    choices = dict.fromkeys([(), *((position,) for position in unsure), tuple(unsure)])
    for usually_empty, omits in itertools.product(choices, (False, True)):
        try:
            with g.tentatively():
                decided = list(inputs)
                for position, x in unsure.items():
                    if g.assume(dims.equal(x.shape[0], 0), int(position in usually_empty)):
                        decided[position] = None if omits else g.with_shape(x, (0,))
                return importing(decided)
        except NeedsExample:
            raise
        except ModelError as error:
            errors.append(error)
    raise errors[0]


def _possibly_empty(inputs: Sequence[Value | None], optional: Collection[int]) -> dict[int, Value]:
    """Leaves out the first input, and a vector as long as an axis of the data, such as the batch."""
    tensors = {position: x for position, x in enumerate(inputs) if x and isinstance(x.type, TensorType)}
    vectors = {i: x for i, x in tensors.items() if i and i in optional and x.rank == 1}
    data_sizes = {size for i, x in tensors.items() if i not in vectors for size in x.shape}
    return {
        i: x for i, x in vectors.items() if dims.bounds(x.shape[0])[0] <= 0 and x.shape[0] not in data_sizes
    }
