"""The reference backend: every op in plain float64 NumPy, written to be read rather than to be fast."""

from resrun.engine.reference import forward
from resrun.engine.reference.interpreter import Interpreter, compute

__all__ = ["Interpreter", "compute", "forward"]  # importing a module registers its ops
