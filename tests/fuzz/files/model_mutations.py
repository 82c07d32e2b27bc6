"""Changes to the structure of an ONNX model, which leave it a well-formed protobuf."""

from functools import cache

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from tests.fuzz.files import corpus
from tests.fuzz.files.mutations import FLOATS, NAMES, a_few, integer

_CHANGES = []


def mutate_model(random, contents):
    model = onnx.ModelProto.FromString(contents)
    for _ in a_few(random):
        kind, change = random.choice(_CHANGES)
        while not (parts := [part for part in _parts(model) if isinstance(part, kind)]):
            kind, change = random.choice(_CHANGES)
        change(random, random.choice(parts), model)
    return model


def _parts(message):
    """A message and all those inside it."""
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for part in value if field.is_repeated else [value]:
                yield from _parts(part)


@cache
def _stock(kind):
    """Parts of all the sound models."""
    models = map(onnx.ModelProto.FromString, corpus.models())
    return [part for model in models for part in _parts(model) if isinstance(part, kind)]


def changes(kind, weight=1):
    def register(change):
        _CHANGES.extend([(kind, change)] * weight)
        return change

    return register


def _edit_list(random, items, new_item):
    place, action = random.randrange(len(items) + 1), random.random()
    if place == len(items):
        items.append(new_item)
    elif action < 0.7:
        items[place] = new_item
    else:
        del items[place if action < 0.9 else slice(None)]


def _element_type(random):
    return random.choice([1, 6, 7, 9, 10, 11, random.randrange(32)])


def _value_name(random, model):
    nodes = [part for part in _parts(model) if isinstance(part, onnx.NodeProto)]
    return random.choice(["", "lost", *(name for node in nodes for name in (*node.input, *node.output))])


@changes(AttributeProto, weight=6)
def attribute_value(random, attribute, model):
    match attribute.type:
        case AttributeProto.INT:
            attribute.i = integer(random)
        case AttributeProto.FLOAT:
            attribute.f = random.choice(FLOATS)
        case AttributeProto.INTS:
            _edit_list(random, attribute.ints, integer(random))
        case AttributeProto.FLOATS:
            _edit_list(random, attribute.floats, random.choice(FLOATS))
        case AttributeProto.STRINGS:
            _edit_list(random, attribute.strings, _word(random))
        case AttributeProto.STRING:
            attribute.s = _word(random)
        case _:
            attribute.ref_attr_name = random.choice(["side", "alpha", "lost"])


def _word(random):
    return random.choice([b"\xff(", *(attribute.s for attribute in _stock(AttributeProto) if attribute.s)])


@changes(AttributeProto)
def attribute_type(random, attribute, model):
    name = attribute.name
    attribute.CopyFrom(random.choice(_stock(AttributeProto)))
    attribute.name = name
    attribute.type = random.choice([attribute.type, random.choice(AttributeProto.AttributeType.values())])


@changes(onnx.NodeProto, weight=2)
def other_attributes(random, node, model):
    if node.attribute and random.random() < 0.3:
        del node.attribute[random.randrange(len(node.attribute))]
    elif onnx.defs.has(node.op_type) and (allowed := onnx.defs.get_schema(node.op_type).attributes):
        name = random.choice(sorted(allowed))
        attribute_value(random, node.attribute.add(name=name, type=int(allowed[name].type)), model)


@changes(onnx.NodeProto, weight=2)
def operator(random, node, model):
    if random.random() < 0.5:
        other = random.choice(_stock(onnx.NodeProto))
        node.op_type, node.domain = other.op_type, other.domain
    else:
        node.op_type, node.domain = random.choice(_standard_operators())
    del node.attribute[random.choice([0, 0, 9]) :]


@cache
def _standard_operators():
    return sorted({(schema.name, schema.domain) for schema in onnx.defs.get_all_schemas()})


@changes(onnx.NodeProto, weight=3)
def wiring(random, node, model):
    _edit_list(random, random.choice([node.input, node.input, node.output]), _value_name(random, model))


@changes(onnx.FunctionProto, weight=2)
def function_signature(random, function, model):
    _edit_list(random, random.choice([function.input, function.output]), _value_name(random, model))
    random.choice([*function.node, onnx.NodeProto()]).op_type = random.choice(model.functions).name


@changes(onnx.GraphProto)
def graph_signature(random, graph, model):
    values = random.choice([graph.input, graph.output, graph.output])
    if values and random.random() < 0.5:
        del values[random.randrange(len(values))]
    else:
        values.add().CopyFrom(random.choice(_stock(onnx.ValueInfoProto)))
        values[-1].name = _value_name(random, model)


@changes(onnx.ModelProto)
def odd_name(random, model, _):
    old, new = _value_name(random, model), random.choice(NAMES)
    for part in _parts(model):
        if isinstance(part, onnx.NodeProto):
            part.name = new
            for names in part.input, part.output:
                names[:] = [new if name == old else name for name in names]
        elif isinstance(part, onnx.ValueInfoProto | TensorProto) and part.name == old:
            part.name = new
        elif getattr(part, "dim_param", "") == "n":
            part.dim_param = new


@changes(onnx.OperatorSetIdProto, weight=2)
def opset(random, entry, model):
    entry.version = random.choice([integer(random), random.randrange(32), random.randrange(32)])


@changes(onnx.TypeProto.Tensor, weight=6)
def declared_shape(random, tensor, model):
    axes, action = tensor.shape.dim, random.random()
    axis = random.choice(axes) if axes and action < 0.75 else axes.add()
    if action < 0.15:
        axis.dim_param = random.choice("nmk")
    elif action < 0.85:
        axis.dim_value = integer(random)
    elif action < 0.95:
        del axes[-2:]
    else:
        tensor.ClearField("shape")


@changes(onnx.TypeProto.Tensor, weight=2)
def declared_element(random, tensor, model):
    tensor.elem_type = _element_type(random)


@changes(onnx.TypeProto)
def container(random, type, model):
    inner = onnx.TypeProto()
    inner.CopyFrom(type)
    wrappers = helper.make_sequence_type_proto, helper.make_optional_type_proto
    type.CopyFrom(random.choice([*(wrap(inner) for wrap in wrappers), helper.make_map_type_proto(7, inner)]))


@changes(TensorProto, weight=6)
def elements(random, tensor, model):
    try:
        array = numpy_helper.to_array(tensor).copy()
    except Exception:  # an earlier change has damaged it
        return
    match random.choice(["value"] * 4 + ["shape", "type"]):
        case "value" if array.size and array.dtype.kind in "iuf":
            number = random.choice(FLOATS) if array.dtype.kind == "f" else integer(random)
            array.flat[random.randrange(array.size)] = np.array(number).astype(array.dtype)
        case "shape":
            array = np.resize(array, [random.randrange(4) for _ in range(random.randrange(4))])
        case "type":
            array = array.astype(random.choice(["?", "b", "B", "i", "q", "Q", "e", "f", "d"]))
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


@changes(TensorProto)
def storage(random, tensor, model):
    match random.choice(["dims", "type", "external", "sparse", "input"]):
        case "dims":
            _edit_list(random, tensor.dims, integer(random))
        case "type":
            tensor.data_type = _element_type(random)
        case "external":
            tensor.data_location = TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value=random.choice(["data", random.choice(NAMES)]))
            tensor.external_data.add(key=random.choice(["offset", "length"]), value=str(integer(random)))
        case "sparse":
            values = TensorProto(name=tensor.name, data_type=tensor.data_type, dims=[1], raw_data=bytes(4))
            indices = numpy_helper.from_array(np.array([integer(random)]))
            dims = random.choice([tensor.dims, [integer(random), integer(random)]])
            model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, dims))
        case "input":
            model.graph.input.append(
                helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            )
            tensor.name = random.choice([tensor.name, "unused"])
