"""Kernels for ragged data, whose rows are divided into segments by a vector of offsets."""
