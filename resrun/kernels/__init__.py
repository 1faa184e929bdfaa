"""Arithmetic on buffers that the caller owns. Kernels check no bounds and allocate nothing."""
