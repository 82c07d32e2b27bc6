"""A TensorFlow graph is a program: it can write files, call Python and open connections.

TensorFlow runs parts of one as it loads a SavedModel, and as it folds constants. So a graph may only compute,
and keep variables and tables.
"""

from __future__ import annotations

import re
from typing import Any

from tensorflow.python.framework import op_def_registry

from graphkiln.errors import ModelError

# Every SavedModel can save itself. These have no results, so they can be taken out.
_WRITERS = re.compile(r"Save(V2|Slices)?|MergeV2Checkpoints|PrintV2")
_HARMLESS_WITH_STATE = re.compile(
    r"Var(HandleOp|IsInitializedOp|iableV2|iableShape)|(Read|Assign|AssignAdd|AssignSub)VariableOp"
    r"|DisableCopyOnRead|DestroyResourceOp|Resource(Gather|Scatter|Apply|SparseApply|StridedSlice)\w*"
    r"|Restore(V2)?|(Mutable(Dense)?)?HashTable\w*|LookupTable\w+|InitializeTable\w*|TensorArray\w*"
    r"|StatefulPartitionedCall|If|Case|While|Assert|CheckNumerics(V2)?|Einsum"
    r"|Random\w+|TruncatedNormal|Multinomial|RngReadAndSkip|CudnnRNN(V2|V3)?"
)
# TensorFlow does not count these as having state.
_HARMFUL_WITHOUT_STATE = re.compile(
    r"\w*PyFunc\w*|\w*File(s)?|ImmutableConst|Debug\w+|Abort|\w*Rpc\w*|\w*Dataset\w*|Xla\w+|_\w+"
    r"|GenerateVocabRemapping|\w+CandidateSampler|Decode(Proto|Image)\w*|EncodeProto"
)


def screen(graph: Any) -> None:
    """Refuses a `GraphDef`, or changes it in place so that it is safe to load."""
    functions = graph.library.function
    for node in (*graph.node, *(node for function in functions for node in function.node_def)):
        if _WRITERS.fullmatch(node.op):
            controls = [name for name in node.input if name.startswith("^")]
            node.op, node.input[:] = "NoOp", controls
            node.ClearField("attr")
        elif (operator := op_def_registry.get(node.op)) and not _is_harmless(operator):
            raise ModelError(f"its node {node.name!r} is a {node.op}, which could act outside the model")


def _is_harmless(operator: Any) -> bool:
    if _HARMLESS_WITH_STATE.fullmatch(operator.name):
        return True
    return not operator.is_stateful and not _HARMFUL_WITHOUT_STATE.fullmatch(operator.name)
