"""The `com.microsoft` domain: what exporters, and ONNX Runtime's optimiser and quantiser, write.

Its operators are spelled as the standard ones, so that they get the same kernels.
"""

from functools import partial
from typing import Literal, TypeAlias

from graphkiln.frontends.onnx.registry import importer

microsoft = partial(importer, domain="com.microsoft")

Flag: TypeAlias = Literal[0, 1]
