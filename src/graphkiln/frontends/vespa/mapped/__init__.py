"""Lowers tensors that have mapped dimensions.

labels.py     a label as a number
rows.py       the axis that stands for mapped dimensions, and arithmetic on its offsets
joins.py      brings operands onto the same rows, after which dense code serves
groups.py     reduces mapped dimensions
subsets.py    keeps some rows, or puts two sets of them together
slices.py     picks a label
ports.py      the arrays that go into a graph and come out
values.py     reads JSON and literals
"""
