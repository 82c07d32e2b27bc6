import pytest

from tests.fuzz.generator import random_case
from tests.fuzz.oracle import check


@pytest.mark.parametrize("seed", range(60))
def test_a_random_model_gives_the_same_results_everywhere(seed):
    check(random_case(seed), seed)
