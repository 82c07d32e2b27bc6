"""Skips the padding of a batch of sequences. See docs/padding.md.

rows.py      where a tensor has its sequences and positions, and which operators treat each row alone
masks.py     which keys an attention's mask hides
bounds.py    how large a score can be, which decides whether a mask such as -10000 hides anything
readers.py   the operators that read only some rows
biases.py    which rows a bias needs, if it is computed from the queries and keys
plan.py      which nodes can do without the other rows
packing.py   rebuilds those nodes on packed rows
zeroing.py   `skip_padding=True`: sets the outputs' padding to 0, after which nothing reads it
"""

from graphkiln.passes.skipping.packing import skip_unread_rows
from graphkiln.passes.skipping.zeroing import with_zeroed_padding

__all__ = ["skip_unread_rows", "with_zeroed_padding"]
