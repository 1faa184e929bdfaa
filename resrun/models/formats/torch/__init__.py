"""PyTorch's checkpoints, read without PyTorch and without running any of their code."""
