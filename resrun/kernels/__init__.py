"""The compiled kernels. They treat a convolution as a matrix product: rows are pixels, and columns are outputs.

tap: one position of the filter window. depth: the input channels that one output sums over, for each tap.
tile: the ROWS x PANEL block of sums that a micro-kernel keeps in registers. panel: a tile's output channels.
strip: one pixel's sums for several panels, which the sparse kernels keep in registers.
quad: four int8 values in 32 bits. square: AMX's 32x32 block of sums. patch: one 6x6 tile of Winograd's algorithm.
task: the piece of a kernel call that one thread runs at a time. split: a range of pixels with its own partial sums.
"""
