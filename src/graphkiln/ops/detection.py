"""The two operators of object detection that do not compose from others."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from graphkiln.errors import InputError, ModelError
from graphkiln.ir import Array, DType, Op, TensorType
from graphkiln.ops.elementwise import widened
from graphkiln.ops.selection import Counted

MAX_SAMPLES = 1 << 16  # along one axis of one bin
BAD_BATCH_INDEX = "batch index {} is out of range for a batch of {}"
BAD_BOX = f"box {{}} is not finite, or needs over {MAX_SAMPLES} samples across a bin"


@dataclass(frozen=True)
class RoiAlign(Op):
    """`RoiAlign(x, boxes, images)` cuts box `r` of `x[images[r]]` into bins, and pools samples of each.

    `x` is `[batch, channels, height, width]`. A box is `(top, left, height, width)` in pixels, of type
    `x.dtype.wide`. Along an axis, a bin is `step = extent / bins` wide, and has `n` samples: `samples`,
    or `max(ceil(step), 0)` if that is 0, which stops the run unless `step <= MAX_SAMPLES`. Sample `k` of
    bin `b` is at `start + b * step + (k + 0.5) * step / n`.

    A sample that is not within `[-1, size]` on both axes is 0. Any other is clamped to `[0, size - 1]`,
    and has four corners, each a pixel times its bilinear weight. "avg" divides the sum of all corners by
    the number of samples, and "max" takes the largest corner. A bin with no samples is 0.
    """

    mode: Literal["avg", "max"]
    bins: tuple[int, int]
    samples: int

    def infer(self, x: TensorType, boxes: TensorType, images: TensorType) -> TensorType:
        if x.rank != 4 or not x.dtype.is_float or images.rank != 1 or images.dtype is not DType.INT64:
            raise ModelError(f"cannot pool regions of {x} with the batch indices {images}")
        if boxes != TensorType(x.dtype.wide, (*images.shape, 4)):
            raise ModelError(f"the boxes {boxes} do not suit {x} and the batch indices {images}")
        return TensorType(x.dtype, (images.shape[0], x.shape[1], *self.bins))

    def evaluate(self, x: Array, boxes: Array, images: Array) -> Array:
        x = widened(x)
        result = np.zeros((len(boxes), x.shape[1], *self.bins), x.dtype)
        for index, ((top, left, height, width), image) in enumerate(zip(boxes, images, strict=True)):
            if not 0 <= image < len(x):
                raise InputError(BAD_BATCH_INDEX.format(image, len(x)))
            steps = height / self.bins[0], width / self.bins[1]
            if not self.samples and not all(step <= MAX_SAMPLES for step in steps):
                raise InputError(BAD_BOX.format(index))
            # Weights are not negative, so both modes can pool one axis at a time.
            strips = self._pool_rows(x[image], top, steps[0], self.bins[0])
            result[index] = self._pool_rows(strips, left, steps[1], self.bins[1])
        return result

    def _pool_rows(self, x: Array, start: Array, step: Array, bins: int) -> Array:
        """`[channels, rows, columns]` to `[channels, columns, bins]`."""
        channels, size, columns = x.shape
        pooled = np.zeros((channels, columns, bins), x.dtype)
        count = self.samples or int(np.ceil(step).clip(0))
        for index in range(bins if count and size else 0):
            at = start + index * step + (np.arange(count, dtype=x.dtype) + 0.5) * step / count
            at = np.clip(at[(at >= -1) & (at <= size)], 0, size - 1)
            low = at.astype(np.int64)
            part = (at - np.floor(at))[:, None]
            corners = np.concatenate([x[:, low] * (1 - part), x[:, np.minimum(low + 1, size - 1)] * part], 1)
            if self.mode == "avg":
                pooled[..., index] = corners.sum(1) / count
            else:
                pooled[..., index] = corners.max(1, initial=-np.inf if len(at) == count else 0)
        return pooled


@dataclass(frozen=True)
class NonMaxSuppression(Counted):
    """`NonMaxSuppression(boxes, scores, limit, overlap, floor)` gives rows of `(batch, class, box)`.

    `boxes` is `[batch, boxes, 4]`, each a low corner and then a high one; `scores` is `[batch, classes,
    boxes]`. The rest are scalars. `limit` is an int64, and all others are float32.

    For each batch and class in turn, boxes are tried from the best score down, and the first of equals
    first, until `limit` are kept. One is passed over if its score is NaN or `<= floor` (so a NaN `floor`
    sets none), or if `shared / (area + area - shared) > overlap` for a kept box, where `shared` is the area
    of their intersection, with each side at least 0. A ratio that is NaN suppresses nothing.
    """

    def infer(self, boxes: TensorType, scores: TensorType, *scalars: TensorType) -> TensorType:
        if scores.rank != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
            raise ModelError(f"the boxes {boxes} and the scores {scores} do not agree")
        expected = [TensorType(dtype, ()) for dtype in (DType.INT64, DType.FLOAT32, DType.FLOAT32)]
        if {boxes.dtype, scores.dtype} != {DType.FLOAT32} or list(scalars) != expected:
            raise ModelError("boxes, scores and thresholds must be float32, and the limit int64")
        return TensorType(DType.INT64, (self.count, 3))

    def evaluate(self, boxes: Array, scores: Array, limit: Array, overlap: Array, floor: Array) -> Array:
        rows = []
        for batch, category in np.ndindex(scores.shape[:2]):
            low, high, score = boxes[batch, :, :2], boxes[batch, :, 2:], scores[batch, category]
            areas = (high - low).prod(1)
            waiting = np.flatnonzero(~(np.isnan(score) | (score <= floor)))
            waiting = waiting[np.argsort(-score[waiting], kind="stable")]
            for _ in range(int(limit)):
                if not waiting.size:
                    break
                best, rest = waiting[0], waiting[1:]
                rows.append((batch, category, best))
                sides = np.minimum(high[rest], high[best]) - np.maximum(low[rest], low[best])
                shared = np.maximum(sides, 0).prod(1)
                waiting = rest[~(shared / (areas[rest] + areas[best] - shared) > overlap)]
        return np.array(rows, np.int64).reshape(-1, 3)
