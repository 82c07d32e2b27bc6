import numpy as np
import pytest

from graphkiln import InputError, vespa
from tests.vespa_models import evaluate

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([1, NAN, 3], [0, NAN, 1]),
        ([1, -INF, 3], [0, -INF, 1]),
        ([1, 1e39, 3], [0, 5e38, 1]),
        ([2, NAN, 2, INF], [0.5, NAN, 0.5, NAN]),
    ],
)
def test_the_range_of_a_linear_normaliser_skips_wild_scores(target, scores, expected):
    np.testing.assert_allclose(evaluate("normalize_linear(a)", target, ["a"], a=scores), expected)


def test_a_string_has_the_value_that_vespa_gives_it():
    assert vespa.string_value("shoes") == 4.1364920688258525e206
    assert evaluate("a == 'sh\\x6fes'", a=4.1364920688258525e206) == 1
    assert evaluate("'a\\tb'") == vespa.string_value("a\tb")
    assert np.isfinite([vespa.string_value(str(number)) for number in range(20_000)]).all()
    with pytest.raises(InputError, match="takes text, not int"):
        vespa.string_value(7)
