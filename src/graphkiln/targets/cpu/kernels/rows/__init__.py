"""Kernels that go along one axis: reductions, normalisations, sorting and Fourier transforms."""
