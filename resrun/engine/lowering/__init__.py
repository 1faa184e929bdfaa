"""From a graph to a plan: each op's rule chooses its kernels and cuts their work into tasks."""

from resrun.engine.lowering import conv, int8, simple, tensors, training, weight_grad
from resrun.engine.lowering.context import Target, lower

# Importing a module registers its rules.
__all__ = ["Target", "conv", "int8", "lower", "simple", "tensors", "training", "weight_grad"]
