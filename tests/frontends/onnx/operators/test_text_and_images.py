import io

import numpy as np
import pytest
from PIL import Image

from graphkiln import ModelError
from tests.onnx_models import check_node, run_node

TEXTS = [["a b  c", "é"], ["", "-x--y"]]
GRAMS = {
    "min_gram_length": 1,
    "max_gram_length": 2,
    "max_skip_count": 1,
    "ngram_counts": [0, 2],
    "ngram_indexes": [1, 0, 3, 2],
    "weights": [0.5, 2.0, 3.0, 4.0],
}
TOKENS, POOL = [[1, 2, 1, 2, 3], [3, 3, 1, 9, 2]], [1, 3, 1, 2, 2, 2]


@pytest.mark.parametrize(
    ("operator", "inputs", "options"),
    [
        ("StringConcat", [TEXTS, ["1", "2"]], {}),
        ("StringConcat", ["a", "b"], {}),
        ("StringSplit", [TEXTS], {"outputs": 2}),
        ("StringSplit", [TEXTS], {"outputs": 2, "delimiter": "-", "maxsplit": 2}),
        *(
            ("RegexFullMatch", [TEXTS], {"pattern": p})
            for p in (r"\w*|a.*", r"\pL", "[[:alpha:] ]+", "(?i)É")
        ),
        *(
            ("TfIdfVectorizer", [TOKENS], {"mode": m, "pool_int64s": POOL, **GRAMS})
            for m in ("TF", "IDF", "TFIDF")
        ),
        ("TfIdfVectorizer", [list("12123")], {"mode": "TF", "pool_strings": list("131222"), **GRAMS}),
    ],
)
def test_agrees_with_onnx_runtime(target, operator, inputs, options):
    assert check_node(target, operator, inputs, dynamic=True, **options).fallbacks == [operator]


@pytest.mark.parametrize(
    ("words", "options", "expected"),
    [
        (["The", "Café"], {"case_change_action": "UPPER"}, ["CAFÉ"]),
        ([["The", "the"]], {"is_case_sensitive": 1}, [["The"]]),
        (["the"], {}, [""]),
    ],
)
def test_normalising(target, words, options, expected):
    check_node(target, "StringNormalizer", [words], np.array(expected), stopwords=["the"], **options)


@pytest.mark.parametrize("pattern", ["(", r"(a)\1", "(?=a)a", "(a{1000}){1000}"])
def test_a_pattern_outside_the_syntax_of_re2_is_refused(pattern):
    with pytest.raises(ModelError, match="cannot use the pattern"):
        run_node("ref", "RegexFullMatch", [TEXTS], pattern=pattern)


def test_a_pattern_that_would_backtrack_without_end():
    texts = ["a" * 10_000 + "!", "aaa", "\ud800"]
    check_node("ref", "RegexFullMatch", [texts], np.array([False, True, False]), pattern="(a+)+")


def test_decoding_an_image(target):
    pixels, file = np.arange(18, dtype=np.uint8).reshape(2, 3, 3), io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    encoded = np.frombuffer(file.getvalue(), np.uint8)
    check_node(target, "ImageDecoder", [encoded], pixels[..., ::-1], pixel_format="BGR")
    check_node(target, "ImageDecoder", [encoded[:20]], np.empty((0, 0, 3), np.uint8))
