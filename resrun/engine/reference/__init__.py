"""The reference backend: every op in plain float64 NumPy, written to be read rather than to be fast."""

from resrun.engine.reference import backward, forward
from resrun.engine.reference.interpreter import Interpreter, compute, interpret

__all__ = ["Interpreter", "backward", "compute", "forward", "interpret"]  # importing a module registers its ops
