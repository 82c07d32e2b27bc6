"""The kernels, a file to a family. Importing one registers its lowerings."""

from graphkiln.targets.gpu.kernels import (
    attention,
    ordering,
    recurrence,
    roi_align,
    scatter,
    suppression,
    windows,
)

__all__ = ["attention", "ordering", "recurrence", "roi_align", "scatter", "suppression", "windows"]
