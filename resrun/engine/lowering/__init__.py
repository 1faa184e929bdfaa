"""From a graph to a plan: each op's rule chooses its kernels and cuts their work into tasks."""

from resrun.engine.lowering import conv, simple, tensors, training, weight_grad
from resrun.engine.lowering.context import Target, lower

# Importing a module registers its rules.
__all__ = ["Target", "conv", "lower", "simple", "tensors", "training", "weight_grad"]
