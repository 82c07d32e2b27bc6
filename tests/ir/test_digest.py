import numpy as np

from graphkiln.ir import DType, Module, Symbol, TensorType
from graphkiln.ir.digest import module_digest
from graphkiln.ops import Builder
from graphkiln.ops.opaque import interpret

TABLE = np.arange(6, dtype=np.float32).reshape(2, 3)


def digest(compute=lambda g, a, b: a - b, *, name="a", output="y", high=9, shares_size=True, origin=()):
    g, rows = Builder(), Symbol("n", 0, high)
    a = g.input(TensorType(DType.FLOAT32, (rows, 2, 3)), name)
    b = g.input(TensorType(DType.FLOAT32, (rows if shares_size else Symbol("n", 0, high), 2, 3)), "b")
    g.origin = origin
    return module_digest(Module(g.finish([compute(g, a, b)]), (output,)))


def test_equal_modules_have_one_digest_however_their_constants_are_stored():
    forms = TABLE, np.asfortranarray(TABLE)
    assert len({digest(lambda g, a, b, form=form: a * form) for form in forms}) == 1


def test_every_difference_shows():
    digests = [
        digest(),
        digest(name="c"),
        digest(output="z"),
        digest(high=10),
        digest(origin=("Sub 's'",)),
        digest(lambda g, a, b: b - a),
        digest(lambda g, a, b: a + b),
        digest(lambda g, a, b: a),
        digest(lambda g, a, b: a, shares_size=False),
        digest(lambda g, a, b: a * TABLE),
        digest(lambda g, a, b: a * TABLE[::-1]),
        digest(lambda g, a, b: a / 0.0),
        digest(lambda g, a, b: a / -0.0),
        digest(lambda g, a, b: g.iota(a.shape[0] // 2)),
        digest(lambda g, a, b: g.iota(a.shape[0] // 3)),
        digest(lambda g, a, b: g.iota(a.shape[0] * 3)),
    ]
    assert None not in digests and len(set(digests)) == len(digests)


def test_a_python_function_has_no_digest():
    assert digest(lambda g, a, b: interpret(g, np.sin, [a], a.type)[0]) is None
