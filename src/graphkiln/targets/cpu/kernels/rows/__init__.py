"""Kernels that go along one axis: reductions, normalisations and sorting."""
