"""Type-checks expressions and builds their graph, in one walk."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from graphkiln.errors import ModelError
from graphkiln.frontends.vespa import boosted, cellwise, forests, functions
from graphkiln.frontends.vespa import extensions as extensions  # it adds to FUNCTIONS
from graphkiln.frontends.vespa.calls import Expansion, argument_kinds, require_count
from graphkiln.frontends.vespa.features import Features
from graphkiln.frontends.vespa.functions import FUNCTIONS, require_scalar
from graphkiln.frontends.vespa.lambdas import LAMBDA_TAKERS, Applied
from graphkiln.frontends.vespa.language import syntax
from graphkiln.frontends.vespa.language.parser import literal_index, literal_label
from graphkiln.frontends.vespa.language.printer import feature_name
from graphkiln.frontends.vespa.language.steps import Steps, each
from graphkiln.frontends.vespa.language.syntax import (
    Call,
    Expression,
    Lambda,
    Literal,
    Operation,
    bare_name,
)
from graphkiln.frontends.vespa.language.types import CELLS, SCALAR
from graphkiln.frontends.vespa.mapped.labels import label_id
from graphkiln.frontends.vespa.mapped.slices import as_label, sliced
from graphkiln.frontends.vespa.models import ModelReader, Models
from graphkiln.frontends.vespa.named import Named, Sizes, hide, index_along, reveal, scalar
from graphkiln.frontends.vespa.profiles.profile import PHASE_FEATURES, Function
from graphkiln.frontends.vespa.scopes import Scope
from graphkiln.ir import DType

_MODEL_FEATURES = ("onnx", "onnxModel", "onnx_vespa")

RESERVED = frozenset({
    *FUNCTIONS, *cellwise.UNARY, *cellwise.BINARY, *LAMBDA_TAKERS, *PHASE_FEATURES, *_MODEL_FEATURES,
    "attribute", "case", "constant", "default", "diag", "f", "false", "in", "query",
    "random", "range", "rankingExpression", "tensor", "true", *CELLS,
})  # fmt: skip


class Lowering:
    def __init__(self, features: Features, reader: ModelReader) -> None:
        self.g, self.features, self.profile = features.g, features, features.profile
        self._expansion = Expansion(self.profile.functions)
        self._tried: set[Expression] = set()  # and found not to be a forest
        self._results: dict[Function, Named | None] = {}  # None while it is being lowered
        self.tree_models: dict[str, Named | None] = {}  # by feature; None while it is being lowered
        self._models = Models(self.g, self.profile, reader, lambda node: self.lower(node, Scope()))

    def phase(self, name: str) -> Steps[Named]:
        phase = self.profile.phases[name]
        with phase.text.blamed():
            return require_scalar((yield self._once(phase, name)), name)

    def lower(self, node: Expression, scope: Scope) -> Steps[Named]:
        g = self.g
        with node.at.blamed():
            match node:
                case Literal():
                    return scalar(g, node.value)
                case Operation(operator="in", operands=[value, *items]):
                    numbers = [item.value for item in items if isinstance(item, Literal)]
                    return cellwise.is_in(g, (yield self.lower(value, scope)), numbers)
                case Operation(operator="+") | Call(name="if") if node not in self._tried:
                    return (yield self._sum(node, scope))
                case Operation():
                    return cellwise.apply(g, node.operator, *(yield self._all(node.operands, scope)))
                case syntax.Group(items=[inner]):
                    return (yield self.lower(inner, scope))
                case Call():
                    return (yield self._call(node, scope))
                case syntax.Slice():
                    return (yield self._slice(node, scope))
                case syntax.Generate():
                    return (yield self._generated(node, scope))
                case syntax.Pattern():
                    return functions.pattern(g, node.name, node.type, self.features.documents)
                case syntax.Cells():
                    return (yield self._literal_tensor(node, scope))
            raise ModelError(f"{'a lambda' if isinstance(node, Lambda) else 'a list'} is not a value")

    def _all(self, nodes: Sequence[Expression], scope: Scope) -> Steps[list[Named]]:
        return each(self.lower(node, scope) for node in nodes)

    def _generated(self, node: syntax.Generate, scope: Scope) -> Steps[Named]:
        axes = hide(node.type)
        indices = {name: index_along(self.g, axes[name], size) for name, size in node.type.dimensions}
        cells = yield self.lower(node.body, scope.extended(indices))
        return reveal(self.g, require_scalar(cells, "a generated cell"), axes, node.type)

    def _literal_tensor(self, node: syntax.Cells, scope: Scope) -> Steps[Named]:
        numbers = {at: cell.value for at, cell in node.cells.items() if isinstance(cell, Literal)}
        others = {at: cell for at, cell in node.cells.items() if at not in numbers}
        computed = yield self._all(list(others.values()), scope)
        rows: Sizes = {}
        if node.type.mapped:
            rows = {self.features.fixed_rows(node.addresses, node.type): len(node.addresses)}
        return functions.from_cells(
            self.g, node.type, numbers, dict(zip(others, computed, strict=True)), rows
        )

    def _sum(self, node: Expression, scope: Scope) -> Steps[Named]:
        """The decision trees among its terms become one operator, if there are enough of them."""
        trees, tried = forests.Trees(), set[Expression]()
        others = [term for term in forests.summands(node, tried) if not trees.add_expression(term, tried)]
        if len(trees.tests) >= forests.MIN_BRANCHES:
            subjects = yield self._all(list(trees.subjects.values()), scope)
            if all(subject.type == SCALAR for subject in subjects):
                terms = yield self._all(others, scope)
                return reduce(partial(cellwise.apply, self.g, "+"), terms, trees.total(self.g, subjects))
        self._tried |= tried
        return (yield self.lower(node, scope))

    def _call(self, node: Call, scope: Scope) -> Steps[Named]:
        name, arguments = node.name, node.arguments
        if bare_name(node) and (bound := scope.names.get(name)):
            if isinstance(bound, Named):
                return bound
            bound.tensor = bound.tensor or (yield self.lower(bound.expression, bound.scope))
            assert bound.tensor
            return bound.tensor
        if arguments and not node.output:
            if name in LAMBDA_TAKERS:
                return (yield self._with_lambda(node, scope))
            if name in cellwise.UNARY or name in cellwise.BINARY:
                return (yield self._cellwise(node, scope))
            if name in FUNCTIONS:
                return (yield self._builtin(node, scope))
        if scope.is_closed:
            raise ModelError(f"a lambda sees only its own parameters, and {feature_name(node)} is not one")
        return (yield self._reference(node, scope))

    def _cellwise(self, node: Call, scope: Scope) -> Steps[Named]:
        arity = 1 if node.name in cellwise.UNARY else 2
        require_count(node.name, len(node.arguments), arity, arity)
        first = yield self.lower(node.arguments[0], scope)
        if node.name in ("max", "min") and bare_name(scope.passed(node.arguments[1])) in first.type.all_names:
            return functions.reduce(self.g, first, node.name, scope.name(node.arguments[1]))
        return cellwise.apply(self.g, node.name, first, *(yield self._all(node.arguments[1:], scope)))

    def _builtin(self, node: Call, scope: Scope) -> Steps[Named]:
        arguments: list[object] = []
        kinds = argument_kinds(node.name, len(node.arguments))
        for kind, argument in zip(kinds, node.arguments, strict=True):
            if kind.startswith("Named"):
                arguments.append((yield self.lower(argument, scope)))
            else:
                arguments.append(scope.name(argument) if kind == "str" else scope.several_names(argument))
        return FUNCTIONS[node.name](self.g, *arguments)

    def _with_lambda(self, node: Call, scope: Scope) -> Steps[Named]:
        arity = 2 if node.name in ("join", "merge") else 1
        require_count(node.name, len(node.arguments), arity + 1, arity + 1)
        *operands, function = node.arguments
        if not isinstance(function, Lambda) or len(function.parameters) != arity:
            form = "f(x)(..)" if arity == 1 else "f(x,y)(..)"
            raise function.at.error(f"{node.name} needs a lambda of the form {form}")
        tensors = yield self._all(operands, scope)
        return (yield LAMBDA_TAKERS[node.name](self.g, Applied(function, self.lower), *tensors))

    def _slice(self, node: syntax.Slice, scope: Scope) -> Steps[Named]:
        g, x = self.g, (yield self.lower(node.tensor, scope))
        names = [name for name, _ in node.address]
        if is_short := names == [""]:
            if len(names := x.type.all_names) != 1:
                raise ModelError(f"an index with no dimension's name needs one dimension, not {x.type}")
            if x.type.mapped and not node.is_braced:
                raise ModelError(f"a label of {x.type} goes in braces, not in square brackets")
        x.type.require(names)
        labels, indices = dict[str, Named](), dict[str, Named]()
        for name, (_, index) in zip(names, node.address, strict=True):
            is_mapped, label = name in x.type.mapped, literal_label(index)
            is_written = label is not None and (is_mapped or bare_name(index) or index.at.text.isdecimal())
            if isinstance(index, syntax.Group) or (is_short and not is_written):
                number = require_scalar((yield self.lower(index, scope)), "an index")
                (labels if is_mapped else indices)[name] = as_label(g, number) if is_mapped else number
            elif not is_mapped:
                indices[name] = scalar(g, literal_index(index, name, x.type))
            elif label is None:
                raise index.at.error(f"dimension {name!r} takes a label, or an expression in round brackets")
            else:
                labels[name] = Named(g.constant(label_id(label), DType.INT64))
        return sliced(g, x, labels, indices)

    def _reference(self, node: Call, scope: Scope) -> Steps[Named]:
        """One of the profile's functions, phases or models, or else a feature."""
        profile, name, arguments = self.profile, node.name, node.arguments
        wrapped = bare_name(arguments[0]) if name == "rankingExpression" and len(arguments) == 1 else None
        if wrapped in profile.functions or wrapped in profile.features:  # a logged function is a feature
            node = Call(node.at, scope.name(arguments[0]))
            name, arguments = node.name, ()
        function = None if node.output else profile.functions.get(name)
        if function and (function.parameters or not arguments):  # else a feature such as bm25(title) is meant
            return (yield self._own_function(name, arguments, scope))
        feature = feature_name(scope.feature(node))
        if feature not in self.features.given:
            if PHASE_FEATURES.get(feature) in profile.phases:
                return (yield self.phase(PHASE_FEATURES[feature]))
            if name in _MODEL_FEATURES and arguments and profile.root:
                return (yield self._models.output(scope.feature(node)))
            if name in boosted.READERS and (total := (yield self._boosted(scope.feature(node)))):
                return total
            if f"constant({feature})" in profile.features:
                feature = f"constant({feature})"
        return self.features.read(feature)

    def _boosted(self, node: Call) -> Steps[Named | None]:
        """None, which leaves it an input, if the caller declares it or its JSON file is not there."""
        profile, feature = self.profile, feature_name(node)
        if not profile.root or len(node.arguments) != 1 or node.output or feature in profile.features:
            return None
        file = feature_name(node.arguments[0]).strip("\"'")
        if not (file.endswith(".json") and (path := profile.path(f"models/{file}")).exists()):
            return None
        if feature not in self.tree_models:
            self.tree_models[feature] = None
            trees, link = boosted.read_boosted(node.name, path)
            subjects = yield self._all(list(trees.subjects.values()), Scope())
            for name, subject in zip(trees.subjects, subjects, strict=True):
                require_scalar(subject, f"feature {name} of {file}")
            total = trees.total(self.g, subjects)
            self.tree_models[feature] = cellwise.apply(self.g, link, total) if link else total
        if self.tree_models[feature] is None:
            raise ModelError(f"{file} reads its own score")
        return self.tree_models[feature]

    def _own_function(self, name: str, arguments: Sequence[Expression], scope: Scope) -> Steps[Named]:
        function = self.profile.functions[name]
        require_count(name, len(arguments), len(function.parameters), len(function.parameters))
        if not arguments:
            return (yield self._once(function, f"function {name}"))
        if not scope.is_call:  # else it was counted with its caller
            yield self._expansion.admit(name)
        bound = dict(zip(function.parameters, map(scope.argument, arguments), strict=True))
        return (yield self.lower(function.body, Scope(bound, is_call=True)))

    def _once(self, function: Function, what: str) -> Steps[Named]:
        if function not in self._results:
            self._results[function] = None
            self._results[function] = yield self.lower(function.body, Scope())
        if (result := self._results[function]) is None:
            raise ModelError(f"{what} calls itself")
        return result
