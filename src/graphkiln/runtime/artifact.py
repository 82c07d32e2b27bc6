"""All that the cpu target produces for one graph."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from graphkiln.runtime.image import Image
from graphkiln.signature import Spec


class Message(NamedTuple):
    """An error that the code can report."""

    where: str  # may hold names from the model, so it is never a format string
    template: str
    is_guard: bool


class KernelInfo(NamedTuple):
    kind: str
    nodes: tuple[str, ...]
    parts: int = 0  # how many of the kernels just before it run inside it


class Growing(NamedTuple):
    """An output that is an input with rows added along an axis."""

    input: str
    output: str
    axis: int


class Artifact(NamedTuple):
    program: Image
    support: Image  # the thread pool and the bridge from Python, of which a process loads one copy
    weights: np.ndarray[Any, np.dtype[np.uint8]]
    weights_digest: str
    constants: list[tuple[int, int]]  # the offset and size of each large one in `weights`
    lender: Artifact | None  # earlier code for the same model, whose `weights` this reads too
    inputs: dict[str, Spec]
    outputs: dict[str, Spec]
    late_blocks: list[int]  # `Port.BLOCK` of each output
    context_words: int
    messages: list[Message]
    kernels: list[KernelInfo]
    growths: list[Growing]
