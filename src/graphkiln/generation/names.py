"""What exporters call a decoder's inputs and outputs."""

from __future__ import annotations

import re
from collections.abc import Iterable

TOKENS = ("input_ids", "decoder_input_ids")
BRANCH = "use_cache_branch"  # chooses between the two decoders of a merged model
TABLES = "choice of tables"  # an output that compiling adds

_TENSES = frozenset(["past", "present", "new", "next", "in", "out", "input", "output"])


def tokens_input(inputs: Iterable[str]) -> str | None:
    return next((name for name in inputs if name in TOKENS), None)


def logits_output(outputs: Iterable[str]) -> str | None:
    return next((name for name in outputs if name.endswith("logits")), None)


def is_state(name: str) -> bool:
    return name.startswith(("past", "present"))


def feedback_between(inputs: Iterable[str], outputs: Iterable[str]) -> dict[str, str]:
    """Pairs names that differ only in their tense, such as `past_key_values.0.key` and `present.0.key`."""
    by_stem = {_stem(name): name for name in outputs}
    return {name: by_stem[_stem(name)] for name in inputs if _stem(name) in by_stem}


def _stem(name: str) -> tuple[str, ...]:
    words = re.findall(r"[^\W\d_]+|\d+", re.sub(r"key_values?", "", name))
    return tuple(word for word in words if word not in _TENSES)
