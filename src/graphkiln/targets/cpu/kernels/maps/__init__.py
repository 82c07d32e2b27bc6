"""Kernels that make each element on its own: formulas, transposes and scatters."""
