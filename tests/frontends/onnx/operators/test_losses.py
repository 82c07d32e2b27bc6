import numpy as np
import pytest

from graphkiln.errors import InputError
from tests.onnx_models import check_node, random, run_node

SCORES, LABELS = random(2, 4, 3), np.int64([[0, 3, -100], [2, 2, 1]])


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_weighted_cross_entropy_skips_ignored_labels(target, reduction):
    options = {"ignore_index": -100, "reduction": reduction, "outputs": 2, "dynamic": True}
    check_node(target, "SoftmaxCrossEntropyLoss", [SCORES, LABELS, abs(random(4))], **options)


def test_negative_log_likelihood(target):
    check_node(target, "NegativeLogLikelihoodLoss", [SCORES, LABELS % 4])


def test_a_label_out_of_range_stops_the_run(target):
    with pytest.raises(InputError, match="label is -100"):
        run_node(target, "NegativeLogLikelihoodLoss", [SCORES, LABELS])
