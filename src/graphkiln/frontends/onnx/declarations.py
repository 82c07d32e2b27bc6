"""The types that a model declares. They bind its inputs; for other values they are only hints."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeAlias

from graphkiln.errors import InputError, ModelError
from graphkiln.frontends.onnx.tensors import MAX_RANK, element_type
from graphkiln.ir import DType, MapType, OptionalType, SequenceType, TensorType, Type
from graphkiln.ir.dims import MAX_SIZE
from graphkiln.ir.module import spec_of
from graphkiln.signature import Spec

if TYPE_CHECKING:
    import onnx

Axis: TypeAlias = int | str | None  # a size, a name, or neither
Shapes: TypeAlias = Mapping[str, Sequence[Axis]]

# Exporters write these for "unknown", so two such axes need not be equal.
_NO_NAMES = frozenset({"", "?", "*", "-1", "none", "null", "unk", "unknown", "dynamic", "any"})


@dataclass(frozen=True)
class Declared:
    """A tensor or a map, or a sequence of them, any of which may be optional."""

    element: DType | MapType
    shape: tuple[Axis, ...] | None = None
    is_sequence: bool = False
    is_optional: bool = False

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.element, DType) and not self.is_sequence

    def type_with(self, shape: tuple[Any, ...] | None) -> Type:
        """The IR's type, given the dimensions of a tensor. A sequence's type keeps only the rank."""
        type: TensorType | SequenceType
        if self.is_sequence:
            type = SequenceType(self.element, None if shape is None else (None,) * len(shape))
        elif isinstance(self.element, MapType):
            return self.element
        else:
            type = TensorType(self.element, shape or ())
        return OptionalType(type) if self.is_optional else type

    def spec(self, name: str) -> Spec:
        spec = spec_of(self.type_with(None))
        if not self.is_tensor:
            return spec
        shape = self.shape and tuple(f"{name}[{i}]" if a is None else a for i, a in enumerate(self.shape))
        return spec._replace(shape=shape)


def read_type(type: onnx.TypeProto, name: str) -> Declared | None:
    """None if the declaration is absent, or is of a type that graphkiln has no values of."""
    match type.WhichOneof("value"):
        case "tensor_type":
            return _read_tensor_type(type.tensor_type, name)
        case "sparse_tensor_type":
            return _read_tensor_type(type.sparse_tensor_type, name)
        case "sequence_type" if inner := read_type(type.sequence_type.elem_type, name):
            return None if inner.is_sequence or inner.is_optional else replace(inner, is_sequence=True)
        case "optional_type" if inner := read_type(type.optional_type.elem_type, name):
            return replace(inner, is_optional=True) if inner.is_tensor or inner.is_sequence else None
        case "map_type" if inner := read_type(type.map_type.value_type, name):
            if isinstance(inner.element, DType) and not inner.is_sequence:
                return Declared(MapType(_element_type(type.map_type.key_type, name), inner.element))
    return None


def _read_tensor_type(
    tensor: onnx.TypeProto.Tensor | onnx.TypeProto.SparseTensor, name: str
) -> Declared | None:
    if not tensor.elem_type:
        return None
    if len(tensor.shape.dim) > MAX_RANK:
        raise ModelError(f"{name!r} has rank {len(tensor.shape.dim)}, over the limit of {MAX_RANK}")
    shape = tuple(map(_read_axis, tensor.shape.dim)) if tensor.HasField("shape") else None
    return Declared(_element_type(tensor.elem_type, name), shape)


def _element_type(code: int, name: str) -> DType:
    try:
        return element_type(code)
    except ModelError as error:
        raise ModelError(f"the type of {name!r}: {error}") from None


def _read_axis(axis: onnx.TensorShapeProto.Dimension) -> Axis:
    if axis.HasField("dim_value"):
        return axis.dim_value if 0 <= axis.dim_value <= MAX_SIZE else None
    return None if str(axis.dim_param).strip().lower() in _NO_NAMES else str(axis.dim_param)


def pin_shapes(inputs: Mapping[str, Declared], shapes: Shapes) -> dict[str, Declared]:
    """Apply a user's `shapes`. A size given for a named axis also holds where they leave that name open."""
    if not isinstance(shapes, Mapping):
        raise InputError(f"`shapes` must be a dict of input names, not a {type(shapes).__name__}")
    pinned = dict(inputs)
    by_name: dict[str, Axis] = {}
    for name, shape in shapes.items():
        if name not in inputs or not inputs[name].is_tensor:
            known = ", ".join(repr(name) for name, declared in inputs.items() if declared.is_tensor)
            raise InputError(f"`shapes` names {name!r}, but the model's input tensors are {known}")
        pairs = _pair_axes(name, inputs[name], shape)
        by_name |= {old: new for old, new in pairs if isinstance(old, str)}
        pinned[name] = replace(inputs[name], shape=tuple(new for _, new in pairs))
    for name, declared in inputs.items():
        if name not in shapes and declared.shape:
            axes = (by_name.get(axis, axis) if isinstance(axis, str) else axis for axis in declared.shape)
            pinned[name] = replace(declared, shape=tuple(axes))
    return pinned


def _pair_axes(name: str, declared: Declared, shape: Sequence[Axis]) -> list[tuple[Axis, Axis]]:
    """Each axis as declared and as pinned."""
    refusal = InputError(f"`shapes` gives {shape!r} for input {name!r}, which is {declared.spec(name)}")
    if isinstance(shape, str) or not isinstance(shape, Sequence) or len(shape) > MAX_RANK:
        raise refusal
    axes = (None,) * len(shape) if declared.shape is None else declared.shape
    if len(axes) != len(shape):
        raise refusal
    pairs: list[tuple[Axis, Axis]] = []
    for old, new in zip(axes, shape, strict=True):
        is_fixed = isinstance(old, int)
        if new is None or new == -1:
            pairs.append((old, old))
        elif isinstance(new, str):
            pairs.append((old, old if is_fixed else new))
        elif isinstance(new, Integral) and 0 <= new <= MAX_SIZE and (old == new or not is_fixed):
            pairs.append((old, int(new)))
        else:
            raise refusal
    return pairs
