"""A memory plan: where each temporary buffer of a schedule lives."""

from __future__ import annotations

from dataclasses import dataclass

from graphkiln.schedule.expressions import Buffer
from graphkiln.schedule.steps import Spread

MAX_PRIVATE_BYTES = 64 << 20  # of one buffer; they are meant to stay in a core's cache, so this is ample


@dataclass
class Storage:
    """A slot is a list of buffers that are never live together, and is as large as the largest."""

    planned: list[list[Buffer]]  # their sizes follow from the inputs' shapes, so they share one arena
    growing: list[list[Buffer]]  # allocated when they are written, and kept for the next run
    private: dict[Spread, list[Buffer]]  # each of the spread's tasks has its own, of the largest size
