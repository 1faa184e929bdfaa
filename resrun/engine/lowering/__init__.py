"""From a graph to a plan: each op's rule chooses its kernels and cuts their work into tasks."""

from resrun.engine.lowering import conv, simple
from resrun.engine.lowering.context import Target, lower

__all__ = ["Target", "conv", "lower", "simple"]  # importing a module registers its rules
