"""Finds the blocks of keys that a mask hides from all of a program's queries, so that attention skips them.

go up from the first block until every query has seen a key, noting the first block that any sees
go down from the last block until any query sees a key
"""

from __future__ import annotations

from collections.abc import Sequence

from graphkiln.ir import dims
from graphkiln.schedule.expressions import Literal
from graphkiln.schedule.formulas import Formula
from graphkiln.targets.gpu.tile import Side, Tile
from graphkiln.targets.gpu.writer import Writer

_FEWEST_KEYS = 256  # with no more than these, looking costs about what it could save


def visible_blocks(k: Writer, hidden: Formula, head: Sequence[str], rows: Side, length: int) -> list[str]:
    """The bounds of a range, or none if it would always be whole.

    A query that sees no key weighs the hidden ones, and so needs them all.
    """
    count = hidden.shape[-1]
    if isinstance(hidden.expression, Literal) or dims.known_le(count, _FEWEST_KEYS):
        return []
    rounds = dims.ceil_div(count, length)
    limit = k.size(rounds * dims.less(_FEWEST_KEYS, count), "searched")

    def sees(block: str) -> str:
        """1 for each query that does."""
        keys = Side.block(k, "key", hidden.rank - 1, [count], k.let("probe", block), length)
        is_hidden = Tile(k, rows, keys, leading=head).filled(hidden, True)
        return k.let("sees", f"tl.max(tl.where({is_hidden}, 0, 1), 1)")

    first, stop = (k.variable(hint, k.index(k.size(rounds, "rounds"))) for hint in ("first", "stop"))
    block, blind = k.variable("block", k.index("0")), k.variable("blind", f"tl.where({rows.mask}, 1, 0)")
    with k.block(f"while {block} < {limit} * tl.max({blind}, 0)"):
        seen = sees(block)
        k.line(f"{first} = tl.where(tl.max({seen}, 0) > 0, tl.minimum({first}, {block}), {first})")
        k.line(f"{blind} = tl.where({seen} > 0, 0, {blind})")
        k.line(f"{block} += 1")
    is_any_blind = k.let("is_any_blind", f"tl.max({blind}, 0) > 0")
    k.line(f"{first} = tl.where({is_any_blind}, 0, {first})")
    k.line(f"{block} = tl.where({is_any_blind}, {stop}, {block})")
    with k.block(f"while {block} < {stop}"):
        is_seen = k.let("is_seen", f"tl.max({sees(f'{stop} - 1')}, 0) > 0")
        k.line(f"{block} = tl.where({is_seen}, {stop}, {block})")
        k.line(f"{stop} = tl.where({is_seen}, {stop}, {stop} - 1)")
    return [first, stop]
