"""What a name in a random model stands for: its contents in each run, and how far they may be off."""

from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
from onnx import helper

from tests.onnx_models import tensor


class Mark(IntEnum):
    """What wild numbers did to an element."""

    UNTOUCHED = 0
    REACHED = 1
    UNKNOWN = 2  # it overflowed, or could have, so correct implementations may give anything


@dataclass
class Wild:
    """A tensor in one more run, which is the first again but for a few wild numbers in its inputs."""

    array: np.ndarray
    marks: np.ndarray
    error: float  # of the elements that were reached


@dataclass(eq=False)
class Value:
    arrays: list  # one for each run
    error: float = 0  # how far rounding may move an element
    wild: Wild | None = None
    name: str = ""
    is_constant: bool = False
    is_open: bool = False  # whether its sizes are left undeclared, even those that never change

    @property
    def is_exact(self):
        return self.error == 0

    @property
    def is_filled(self):
        return all(x.size for x in self.arrays)

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def shape(self):
        """An axis that differs between the runs is named after its sizes. None if the rank differs."""
        if any(x.ndim != self.rank for x in self.arrays):
            return None
        axes = zip(*(x.shape for x in self.arrays), strict=True)
        return [sizes[0] if len(set(sizes)) == 1 else "n" + "_".join(map(str, sizes)) for sizes in axes]

    @property
    def type(self):
        return tensor(self.dtype, [None] * self.rank if self.is_open else self.shape)

    @property
    def in_wild_run(self):
        return self.wild or Wild(self.arrays[0], np.zeros(self.arrays[0].shape, np.int8), 0)

    def in_run(self, run):
        return replace(self, arrays=[self.arrays[run]], wild=None if run else self.wild)


@dataclass(eq=False)
class Container:
    """In each run, a sequence is a list of that run's values, and an optional is a tuple of one or none."""

    runs: list
    name: str = ""
    is_constant = False

    @property
    def items(self):
        return [item for items in self.runs for item in items]

    @property
    def type(self):
        if isinstance(self.runs[0], list):
            return helper.make_sequence_type_proto(tensor(self.items[0].dtype, [None] * self.items[0].rank))
        return helper.make_optional_type_proto(tensor(self.items[0].dtype, [None] * self.items[0].rank))

    def in_run(self, run):
        return self.runs[run]


def joined(runs):
    """The opposite of `in_run`."""
    if not isinstance(runs[0], Value):
        return Container(list(runs))
    return Value([x.arrays[0] for x in runs], max(x.error for x in runs), runs[0].wild)


def rearranged(function, *values):
    """What a function of arrays that only moves elements makes of these values of one run."""
    result = Value([np.asarray(function(*(x.arrays[0] for x in values)))], max(x.error for x in values))
    if any(x.wild for x in values):
        wilds = [x.in_wild_run for x in values]
        array, marks = function(*(x.array for x in wilds)), function(*(x.marks for x in wilds))
        result.wild = Wild(np.asarray(array), np.asarray(marks), max(x.error for x in wilds))
    return result


def as_fed(x, is_wild):
    """What a program takes or gives for a value of one run."""
    if isinstance(x, Value):
        return x.in_wild_run.array if is_wild else x.arrays[0]
    items = [as_fed(item, is_wild) for item in x]
    return items if isinstance(x, list) else next(iter(items), None)
