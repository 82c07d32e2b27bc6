"""The code around the kernels: it plans memory, and runs a schedule's steps in order."""
