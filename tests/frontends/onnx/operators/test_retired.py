import pytest

from graphkiln.errors import InputError
from tests.onnx_models import check_node, random, run_node

X = random(2, 3, 6, 7)


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        ("ParametricSoftplus", {"alpha": 2.0, "beta": 0.5}),
        ("ScaledTanh", {"alpha": 2.0, "beta": 0.5}),
        ("MeanVarianceNormalization", {"across_channels": 1}),
        ("MeanVarianceNormalization", {"normalize_variance": 0}),
        ("Scale", {"scale": 3.0}),
        ("ImageScaler", {"scale": 3.0, "bias": [1.0, 2.0, 3.0]}),
        ("Crop", {"border": [1, 2, 3, 0]}),
        ("Crop", {"border": [1, 2, 0, 0], "scale": [3, 2]}),
    ],
)
def test_retired_operators(target, operator, attributes):
    check_node(target, operator, [X], opset=8, dynamic=True, **attributes)


def test_a_crop_must_lie_inside_the_image(target):
    with pytest.raises(InputError, match="cannot crop up to 8 of 6"):
        run_node(target, "Crop", [X], opset=8, dynamic=True, border=[0, 2, 0, 0], scale=[6, 1])
