"""Re-ranked hits as text."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Iterator, Sequence

from graphkiln.support.text import printable
from graphkiln.vespa._tensor import json_number
from graphkiln.vespa.reranking.phases import Hit

_ROW = "{:>7}  {:>4}  {:>5}  {:>12}  {:>12}  {}"


def table_lines(hits: Sequence[Hit]) -> Iterator[str]:
    if not hits:
        yield "There are no hits."
    for result, own in itertools.groupby(hits, lambda hit: hit.result):
        if hits[-1].result:
            yield f"Result {result + 1}"
        yield _ROW.format("place", "was", "moved", "score", "was", "hit")
        for hit in own:
            rise = hit.old_place - (hit.new_place or hit.old_place)
            scores = f"{hit.new_score:.6g}", f"{hit.old_score:.6g}"
            places = hit.new_place or "dropped", hit.old_place, f"{rise:+}" if rise else ""
            yield _ROW.format(*places, *scores, printable(hit.id))


def json_lines(hits: Sequence[Hit]) -> Iterator[str]:
    for hit in hits:
        scores = {"old_score": json_number(hit.old_score), "new_score": json_number(hit.new_score)}
        yield json.dumps(dataclasses.asdict(hit) | scores)
