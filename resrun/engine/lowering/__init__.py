"""Lowering a graph to a plan: each op's rule chooses its kernels and divides their work into tasks."""

from resrun.engine.lowering import conv, int8, simple, tensors, training, weight_grad
from resrun.engine.lowering.algorithms import kernel_sets
from resrun.engine.lowering.context import Target, lower

# Importing a module registers its rules.
__all__ = ["Target", "conv", "int8", "kernel_sets", "lower", "simple", "tensors", "training", "weight_grad"]
