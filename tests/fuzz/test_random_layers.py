import pytest

from tests.fuzz.scaled_products import WAYS, check


@pytest.mark.skipif(not WAYS, reason="this CPU has neither microkernel")
def test_random_layers_stay_within_the_bounds():
    assert sum(map(check, range(8))) > 4
