import numpy as np
import pytest

import graphkiln
from graphkiln.errors import ModelError
from tests.onnx_models import check_node, node_model, random, run_node


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd, bhkd -> bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("aB", [(2, 3)]),
        ("iji->j", [(3, 2, 3)]),
        ("i,j->ji", [(2,), (3,)]),
        ("ij,jk->ik", [(2, 1), (3, 4)]),
        ("abc,cd,bde,->ea", [(2, 3, 4), (4, 5), (3, 5, 2), ()]),
        ("a...b,b->...", [(2, 3), (3,)]),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_einsum_agrees_with_numpy(target, equation, shapes, dynamic):
    operands = [random(*shape) for shape in shapes]
    check_node(target, "Einsum", operands, np.einsum(equation, *operands), equation=equation, dynamic=dynamic)


def test_products_are_ordered_to_avoid_a_vast_intermediate():
    vector, matrix = np.ones(1024, np.float32), np.ones((1024, 1024), np.float32)
    proto, feeds = node_model("Einsum", [matrix, matrix, matrix, vector], equation="ab,cd,bc,d->a")
    assert graphkiln.compile(proto, target="ref").run(feeds)["y0"][0] == 1024**3


@pytest.mark.parametrize("equation", ["ij,jk", "ijk", "i.j", "ij->ii", "ij->k", "i1"])
def test_a_bad_equation_is_refused(equation):
    with pytest.raises(ModelError, match="equation"):
        run_node("ref", "Einsum", [random(2, 2)], equation=equation)
