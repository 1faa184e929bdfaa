"""From a graph to a plan: each op's rule chooses its kernels and cuts their work into tasks."""

from resrun.engine.lowering import conv, simple
from resrun.engine.lowering.context import lower

__all__ = ["conv", "lower", "simple"]  # importing a module registers its rules
