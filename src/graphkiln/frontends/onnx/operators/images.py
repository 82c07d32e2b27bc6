"""ImageDecoder, through Pillow."""

from __future__ import annotations

import io
from typing import Literal

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.registry import importer
from graphkiln.ir import Array, DType, Value
from graphkiln.ops import Builder
from graphkiln.ops.opaque import OpenTensor, interpret

_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")  # those that ONNX lists


@importer("ImageDecoder")
def image_decoder(
    g: Builder, stream: Value, *, pixel_format: Literal["RGB", "BGR", "Grayscale"] = "RGB"
) -> Value:
    try:
        from PIL import Image
    except ImportError:
        raise ModelError("it needs Pillow: pip install 'graphkiln[images]'") from None
    if stream.dtype is not DType.UINT8:
        raise ModelError(f"the encoded image must be uint8, not {stream.dtype}")
    mode, channels = ("L", 1) if pixel_format == "Grayscale" else ("RGB", 3)

    def decode(encoded: Array) -> Array:
        try:
            with Image.open(io.BytesIO(encoded.tobytes()), formats=_FORMATS) as image:
                return np.atleast_3d(np.asarray(image.convert(mode)))
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
            return np.empty((0, 0, channels), np.uint8)  # ONNX's result for what cannot be decoded

    (pixels,) = interpret(g, decode, [stream], OpenTensor(DType.UINT8, (None, None, channels)))
    return pixels[..., ::-1] if pixel_format == "BGR" else pixels
