"""All of the LLVM IR in resrun. The kernels above it are plain Numba."""
