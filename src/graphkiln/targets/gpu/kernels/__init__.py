"""The kernels, a file to a family. Importing one registers its lowerings."""

from graphkiln.targets.gpu.kernels import (
    attention,
    cache,
    narrow_weights,
    ordering,
    recurrence,
    roi_align,
    scatter,
    suppression,
    windows,
)

__all__ = [
    "attention",
    "cache",
    "narrow_weights",
    "ordering",
    "recurrence",
    "roi_align",
    "scatter",
    "suppression",
    "windows",
]
