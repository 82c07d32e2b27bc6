"""The IR's operators, a file to a family, and the builder that composes them."""

from graphkiln.ops.assembly import Concat, Pad
from graphkiln.ops.attention import Attention, attend
from graphkiln.ops.builder import Builder
from graphkiln.ops.composite import Composite
from graphkiln.ops.control import If, Loop
from graphkiln.ops.detection import NonMaxSuppression, RoiAlign
from graphkiln.ops.elementwise import Bitcast, Cast, Elementwise, Iota
from graphkiln.ops.entropy import Entropy
from graphkiln.ops.functions import FUNCTIONS
from graphkiln.ops.indexing import Gather, Scatter
from graphkiln.ops.matmul import MatMul
from graphkiln.ops.normalisation import Normalize, Softmax
from graphkiln.ops.recurrence import Recurrence, recur
from graphkiln.ops.reductions import Cumulative, Reduce, Sort
from graphkiln.ops.selection import NonZero
from graphkiln.ops.transposed_convolution import ConvTranspose
from graphkiln.ops.trees import Forest, TreeEnsemble
from graphkiln.ops.views import Broadcast, Reshape, Slice, Transpose, View
from graphkiln.ops.windows import Conv, Pool, Window

__all__ = [
    "FUNCTIONS", "Attention", "Bitcast", "Broadcast", "Builder", "Cast", "Composite", "Concat", "Conv",
    "ConvTranspose", "Cumulative", "Elementwise", "Entropy", "Forest", "Gather", "If", "Iota", "Loop",
    "MatMul", "NonMaxSuppression", "NonZero", "Normalize", "Pad", "Pool", "Recurrence", "Reduce", "Reshape",
    "RoiAlign", "Scatter", "Slice", "Softmax", "Sort", "Transpose", "TreeEnsemble", "View", "Window",
    "attend", "recur",
]  # fmt: skip
