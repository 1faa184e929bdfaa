"""From a graph to a plan: each op's rule chooses its kernels and cuts their work into tasks."""

from resrun.engine.lowering import conv, conv_grad, simple, training
from resrun.engine.lowering.context import Target, lower

__all__ = ["Target", "conv", "conv_grad", "lower", "simple", "training"]  # importing a module registers its rules
